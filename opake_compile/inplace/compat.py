"""What code that was written for `torch.optim` may do, and a rule must not pass over in silence."""

from __future__ import annotations

import collections
import gc
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, SupportsFloat

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from opake_compile import _torch
from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError
from opake_compile.graph.graph import Limit
from opake_compile.graph.state_names import parse
from opake_compile.runtime.leaves import Leaf
from opake_compile.tracing.config import RuleConfig
from opake_compile.tracing.options import OPTION_DEFAULTS

# With one of these on, torch's optimizers compute something else or step in another way.
_GROUP_KEYS = {
    *("maximize", "amsgrad", "centered", "nesterov", "momentum", "dampening", "lr_decay"),
    *("weight_decay", "decoupled_weight_decay", "betas", "eps", "alpha", "rho", "lr"),
    *("initial_accumulator_value", "capturable", "differentiable"),
}
RESERVED_KEYS = {*_GROUP_KEYS, *OPTION_DEFAULTS, "params", "param_names", "rule", "initial_lr"}
_REASONS = {
    "capturable": "its step counts live on the host, where a CUDA graph would freeze them",
    "differentiable": "a step in place records no gradients, as the rule's own update does",
}
_STATE_KEYS = {"exp_avg", "exp_avg_sq", "square_avg", "acc_delta", "sum"}
# Torch keeps these, unused, while their setting is off. With each, a rule's name for it.
_RESTING = {"momentum_buffer": "trace", "max_exp_avg_sq": "nu_max", "grad_avg": "mu"}


class StateDict(collections.defaultdict[Tensor, dict[str, object]]):
    """An optimizer's `state`, which tells it when it is asked whether it is empty.

    `torch.distributed.checkpoint` asks that, and then loads of a flattened checkpoint only the
    names that each parameter has. Ours has no tensors before its first gradient.
    """

    def __init__(
        self,
        items: Mapping[Tensor, dict[str, object]],
        on_asking: Callable[[], Callable[[], None] | None],
    ) -> None:
        super().__init__(dict, items)
        self._on_asking = on_asking

    def __bool__(self) -> bool:
        if (announce := self._on_asking()) is not None:
            announce()
        return len(self) > 0

    def __reduce__(self) -> tuple[object, ...]:
        return collections.defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return collections.defaultdict(dict, self)

    __copy__ = copy


class LrFunction:
    """A function of the step, as a group holds it. It refuses to be scaled by a scheduler."""

    def __init__(self, function: Callable[[int], SupportsFloat]) -> None:
        self.function = function

    def __call__(self, step: int) -> SupportsFloat:
        return self.function(step)

    def __eq__(self, other: object) -> bool:
        return bool(self.function == getattr(other, "function", other))

    def __hash__(self) -> int:
        return hash(self.function)

    def __repr__(self) -> str:
        return repr(self.function)

    def refuse(self, *_: object) -> NoReturn:
        """Raise the error that says to choose."""
        raise ConfigurationError(
            "lr is a schedule function, and a scheduler, or a trainer's own, wants to set it too. "
            "Choose one: give lr a number and keep the scheduler, or drop the scheduler."
        )

    __mul__ = __rmul__ = __add__ = __radd__ = __sub__ = __rsub__ = __truediv__ = __float__ = refuse


def foreign_keys(group: Mapping[str, object], config: RuleConfig) -> list[str]:
    """The keys of a group that someone expects to act, and that its rule does not read."""
    return sorted((group.keys() & {*_GROUP_KEYS, *config.options}) - config.addresses.keys())


def check_idle(group: Mapping[str, object], key: str, config: RuleConfig) -> None:
    """Refuse such a key unless it asks for nothing."""
    value, options = group.get(key), config.options
    if key in options:  # ZeroRedundancyOptimizer repeats every argument in every group
        if (tuple(value) if isinstance(value, list) else value) != options[key]:
            raise ConfigurationError(f"{key} holds for a whole optimizer, not for a group.")
    elif isinstance(value, Tensor) or value:
        if key != "decoupled_weight_decay" or group.get("weight_decay"):
            reason = _REASONS.get(key, "the rule has no such argument")
            raise ConfigurationError(
                f"{config.name} cannot honour {key}={value!r}: {reason}. Leave it out."
            )


def _own_name(stored: str) -> str:
    return parse(stored).name


def check_state(
    names: Sequence[str], states: Iterable[Mapping[str, object]], own: list[str]
) -> None:
    """Refuse state under one of torch's names, unless the rule keeps its own under it."""
    used = set(map(_own_name, own))
    for name, state in zip(names, states, strict=True):
        strays = state.keys() & _STATE_KEYS
        for key in state.keys() & _RESTING.keys():
            held = set(map(_own_name, state)) if state.keys() - {key, "step"} else used
            strays |= {key} if _RESTING[key] in used & held else set()
        if strays := {key for key in strays.difference(own) if state[key] is not None}:
            raise ConfigurationError(
                f"The state of {name!r} has {min(strays)!r}, which torch.optim would use and this "
                f"rule would ignore. Its state is {', '.join(own) or 'only the step'}. The classes "
                "of oc.optim keep theirs under torch's names."
            )


def is_made_by_zero() -> bool:
    """Whether a `ZeroRedundancyOptimizer` of several ranks is making the caller its local one.

    It hands over a share of the parameters and says nothing else, so only the stack can tell.
    """
    module, frame = sys.modules.get("torch.distributed.optim"), inspect.currentframe()
    while module is not None and frame is not None:
        if frame.f_globals.get("__name__", "").startswith(module.__name__):
            maker = frame.f_locals.get("self")
            if isinstance(maker, module.ZeroRedundancyOptimizer):
                return dist.get_world_size(maker.process_group) > 1
        frame = frame.f_back
    return False


def check_own_gradients(params: Iterable[Tensor], workers: dist.ProcessGroup) -> None:
    """Refuse parameters whose gradients DDP averages over workers.

    Nothing leads from a parameter to its DDP, so this looks through all live objects.
    """
    ours, ranks = set(params), set(dist.get_process_group_ranks(workers))
    for ddp in (own for own in gc.get_objects() if issubclass(type(own), DistributedDataParallel)):
        if "reducer" in vars(ddp) and not ours.isdisjoint(ddp.parameters()):
            if len(ranks.intersection(dist.get_process_group_ranks(ddp.process_group))) > 1:
                raise ConfigurationError(
                    "With process_group, each rank's gradient must stay its own, but "
                    "DistributedDataParallel sends it to the others without noise. Pass the bare "
                    "model, and do not wrap it at all."
                )


def check_shares(programs: Iterable[tuple[Leaf, Program, Tensor]], under_zero: bool) -> None:
    """Refuse a rule that needs more than the share of the model that this rank steps."""
    for leaf, program, param in programs:
        is_flat = _torch.is_flat_shard(param)
        for limit, applies in ((Limit.FSDP1, is_flat), (Limit.ZERO, under_zero)):
            if applies and limit in program.graph.limits:
                raise ConfigurationError(program.graph.limits[limit])
        if is_flat and (not program.flat or program.reads_sizes or program.graph.shape_use):
            need = f"the shape of {leaf.name!r}, which FSDP1 has flattened"
        elif program.sums and (under_zero or (is_flat and dist.get_world_size() > 1)):
            stack = "ZeroRedundancyOptimizer" if under_zero else "FSDP1"
            need = f"a sum over the whole model, and under {stack} each rank sees only a part"
        else:
            continue
        raise ConfigurationError(
            f"{program.config.name} needs {need}. Shard with fully_shard (FSDP2), or use "
            "an elementwise rule with no update_rms_clip."
        )
