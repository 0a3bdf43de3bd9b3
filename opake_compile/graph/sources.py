"""Where each input of a graph, and each operand of a kernel, comes from."""

from __future__ import annotations

import enum
import weakref
from dataclasses import dataclass

from torch.fx import Node

_MADE: weakref.WeakValueDictionary[tuple[type, object], object] = weakref.WeakValueDictionary()


class _OneOfEach(type):
    """Equal sources are one object, so that a step looks them up as quickly as it can."""

    def __call__(cls, key: object) -> object:
        return _MADE.get((cls, key)) or _MADE.setdefault((cls, key), super().__call__(key))


class Fixed(enum.Enum):
    """The sources that every step has."""

    GRAD = "the gradient"
    PARAM = "the parameter"
    STEP = "the parameter's step, counted from 1"
    SIGMA = "the standard deviation of the gradient's noise"
    UPDATE = "the update, in new memory"
    SCALARS = "the host's floats"
    INTEGERS = "the host's integers"
    PLACE = "the row's place in its leaf"

    __hash__ = object.__hash__


GRAD, PARAM, STEP, SIGMA = Fixed.GRAD, Fixed.PARAM, Fixed.STEP, Fixed.SIGMA
UPDATE, SCALARS, INTEGERS, PLACE = Fixed.UPDATE, Fixed.SCALARS, Fixed.INTEGERS, Fixed.PLACE


@dataclass(frozen=True, eq=False)
class Stream(metaclass=_OneOfEach):
    """A further tensor that a step may bring beside each gradient. Errors call it by its name."""

    name: str


@dataclass(frozen=True, eq=False)
class BaseUpdate(metaclass=_OneOfEach):
    """The update of a base from another library."""

    name: str


@dataclass(frozen=True, eq=False)
class OldState(metaclass=_OneOfEach):
    """A piece of state, as the last step left it."""

    name: str


@dataclass(frozen=True, eq=False)
class NewState(metaclass=_OneOfEach):
    """New memory for a piece of state."""

    name: str


@dataclass(frozen=True, eq=False)
class IsNew(metaclass=_OneOfEach):
    """Whether this step starts a piece of state."""

    name: str


@dataclass(frozen=True, eq=False)
class Hyper(metaclass=_OneOfEach):
    """A number of the leaf's parameter group."""

    name: str


@dataclass(frozen=True, eq=False)
class Scalar(metaclass=_OneOfEach):
    """A number for the whole optimizer: a pass's option, or one that comes with the step."""

    name: str


@dataclass(frozen=True, eq=False)
class Size(metaclass=_OneOfEach):
    """The length of an axis of the whole leaf."""

    axis: int


@dataclass(frozen=True, eq=False)
class Constant(metaclass=_OneOfEach):
    """One of the tensors that the graph holds."""

    index: int


@dataclass(frozen=True, eq=False)
class Normal(metaclass=_OneOfEach):
    """Standard normal noise. A rule's draws are numbered, and a pass names its own."""

    stream: int | str


@dataclass(frozen=True, eq=False)
class Elements(metaclass=_OneOfEach):
    """The number of elements that go into a global sum."""

    name: str


@dataclass(frozen=True, eq=False)
class Total(metaclass=_OneOfEach):
    """A global sum."""

    name: str


@dataclass(frozen=True, eq=False)
class Part(metaclass=_OneOfEach):
    """A row's part of a global sum."""

    node: Node


@dataclass(frozen=True, eq=False)
class Kept(metaclass=_OneOfEach):
    """A value that an earlier stage has computed."""

    node: Node


Source = (
    Fixed
    | Stream
    | BaseUpdate
    | OldState
    | NewState
    | IsNew
    | Hyper
    | Scalar
    | Size
    | Constant
    | Normal
    | Elements
    | Total
    | Part
    | Kept
)


def source_of(node: Node) -> Source | None:
    """The source of a graph's input, and `None` for any other node."""
    source: Source | None = node.meta.get("source")
    return source


def is_like_the_gradient(source: Source | None) -> bool:
    """Whether the caller brings it, in a dtype of their choice."""
    return source is GRAD or isinstance(source, Stream | BaseUpdate)
