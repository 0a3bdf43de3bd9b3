"""A rule together with the values that it was given."""

from __future__ import annotations

import functools
import inspect
import json
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from opake_compile.errors import ConfigurationError
from opake_compile.graph.host import Number
from opake_compile.graph.sources import Hyper, Source
from opake_compile.privacy.plans import KEYED, Plan

MARK_OPTIONS: dict[str, Any] = {
    "noise_bias_correction": False,
    "variance_floor": None,
    "relative_floor": None,
    "update_rms_clip": None,
}
"""Options that act on a rule's marks. Like hyper-parameters, they may differ between groups."""

WITH = " with "
"""In a functional state's `rule`, what parts the name from `settings_of`."""

# Not float16, in which the square of a DP gradient is 0.
_STATE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.int8)
_BACKENDS = ("inductor", "torch.compile", "eager")
_PLAIN = (float, int, bool)


def is_integer(value: Any) -> bool:
    """Whether a value is an integer, which a bool is not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


@dataclass(frozen=True)
class Options:
    """The options that hold for a whole optimizer."""

    state_dtype: torch.dtype | Mapping[str, torch.dtype] | None = None
    stochastic_rounding: bool = True
    backend: str = "inductor"
    workers: int | None = None
    process_group: Any = None
    key: int | None = None
    passes: tuple[Callable[..., None], ...] = ()
    privacy: Plan | None = None
    grad_norm_clip: float | None = None
    skip_nonfinite: bool = False

    def __post_init__(self) -> None:
        group, workers, clip = self.process_group, self.workers, self.grad_norm_clip
        is_real = isinstance(clip, numbers.Real) and not isinstance(clip, bool)
        dtypes = {} if self.state_dtype is None else {"": self.state_dtype}
        if isinstance(self.state_dtype, Mapping):
            object.__setattr__(self, "state_dtype", dtypes := dict(self.state_dtype))
        for name, valid, wanted in (
            (
                "state_dtype",
                all(type(key) is str and own in _STATE_DTYPES for key, own in dtypes.items()),
                "torch's float64, float32, bfloat16 or int8, or a dict of those by state name",
            ),
            ("stochastic_rounding", isinstance(self.stochastic_rounding, bool), "True or False"),
            ("backend", self.backend in _BACKENDS, "'inductor', 'torch.compile' or 'eager'"),
            ("workers", workers is None or (is_integer(workers) and workers > 0), "at least 1"),
            ("workers", workers is None or group is None, "left out if process_group is given"),
            ("process_group", group is None or isinstance(group, dist.ProcessGroup), "a group"),
            ("key", self.key is None or is_integer(self.key), "an integer or None"),
            (
                "passes",
                isinstance(self.passes, (list, tuple)) and all(map(callable, self.passes)),
                "a list of functions",
            ),
            ("grad_norm_clip", clip is None or (is_real and clip > 0), "a number above 0, or None"),
            ("skip_nonfinite", isinstance(self.skip_nonfinite, bool), "True or False"),
            ("privacy", isinstance(self.privacy, Plan | None), "what oc.privacy.plan gives"),
            ("workers", not self.privacy or workers is None, "left out with privacy="),
            ("process_group", not self.privacy or group is None, "left out with privacy="),
        ):
            if not valid:
                raise ConfigurationError(f"{name} must be {wanted}; got {getattr(self, name)!r}.")
        if self.privacy and self.key is not None:
            object.__setattr__(self, "privacy", replace(self.privacy, _flaw=KEYED))

    @property
    def worker_count(self) -> int | None:
        """The number of workers, in this process or across processes."""
        group = self.process_group
        return self.workers if group is None else dist.get_world_size(group)


OPTION_DEFAULTS: dict[str, Any] = {option.name: option.default for option in fields(Options)}


class Hypers(NamedTuple):
    """One group's hyper-parameters at one step.

    Attributes:
        values: As given, with each schedule replaced by its value.
        numbers: The numbers among them, as inputs of a graph.
        readable: The same, with CPU tensors that require grad read as floats.
        structure: All the rest. A rule is traced once for each structure.
    """

    values: dict[str, Any]
    numbers: dict[Source, Number]
    readable: dict[Source, Number]
    structure: tuple[Any, ...]


def primitive(value: Any) -> Any:
    """A number, truth value or sequence from NumPy or a configuration library, as Python's own."""
    if isinstance(value, (np.generic, np.ndarray)):
        return primitive(value.tolist()) if value.ndim else value.item()
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        if type(value) is list:
            return list(map(primitive, value))
        if not hasattr(value, "_fields"):
            return tuple(map(primitive, value))
    return value


def recipe_of(value: Any) -> Recipe | None:
    """The recipe of one of our optimizers, unless it has several."""
    recipe = getattr(value, "recipe", None)
    is_one = isinstance(recipe, Recipe) and getattr(value, "labelling", None) is None
    return recipe if is_one else None


def name_of_all(recipes: Iterable[Recipe]) -> str:
    """The name that a checkpoint of one or several rules carries."""
    names = sorted({recipe.name for recipe in recipes})
    return names[0] if len(names) == 1 else f"by_label({', '.join(names)})"


def settings_of(options: Options, groups: Iterable[tuple[Recipe, Mapping[str, Any]]]) -> str:
    """What a resume could leave out and still fit its state, as JSON. It is empty if nothing is.

    That is options, schedules, and what the groups hold in the place of their rules' arguments.
    """
    names = ("grad_norm_clip", "skip_nonfinite", "stochastic_rounding")
    found = {k: {str(v)} for k in names if (v := vars(options)[k]) != OPTION_DEFAULTS[k]}
    for own in options.passes:
        found.setdefault("passes", set()).add(getattr(own, "__name__", type(own).__name__))
    for recipe, group in groups:
        for key, address in recipe.addresses.items():
            value, usual = group[key], MARK_OPTIONS.get(address[-1], recipe.defaults[key])
            is_plain = all(type(v) in _PLAIN for v in (value if type(value) is tuple else [value]))
            if callable(value) and key in recipe._numeric:
                found.setdefault(key, set()).add("a schedule")
            elif is_plain and str(value) != str(usual) and address[-1] != "noise_bias_correction":
                found.setdefault(key, set()).add(str(value))
    return json.dumps({k: " and ".join(sorted(v)) for k, v in found.items()}) if found else ""


def is_transformation(value: Any) -> bool:
    """Whether a value is a TorchOpt transformation, ours or another library's."""
    return isinstance(value, tuple) and hasattr(value, "init") and hasattr(value, "update")


@dataclass(frozen=True, eq=False)
class Recipe:
    """A rule, its arguments (mark options included) and its options.

    Attributes:
        state_names: Other names to keep the rule's state under, such as those of `torch.optim`.
    """

    function: Callable[..., Any]
    arguments: dict[str, Any]
    options: Options = field(default_factory=Options)
    state_names: Mapping[str, str] = field(default_factory=dict)

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The rule's own parameters after `g`, `p` and `state`."""
        return dict(list(inspect.signature(self.function).parameters.items())[3:])

    @functools.cached_property
    def bases(self) -> dict[str, Recipe]:
        """The arguments that are optimizers of ours."""
        found = {name: recipe_of(value) for name, value in self.arguments.items()}
        return {name: recipe for name, recipe in found.items() if recipe is not None}

    @functools.cached_property
    def name(self) -> str:
        """The name that checkpoints carry, such as `schedule_free(adamw)`."""
        inner = ", ".join(base.name for base in self.bases.values())
        return self.function.__name__ + (f"({inner})" if inner else "")

    @functools.cached_property
    def addresses(self) -> dict[str, tuple[str, ...]]:
        """Where each key of a parameter group leads, through the bases.

        A base's hyper-parameters keep their own names where those are free, so that a scheduler
        finds `lr`.
        """
        result: dict[str, tuple[str, ...]] = {
            name: (name,)
            for name, value in self.arguments.items()
            if not is_transformation(value)
            and not (self.bases and name in MARK_OPTIONS and value is MARK_OPTIONS[name])
        }
        for argument, base in self.bases.items():
            for key, address in base.addresses.items():
                result[f"{argument}_{key}" if key in result else key] = (argument, *address)
        return result

    def beside(self, main: Recipe) -> Recipe:
        """This rule as that of one group, under the options of the optimizer's own rule."""
        for name, value in vars(self.options).items():
            if name != "passes" and value not in (OPTION_DEFAULTS[name], vars(main.options)[name]):
                raise ConfigurationError(
                    f"{name} holds for a whole optimizer, not for a group. Give it to {main.name}, "
                    f"and not to the group's {self.name}."
                )
        passes = tuple(dict.fromkeys((*self.options.passes, *main.options.passes)))
        return replace(self, options=replace(main.options, passes=passes))

    def _owner(self, address: tuple[str, ...]) -> Recipe:
        return functools.reduce(lambda recipe, name: recipe.bases[name], address[:-1], self)

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The hyper-parameters, as a parameter group."""
        return {key: self._owner(at).arguments[at[-1]] for key, at in self.addresses.items()}

    @functools.cached_property
    def _flags(self) -> frozenset[str]:
        """The keys whose default is True or False."""
        found = {key: self._owner(at).parameters.get(at[-1]) for key, at in self.addresses.items()}
        return frozenset(key for key, p in found.items() if p and isinstance(p.default, bool))

    @functools.cached_property
    def _numeric(self) -> frozenset[str]:
        """The keys that have to be numbers. A function in such a place is a schedule."""

        def numeric(address: tuple[str, ...]) -> bool:
            parameter = self._owner(address).parameters.get(address[-1])
            default = None if parameter is None else parameter.default
            by_name = address[-1] in ("lr", "update_rms_clip", "variance_floor", "relative_floor")
            return by_name or isinstance(default, float) or is_integer(default)

        return frozenset(key for key, address in self.addresses.items() if numeric(address))

    @functools.cached_property
    def _lengths(self) -> dict[str, int]:
        """The keys whose default is a tuple, with its length."""
        found = {key: self._owner(at).parameters.get(at[-1]) for key, at in self.addresses.items()}
        return {key: len(p.default) for key, p in found.items() if p and type(p.default) is tuple}

    def resolve(self, group: Mapping[str, Any], step: int, keys: Iterable[str] = ()) -> Hypers:
        """A group's hyper-parameters, or some, at the optimizer's step, which is counted from 0."""
        result = Hypers({}, {}, {}, ())
        structure = []
        for key in keys or self.addresses:
            value = group[key]
            if key in self._numeric and callable(value):
                value = value(step)
            value = primitive(value)
            if key == "lr" and step and type(value) is float and -1e-15 < value < 0:
                value = 0.0  # torch's recursive schedulers can round to just below zero
            if isinstance(value, torch.Tensor) and key in self._lengths:
                if value.shape != (self._lengths[key],):
                    raise ConfigurationError(
                        f"{key} must be {self._lengths[key]} numbers; got a tensor of shape "
                        f"{tuple(value.shape)}."
                    )
                value = value.unbind()
            result.values[key] = value
            if isinstance(value, (tuple, list)):
                kinds = [_sort(result, f"{key}[{at}]", item) for at, item in enumerate(value)]
                structure.append(tuple(kinds))
            else:
                structure.append(_sort(result, key, value))
            is_off = value is None and self.addresses[key][-1] in MARK_OPTIONS
            if key in self._numeric and not is_off and not isinstance(structure[-1], (type, tuple)):
                hint = " The parameters go to oc.compile." * isinstance(value, Iterator)
                raise ConfigurationError(f"{key} must be a number; got {value!r}.{hint}")
            if key in self._flags and isinstance(value, str):
                raise ConfigurationError(f"{key} must be True or False; got {value!r}.")
        return result._replace(structure=tuple(structure))


def _sort(hypers: Hypers, label: str, value: Any) -> Any:
    """File a number among the inputs, and give what a trace depends on besides."""
    is_whole = is_integer(value)
    readable = value
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ConfigurationError(
                f"{label} must be one number; got a tensor of shape {tuple(value.shape)}. A "
                "hyper-parameter holds for all elements. For several numbers, give a tuple; for "
                "one by parameter, use parameter groups; for one by element, keep it in the state."
            )
        readable = value = value.reshape(())
        if value.is_cpu:
            readable = float(value.detach())
            value = value if value.requires_grad else readable
    elif isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        return value
    else:
        readable = value = float(value)
    if isinstance(readable, float) and math.isnan(readable):
        raise ConfigurationError(f"{label} must be a number; got nan.")
    hypers.numbers[Hyper(label)], hypers.readable[Hyper(label)] = value, readable
    return int if is_whole else type(readable)
