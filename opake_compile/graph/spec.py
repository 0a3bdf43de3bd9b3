"""What is known about a value before any data exists."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import torch
from torch.fx import Node

Shape = tuple[int, ...]
Axes = tuple[int | None, ...]


def is_window(axis: int, size: int) -> bool:
    """Whether an axis is like a convolution's window: so short that it is compiled in."""
    return axis >= 2 and size <= 8


class ShapeUse(enum.IntEnum):
    """How much of its leaf's shape a graph depends on. It holds for leaves that agree that far."""

    NONE = 0
    RANK = 1  # the same rank, with ones and windows in the same places
    SHAPE = 2


@dataclass(frozen=True)
class Spec:
    """The type of a value in a rule.

    Attributes:
        shape: The shape for the leaf that was traced.
        axes: For each dimension, the axis of the leaf that it runs along, or `None` for a
            dimension of size one. `None` as a whole if the value is not lined up with the leaf.
        full: It has one element for each element of the leaf, in the leaf's order.
        host: It is a number that is known without looking at any leaf's data.
        per_worker: Each worker has its own.
    """

    shape: Shape = ()
    dtype: torch.dtype = torch.float64
    axes: Axes | None = ()
    full: bool = False
    host: bool = False
    per_worker: bool = False

    def shape_for(self, leaf: Shape) -> Shape:
        """The shape for another leaf of the same class."""
        if self.full:
            return leaf
        if self.axes is None:
            return self.shape
        return tuple(1 if axis is None else leaf[axis] for axis in self.axes)


NUMBER = Spec(host=True)
INTEGER = Spec(dtype=torch.int64, host=True)


def spec_of(node: Node) -> Spec:
    """The spec of a node's value."""
    result: Spec = node.meta["spec"]
    return result


@dataclass(frozen=True)
class Target:
    """What a rule is being compiled for, apart from the leaf's shape.

    Attributes:
        in_place: The result is the new parameter, and not the update.
        paired: The step brings a private estimate of the squared gradient.
        after_pair: An earlier step did, so a second moment may be negative.
        has_params: The caller gives the parameters, which `update` does not insist on.
        workers: The number of workers, or `None` if the rule was given none.
        sharded_axes: The leaf's axes that are split over processes.
    """

    param_dtype: torch.dtype = torch.float32
    state_dtype: torch.dtype = torch.float32
    stochastic_rounding: bool = True
    in_place: bool = False
    paired: bool = False
    after_pair: bool = False
    has_params: bool = True
    workers: int | None = None
    sharded_axes: frozenset[int] = frozenset()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the maths runs in."""
        wide = torch.float64 in (self.param_dtype, self.state_dtype)
        return torch.float64 if wide else torch.float32

    def storage_dtype(self, slot: Spec) -> torch.dtype:
        """The dtype that a piece of state is kept in between steps."""
        return self.state_dtype if slot.dtype.is_floating_point else slot.dtype
