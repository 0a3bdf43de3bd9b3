"""The front that steps a model in place: a `torch.optim.Optimizer`."""

from __future__ import annotations

import collections
import itertools
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opake_compile import _torch
from opake_compile.checkpoints import optimizer as checkpoints
from opake_compile.checkpoints.optimizer import FORMAT, PAIRED, RULE, STEP, TRAIN_PARAM, TRAINING
from opake_compile.checkpoints.values import VERSION
from opake_compile.compiler.kernels import Mode
from opake_compile.compiler.probe import check_arguments
from opake_compile.compiler.program import Program
from opake_compile.errors import CheckpointError, ConfigurationError, InputTypeError
from opake_compile.fronts import diagnostics, foreign, gradients
from opake_compile.fronts.functional import Transformation
from opake_compile.fronts.parameters import Matcher, find_parameters, trained
from opake_compile.fronts.trees import Tree
from opake_compile.runtime.engine import Engine
from opake_compile.runtime.leaves import Leaf, Leaves, trainable
from opake_compile.runtime.memory import Memory
from opake_compile.runtime.step import GRAD, PARAM, SQUARES, Inputs
from opake_compile.tracing.recipe import Hypers, recipe_of

_grad = operator.attrgetter("grad")


class Model(NamedTuple):
    """An optimizer's parameters, from all its groups."""

    params: list[Tensor]
    names: list[str]
    groups: list[int]
    sizes: list[int]
    matcher: Matcher
    tree: Tree


def compile(opt: Any, model: Any) -> CompiledOptimizer:
    """A `torch.optim.Optimizer` that steps `model` in place with the rule of `opt`.

    `model` is a module, parameters (named or not), parameter groups or a pytree of tensors. The
    rule is traced now, and its kernels are built at the first step.
    """
    return CompiledOptimizer(opt, model)


class CompiledOptimizer(torch.optim.Optimizer):
    """What `oc.compile` gives.

    `state[p]` is the truth, as in `torch.optim`, and is read afresh at each step. It holds "step"
    from the start, since `torch.distributed.checkpoint` steps an optimizer whose state is empty.
    Its tensors are made at a parameter's first gradient.
    """

    def __init__(self, opt: Transformation, model: Any) -> None:
        if recipe_of(opt) is None:
            raise InputTypeError(
                f"oc.compile takes a rule that was called, such as adamw(lr=1e-3); got {opt!r}."
            )
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        is_ddp = any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in modules)
        if is_ddp and opt.recipe.options.process_group is not None:
            raise ConfigurationError(
                "With process_group, each rank's gradient must stay its own, but "
                "DistributedDataParallel sends it to the others without noise. Pass the bare model."
            )
        self._opt, self._inner = opt, dict[str, Any]()
        params, self._aliases, self._tree = find_parameters(model)
        self._reset()
        own = {
            RULE: opt.recipe.name,
            FORMAT: VERSION,
            STEP: 0,
            TRAINING: True,
            PAIRED: False,
        }
        super().__init__(params, opt.recipe.defaults | own)

    def _reset(self) -> None:
        """Start the caches, which no copy of the optimizer carries."""
        self._engine = Engine(self._opt.recipe)
        self._known: Model | None = None
        self._leaves = Leaves([], [], [])
        self._homes: dict[Any, Any] = {}
        self._last_step: diagnostics.LastStep | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = collections.defaultdict(
            dict, {p: checkpoints.copied(s) for p, s in self.state.items()}
        )
        own = {name: getattr(self, name) for name in ("_opt", "_aliases", "_tree", "_inner")}
        return super().__getstate__() | own | {"state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_opt" in state:
            self._reset()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with hyper-parameters of their own if the group names any."""
        if self._inner:
            raise ConfigurationError("A base from another library takes no group after its start.")
        for option in vars(self._opt.recipe.options):
            if isinstance(param_group, dict) and option in param_group:
                raise ConfigurationError(f"{option} holds for a whole optimizer, not for a group.")
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            group["params"] = list(dict.fromkeys(group["params"]))
            group.update({key: self.param_groups[0][key] for key in (STEP, TRAINING, PAIRED)})
            check_arguments(self._opt.recipe, self._hypers()[-1:])
            self._programs(lambda param: param.requires_grad)
        except Exception:
            self.param_groups.pop()
            raise
        for param in group["params"]:
            self.state[param].setdefault("step", 0)

    def _model(self) -> Model:
        groups, known = self.param_groups, self._known
        params = list(itertools.chain.from_iterable([group["params"] for group in groups]))
        sizes = [len(group["params"]) for group in groups]
        if (
            known is None
            or known.sizes != sizes
            or not all(map(operator.is_, params, known.params))
        ):
            given = {id(param): name for name, param in reversed(self._aliases.items())}
            for group in groups:
                given.update(
                    zip(map(id, group["params"]), group.get("param_names", ()), strict=False)
                )
            names = [given.get(id(param), str(at)) for at, param in enumerate(params)]
            if len(set(names)) < len(names):  # names key the noise, so they must differ
                names = [f"{at}.{name}" for at, name in enumerate(names)]
            numbers = [number for number, size in enumerate(sizes) for _ in range(size)]
            matcher, tree = Matcher(params, names, self._aliases), Tree([0] * len(params))
            known = self._known = Model(params, names, numbers, sizes, matcher, tree)
            self._leaves = Leaves([], [], [])
        return known

    def _hypers(self) -> list[Hypers]:
        return self._engine.resolve(self.param_groups, self.param_groups[0][STEP])

    def _described(self, wanted: Callable[[Tensor], Any]) -> Leaves:
        model = self._model()
        params = trainable(model.names, [p if wanted(p) else None for p in model.params])
        return Leaves(model.names, model.groups, params)

    def _programs(self, wanted: Callable[[Tensor], Any]) -> list[tuple[int, Leaf, Program]]:
        return self._engine.leaf_programs(self._described(wanted), self._hypers(), in_place=True)

    def _has_started(self, param: Tensor) -> bool:
        return bool(self.state[param].get("step"))

    @_torch.outside_torch_compile
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grads: Any = None,
        noise_stddev: Any = None,
        noisy_squared_grads: Any = None,
    ) -> Any:
        """Update the parameters, and return the closure's loss if there is a closure.

        Args:
            grads: A pytree, a `NoisedPytree` or a pair, to use in place of each `.grad`.
            noise_stddev: σ, for gradients that are plain tensors.
            noisy_squared_grads: A second stream, for gradients that are plain tensors.
        """
        if closure is not None and not callable(closure):
            raise InputTypeError("step's first argument is a closure. Pass gradients as grads=.")
        if not self.param_groups[0][TRAINING]:
            raise ConfigurationError("The model holds its averaged weights. Call train() first.")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step(gradients.unwrap(grads, noise_stddev, noisy_squared_grads))
        return loss

    def _step(self, streams: gradients.Streams) -> None:
        model, options = self._model(), self._opt.recipe.options
        params, states = model.params, list(map(self.state.__getitem__, model.params))
        if streams.grads is None:
            grads = list(map(_grad, params))
            paths = [(name,) for name in model.names]
        else:
            grads, paths = model.matcher.match(streams.grads, "gradients")
        memory = Memory({"step": [state.get("step", 0) for state in states]}, self._homes)
        started: list[Any] = list(params)
        changing = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
        if len(changing) < len(params):
            if options.process_group is not None:
                gradients.require_all(model.names, grads, trained(params))
            for at, (param, step) in enumerate(zip(params, memory.columns["step"], strict=True)):
                started[at] = param if step or grads[at] is not None else None
        if not self._leaves.describes(started):
            self._leaves = Leaves(model.names, model.groups, started)
        tensors = {GRAD: self._leaves.checked("gradient", grads, options.workers), PARAM: started}
        if streams.squares is not None:
            squares = model.matcher.match(streams.squares, "squared gradients")[0]
            tensors[SQUARES] = self._leaves.checked_beside(grads, squares, options.workers)
        sigmas = gradients.sigmas(streams.sigma, paths, grads)
        inputs = Inputs(tensors, sigmas, self._hypers(), self.param_groups[0][PAIRED])
        if not changing:
            if streams.grads is None and not any(param.requires_grad for param in params):
                warnings.warn(
                    "No parameter requires grad or has a .grad, so this step changes nothing. "
                    "Compile for the module and not its state_dict(), or pass grads=.",
                    stacklevel=2,
                )
            return

        plan = self._engine.plan(self._leaves, inputs, Mode.IN_PLACE)
        if self.param_groups[0][STEP] == 0:
            gradients.warn_about_sigma(plan, streams)
        for name in plan.slots:
            memory.columns[name] = [state.get(name) for state in states]
        with torch.no_grad():
            inner = foreign.run_bases(
                plan, inputs, memory, self._inner, model.tree, params, options.workers
            )
        _, step = self._engine.step(plan, inputs, memory)

        torch.autograd.graph.increment_version(changing)
        for name in memory.changed:
            for state, value in zip(states, memory.columns[name], strict=True):
                if value is not None:
                    state[name] = value
        for group in self.param_groups:
            group[STEP] += 1
            group[PAIRED] |= SQUARES in tensors
        self._homes, self._inner = memory.homes, inner
        self._last_step = diagnostics.LastStep(step.exchanges.totals, step.counts, inputs.hypers)

    def _published(self) -> list[tuple[Tensor, str]]:
        """The parameters that `eval` replaces, each with the name of the state that it takes."""
        params = self._model().params
        return [
            (params[at], name)
            for at, _, program in self._programs(self._has_started)
            for name, slot in program.slots.items()
            if slot.published
        ]

    @torch.no_grad()
    def eval(self) -> None:
        """Put a schedule-free model at its average `x`. For other rules, do nothing."""
        if self.param_groups[0][TRAINING]:
            for param, name in self._published():
                self.state[param][TRAIN_PARAM] = param.detach().clone()
                param.copy_(self.state[param][name])
                for group in self.param_groups:
                    group[TRAINING] = False

    @torch.no_grad()
    def train(self) -> None:
        """Undo `eval`, exactly."""
        if not self.param_groups[0][TRAINING]:
            for param in self._model().params:
                if TRAIN_PARAM in self.state[param]:
                    param.copy_(self.state[param].pop(TRAIN_PARAM))
            for group in self.param_groups:
                group[TRAINING] = True

    def diagnostics(self) -> dict[str, Any]:
        """How much of the second moment is noise, and how hard the last step was clipped.

        Gives "noise_share", "floored_share", "rms" and "clip_factor" for the whole model, and the
        same by name under "leaves". A figure is `None` if the option behind it is off.
        """
        states = [self.state[param] for param in self._model().params]
        programs = self._programs(self._has_started)
        return diagnostics.diagnose(self._opt.recipe, programs, states, self._last_step)

    def state_dict(self) -> dict[str, Any]:
        """Copies of the state and the groups, which `torch.load(weights_only=True)` reads."""
        with self.register_state_dict_post_hook(checkpoints.completed, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load one of ours, one of torch's Adam, AdamW or SGD, or a flat one, ours or Opake's."""
        if not isinstance(state_dict, dict):
            raise CheckpointError(f"Pass the dict that torch.load gives; got {state_dict!r:.60}.")
        loaded = checkpoints.Loader(self)
        with (
            self.register_load_state_dict_pre_hook(loaded.check),
            self.register_load_state_dict_post_hook(loaded.install, prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._homes, self._last_step = {}, None
