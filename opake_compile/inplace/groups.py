"""A `torch.optim.Optimizer`'s parameter groups, seen as the leaves of one model."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from opake_compile import _torch
from opake_compile.checkpoints.private import group_keys
from opake_compile.checkpoints.values import version
from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.frontend import private
from opake_compile.frontend.functional import Labelling, Transformation
from opake_compile.frontend.parameters import Matcher, ParameterIndex, find_parameters
from opake_compile.frontend.trees import Path, Tree
from opake_compile.graph.state_names import TRAIN_PARAM
from opake_compile.inplace import compat
from opake_compile.inplace.mirror import GroupMirror
from opake_compile.privacy.ledger import Ledger
from opake_compile.runtime.engine import Engine
from opake_compile.runtime.hyperparameters import Hyperparameters
from opake_compile.runtime.leaves import Leaf, Leaves, trainable
from opake_compile.tracing.config import RuleConfig

RULE, FORMAT, STEP, TRAINING = "opake_rule", "opake_format", "opake_step", "opake_training"
PAIRED = "opake_paired"

_params = operator.itemgetter("params")


class GroupedOptimizer(torch.optim.Optimizer):
    """It reads `param_groups` afresh each time, since training stacks edit them."""

    _ledger: Ledger | None = None
    _starts_a_run = True
    _labelled: Sequence[str] = ()
    _is_announced = False

    def __init__(self, opt: Transformation, model: object) -> None:
        if not isinstance(opt, Transformation):
            raise InputTypeError(
                f"oc.compile takes a rule that was called, such as adamw(lr=1e-3); got {opt!r}."
            )
        self._opt = opt
        self._inner: dict[str, object] = {}
        self._under_zero = compat.is_made_by_zero()
        params, self._aliases, self._tree, self._duplicates = find_parameters(model)
        if opt.labelling is not None:
            params, self._labelled = _labelled(opt.labelling, self._aliases), list(self._aliases)
        self._ledger = ledger = private.start(opt.config.options) if self._starts_a_run else None
        self._reset()
        own = (
            {RULE: opt.config.name, FORMAT: version(ledger is not None)} | _OWN | group_keys(ledger)
        )
        self._is_made = False
        super().__init__(params, opt.config.defaults | own)
        self._is_made = True
        self._check_groups(0)
        self._wrap_state()

    def _reset(self) -> None:
        """Start the caches, which no copy of the optimizer carries."""
        self._engine = Engine(self._opt.config)
        self._known: ParameterIndex | None = None
        self._leaves = Leaves([], [], [])
        self._first_group: dict[str, object] = {}
        self._mirror = GroupMirror()
        if self._ledger is not None:
            private.catch_grad_scaler(self)

    def _set_options(self, options: dict[str, object]) -> None:
        self._opt = _with_options(self._opt, options)
        self._engine, self._leaves = Engine(self._opt.config), Leaves([], [], [])

    def state_dict(self) -> dict[str, Any]:
        """Torch's, less the state of parameters that have left the groups."""
        params, state = self._model().params, self.state
        self._mirror.hide(self)
        if len(own := {p: state[p] for p in params if p in state}) < len(state):
            self.state = compat.StateDict(own, lambda: None)
        try:
            return super().state_dict()
        finally:
            self.state, self._is_announced = state, False
            self._mirror.show(self)

    def __getstate__(self) -> dict[str, object]:
        own: tuple[str, ...] = ("_opt", "_aliases", "_tree", "_duplicates", "_inner", "_under_zero")
        own += ("_is_made", "_ledger", "_labelled")
        self._mirror.take_edits(self)
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if "_opt" in state:
            self._reset()
        self._wrap_state()

    def _wrap_state(self) -> None:
        self.state = compat.StateDict(self.state, weakref.WeakMethod(self._announce_state))

    def _announce_state(self) -> None:
        """Give each parameter a `None` for any state that a checkpoint may have and it lacks."""
        params, self._is_announced = self._model().params, True
        self._mirror.hide(self)
        for i, _, program in self._programs(lambda param: param.requires_grad):
            publishes = any(slot.published for slot in program.slots.values())
            for name in (*program.slots, *[TRAIN_PARAM] * publishes):
                self.state[params[i]].setdefault(name, None)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with hyper-parameters of their own if the group names any."""
        if self._inner:
            raise ConfigurationError("A base from another library takes no group after its start.")
        if isinstance(param_group, dict):
            if self.param_groups and "param_names" not in self.param_groups[0]:
                self._take_names(param_group)
            self._fill_from_own_rule(param_group)
        given = set(param_group) if isinstance(param_group, dict) else set()
        _torch.without_dynamo(torch.optim.Optimizer.add_param_group)(self, param_group)
        group = self.param_groups[-1]
        if self._engine.config_for(group) is not self._opt.config:
            for key in self._opt.config.defaults.keys() - given:  # torch has filled these in
                del group[key]
        if len(set(group["params"])) < len(group["params"]):
            named = dict(zip(group["params"], group.get("param_names", itertools.count())))  # noqa: B905
            group["params"] = list(named)
            group.update({"param_names": list(named.values())} if "param_names" in group else {})
        group.update({key: self.param_groups[0][key] for key in (STEP, TRAINING, PAIRED)})
        if self._is_made:
            try:
                self._check_groups(len(self.param_groups) - 1)
            except Exception:
                self.param_groups.pop()
                raise

    def _fill_from_own_rule(self, group: dict[str, object]) -> None:
        config = self._engine.config_for(group)
        if config is not self._opt.config:
            group.update(config.defaults | group | {RULE: config.name})

    def _configs(self) -> list[RuleConfig]:
        """Each group's rule."""
        return list(map(self._engine.config_for, self.param_groups))

    def _take_names(self, group: dict[str, Any]) -> None:
        """Torch wants names in all groups or in none, and ours are kept beside the groups."""
        if not isinstance(group.get("params"), (Tensor, set, type(None))):
            items = list(group["params"])
            named = [item for item in items if isinstance(item, tuple)]
            self._aliases |= {name: p for name, p in named if name not in self._aliases}
            group["params"] = [item[1] if isinstance(item, tuple) else item for item in items]

    def _check_groups(self, first: int) -> None:
        """Trace the rule for the groups from this one on, so that a fault shows at once."""
        new = {param for group in self.param_groups[first:] for param in group["params"]}
        programs = self._programs(lambda param: param.requires_grad and param in new)
        self._check_shares(programs)
        groups = range(first, len(self.param_groups))
        self._engine.check(self._hypers(), [program for _, _, program in programs], groups)
        if first == 0 and isinstance(self._opt.config.options["state_dtype"], dict):
            everyones = programs or self._programs(lambda param: True)
            self._engine.check_state_names([program for _, _, program in everyones])
        for param in (param for group in self.param_groups[first:] for param in group["params"]):
            self.state[param].setdefault("step", 0)

    def _check_shares(self, programs: list[tuple[int, Leaf, Program]]) -> None:
        params = self._model().params
        shares = [(leaf, program, params[i]) for i, leaf, program in programs]
        compat.check_shares(shares, self._under_zero)
        if (group := self._opt.config.options.process_group) is not None:
            compat.check_own_gradients(params, group)
        if (labelling := self._opt.labelling) is not None and self._labelled:
            # A frozen parameter needs no label, and waits in the first rule's group.
            rules = [group.get("rule") for group in self.param_groups]
            first = {p for leaf, _, p in shares if rules[leaf.group] is labelling.rules[0]}
            _places(labelling, {name: self._aliases[name] for name in self._labelled}, first)
        self._mirror.take_edits(self)
        self._mirror.follow(self, shares, self._hypers())

    def _model(self) -> ParameterIndex:
        groups, known = self.param_groups, self._known
        lists = list(map(_params, groups))
        if (
            known is None
            or groups[0] is not self._first_group
            or known.keys != sum(map(len, groups))
            or set(map(type, lists)) != {list}
            or known.sizes != list(map(len, lists))
            or not all(map(operator.is_, itertools.chain.from_iterable(lists), known.params))
        ):
            known = self._known = self._read_groups()
        for group, key in known.foreign:
            compat.check_idle(groups[group], key, self._engine.config_for(groups[group]))
        return known

    def _read_groups(self) -> ParameterIndex:
        groups, known = self.param_groups, self._known
        own = {
            key: groups[0].get(key, self._first_group.get(key, off)) for key, off in _OWN.items()
        }
        defaults = {k: v for k, v in self.defaults.items() if k != "differentiable"} | own
        for group in groups:  # one that was put there by hand lacks what `add_param_group` adds
            if type(group["params"]) is not list:
                given = group["params"]
                group["params"] = [given] if isinstance(given, Tensor) else list(given)
            self._fill_from_own_rule(group)
            has_own = self._engine.config_for(group) is not self._opt.config
            others = self._opt.config.defaults if has_own else ()
            group.update({k: v for k, v in defaults.items() if k not in group and k not in others})
        for group in groups:
            if callable(group.get("lr")) and not isinstance(group["lr"], compat.LrFunction):
                group["lr"] = compat.LrFunction(group["lr"])
            if callable(group.get("initial_lr")) or (
                callable(group.get("lr")) and "initial_lr" in group
            ):
                compat.LrFunction.refuse(group["lr"])
        self._first_group = groups[0]
        params = [param for group in groups for param in group["params"]]
        sizes = [len(group["params"]) for group in groups]
        numbers = [number for number, size in enumerate(sizes) for _ in range(size)]
        foreign = [
            (i, key)
            for i, group in enumerate(groups)
            for key in compat.foreign_keys(group, self._engine.config_for(group))
        ]
        keys = sum(map(len, groups))
        if known and known.sizes == sizes and all(map(operator.is_, params, known.params)):
            return known._replace(keys=keys, foreign=foreign)
        if known is not None:
            self._follow_swaps(known, params)
        given = {id(param): name for name, param in reversed(self._aliases.items())}
        for group in groups:
            given.update(zip(map(id, group["params"]), group.get("param_names", ()), strict=False))
        names = [given.get(id(param), str(i)) for i, param in enumerate(params)]
        if len(set(names)) < len(names):  # names key the noise, so they must differ
            names = [f"{i}.{name}" for i, name in enumerate(names)]
        matcher, tree = Matcher(params, names, self._aliases), Tree([0] * len(params))
        self._leaves = Leaves([], [], [])
        paths: list[Path] = [(name,) for name in names]
        is_named = bool(self._labelled) or not all(name.isdigit() for name in names)
        return ParameterIndex(
            params, names, paths, numbers, sizes, keys, foreign, matcher, tree, is_named
        )

    def _follow_swaps(self, known: ParameterIndex, params: list[Tensor]) -> None:
        """A parameter that took another's place takes its name. One that left is forgotten."""
        present, before = set(params), set(known.params)
        heirs = {
            old: new
            for old, new in zip(known.params, params, strict=False)
            if old not in present and new not in before and len(params) == len(known.params)
        }
        self._aliases = {name: heirs.get(param, param) for name, param in self._aliases.items()}
        for param in before - present:
            if param in self.state and not self._has_started(param):
                del self.state[param]
        for param in present - before:
            self.state.setdefault(param, {}).setdefault("step", 0)

    def _hypers(self) -> Hyperparameters:
        self._model()
        return self._engine.resolve(self.param_groups, self.param_groups[0][STEP])

    def _described(self, wanted: Callable[[Tensor], bool]) -> Leaves:
        model = self._model()
        params = [p if not is_lazy(p) and wanted(p) else None for p in model.params]
        return Leaves(model.names, model.groups, trainable(model.names, params))

    def _programs(self, wanted: Callable[[Tensor], bool]) -> list[tuple[int, Leaf, Program]]:
        return self._engine.leaf_programs(self._described(wanted), self._hypers(), in_place=True)

    def _has_started(self, param: Tensor) -> bool:
        state = self.state.get(param, {})
        return torch.is_tensor(state.get("step")) or bool(state.get("step"))


_OWN = {STEP: 0, TRAINING: True, PAIRED: False}


def _with_options(opt: Transformation, options: dict[str, object]) -> Transformation:
    config = dataclasses.replace(opt.config, options=opt.config.options.changed(**options))
    return Transformation(config, functools.partial(_with_options, opt, options), opt.labelling)


def _has_label(labelling: Labelling, names: list[str], name: str) -> bool:
    try:
        labelling.group_of(names, [own == name for own in names])
    except ConfigurationError:
        return False
    return True


def _places(
    labelling: Labelling, by_name: dict[str, Tensor], trained: set[Tensor]
) -> dict[Tensor, int]:
    """The place of each parameter's rule. A tied one goes by its first name."""
    first = {param: name for name, param in reversed(by_name.items())}
    is_trained = [first[p] == name and p in trained for name, p in by_name.items()]
    places = dict(zip(by_name, labelling.group_of(list(by_name), is_trained), strict=True))
    for name, param in by_name.items():
        if places[name] != places[first[param]] and _has_label(labelling, list(by_name), name):
            raise ConfigurationError(
                f"{first[param]!r} and {name!r} are one tied parameter, which takes one rule. Give "
                "both the same label."
            )
    return {param: places[first[param]] for param in by_name.values()}


def _labelled(labelling: Labelling, by_name: dict[str, Tensor]) -> list[dict[str, object]]:
    """A parameter group for each label that has parameters."""
    if not by_name:
        raise InputTypeError("by_label needs a module or a pytree, whose names its labels have.")
    places = _places(labelling, by_name, {p for p in by_name.values() if p.requires_grad})
    groups: list[dict[str, object]] = [
        {"params": [param for param, place in places.items() if place == i], "rule": rule}
        for i, rule in enumerate(labelling.rules)
    ]
    return [group for group in groups if group["params"]]
