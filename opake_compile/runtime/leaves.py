"""Describing a model's tensors, and checking gradients against them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opake_compile import _torch
from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.graph.spec import Shape
from opake_compile.runtime.sharding import Sharding, is_dtensor, local, sharding_of

_facts = operator.attrgetter("shape", "dtype", "device", "layout")
_PLAIN = {Tensor, torch.nn.Parameter}
_ABSENT = torch.empty(0, dtype=torch.bool, device="cpu")
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Leaf(NamedTuple):
    """What a plan depends on of one parameter.

    Attributes:
        shape: Of the whole leaf, which is `local_shape` unless it is sharded.
        order: Its axes from the slowest to the fastest in memory, or `None` if it is contiguous.
    """

    name: str
    group: int
    shape: Shape
    local_shape: Shape
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...] | None
    sharding: Sharding | None

    @property
    def device_kind(self) -> str:
        """Whether it is planned for as on a "cpu" or as on a "gpu"."""
        return "cpu" if self.device.type == "cpu" else "gpu"


def check_tensor(what: str, tensor: Any) -> None:
    """Raise unless a kernel can read this."""
    if not isinstance(tensor, Tensor):
        raise InputTypeError(f"{what} must be a tensor; got {type(tensor).__name__}.")
    if tensor.layout != torch.strided:
        raise InputTypeError(f"{what} is sparse ({tensor.layout}). Make it dense with .to_dense().")
    if tensor.dtype not in FLOATS:
        raise InputTypeError(f"{what} has dtype {tensor.dtype}; it must be a real floating dtype.")
    if _torch.is_wrapper(local(tensor)):
        raise InputTypeError(f"{what} is a {type(tensor).__name__}; pass a Tensor or a DTensor.")


def trainable(names: Sequence[str], params: Sequence[Any]) -> list[Any]:
    """The parameters, with `None` for those that take no real gradient, such as counters."""
    for name, param in zip(names, params, strict=True):
        if param is not None and not isinstance(param, Tensor):
            check_tensor(f"The parameter {name!r}", param)
    return [p if p is not None and p.dtype in FLOATS else None for p in params]


def describe(name: str, group: int, tensor: Tensor, lead: int, what: str) -> Leaf:
    """The description of a parameter, or of one like a gradient that has `lead` extra axes."""
    check_tensor(f"The {what} {name!r}", tensor)
    part, sharding = local(tensor), sharding_of(tensor)
    if sharding and any(placement.is_partial() for placement in sharding.placements):
        raise InputTypeError(f"The parameter {name!r} is a partial DTensor. Redistribute it.")
    order = None
    if not lead and not part.is_contiguous():
        order = tuple(sorted(range(part.ndim), key=lambda axis: -part.stride(axis)))
    shape, local_shape = tuple(tensor.shape[lead:]), tuple(part.shape[lead:])
    return Leaf(name, group, shape, local_shape, tensor.dtype, part.device, order, sharding)


def _signature(tensors: Sequence[Any]) -> list[Any]:
    """What must stay the same for descriptions to hold."""
    return [
        (*_facts(t), t.device_mesh, t.placements)
        if is_dtensor(t)
        else _facts(t)
        if type(t) in _PLAIN
        else type(t)
        if not isinstance(t, Tensor)
        else (*_facts(t), type(t))
        for t in tensors
    ]


class Leaves:
    """The descriptions of a model's parameters. A leaf that takes no part is `None`."""

    def __init__(
        self,
        names: Sequence[str],
        groups: Sequence[int],
        tensors: Sequence[Any],
        lead: int = 0,
        what: str = "parameter",
    ) -> None:
        self.names = names
        self.items = [
            None if tensor is None else describe(name, group, tensor, lead, what)
            for name, group, tensor in zip(names, groups, tensors, strict=True)
        ]
        self.sharded = any(leaf is not None and leaf.sharding for leaf in self.items)
        self._signature = _signature(tensors)
        self._lead = lead
        self._passed: dict[str, Callable[..., bool]] = {}

    def describes(self, tensors: Sequence[Any], lead: int = 0, what: str = "parameter") -> bool:
        """Whether the tensors still have the shapes, dtypes and devices that were described.

        This runs on every leaf at every step, so it first asks whether they are just like the
        last ones that passed.
        """
        if lead != self._lead or len(tensors) != len(self.items):
            return False
        filled = [_ABSENT if tensor is None else tensor for tensor in tensors]
        if what in self._passed and self._passed[what](*filled):
            return True
        if _signature(tensors) != self._signature:
            return False
        if set(map(type, filled)) <= _PLAIN and not _torch.in_function_transform():
            self._passed[what] = _torch.likeness(filled)
        return True

    def checked(self, what: str, tensors: Sequence[Any], workers: int | None) -> list[Any]:
        """Gradients, or a stream like them, after checking each against its parameter."""
        if workers is None and self.describes(tensors, what=what):
            return list(tensors)
        return [
            None if tensor is None else _checked(what, name, leaf, tensor, workers)
            for name, leaf, tensor in zip(self.names, self.items, tensors, strict=True)
        ]

    def checked_beside(
        self, grads: Sequence[Any], squares: Sequence[Any], workers: int | None
    ) -> list[Any]:
        """A second stream, which needs a leaf wherever there is a gradient."""
        for name, grad, square in zip(self.names, grads, squares, strict=True):
            if grad is not None and square is None:
                raise ConfigurationError(f"{name!r} has a gradient, but no squared gradient.")
        return self.checked("squared gradient", squares, workers)


def _checked(what: str, name: str, leaf: Leaf | None, tensor: Any, workers: int | None) -> Any:
    label = f"The {what} of {name!r}"
    check_tensor(label, tensor)
    if leaf is None:
        raise InputTypeError(f"{name!r} has a {what}, but is not a real floating-point parameter.")
    shape = leaf.shape if workers is None else (workers, *leaf.shape)
    if tensor.shape != shape:
        hint = "" if workers is None else f" With workers={workers}, the first axis is the workers."
        raise ConfigurationError(
            f"{label} has shape {tuple(tensor.shape)}; expected {shape}.{hint}"
        )
    sharding = sharding_of(tensor)
    if (sharding and sharding.mesh) != (leaf.sharding and leaf.sharding.mesh):
        raise InputTypeError(f"{label} and its parameter must be DTensors on one mesh, or neither.")
    if leaf.sharding and sharding != leaf.sharding:
        tensor = tensor.redistribute(placements=leaf.sharding.placements)
    if local(tensor).device != leaf.device:
        raise ConfigurationError(
            f"{label} is on {tensor.device}; its parameter is on {leaf.device}."
        )
    return tensor
