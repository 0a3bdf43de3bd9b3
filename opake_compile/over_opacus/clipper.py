"""What the two ways of clipping share: the bound, and the form of their result."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from opake_compile.errors import ConfigurationError
from opake_compile.over_opacus.watch import Watch
from opake_compile.privacy import checks


class Bound:
    """The one home of `max_grad_norm`, which the clipping and the noise both read.

    Attributes:
        parts: One bound for a record's whole gradient, or one for each trained parameter.
    """

    def __init__(self, value: object, layers: int | None) -> None:
        self.layers = layers
        self.parts = self._checked(value)

    def _checked(self, value: object) -> tuple[float, ...]:
        if self.layers is None:
            return (checks.positive("max_grad_norm", value),)
        parts = tuple(value) if isinstance(value, Iterable) else ()
        if len(parts) != self.layers:
            raise ConfigurationError(
                f"With clipping='per_layer', max_grad_norm must list a bound for each of the "
                f"{self.layers} trained parameters; got {value!r}."
            )
        return tuple(checks.positive("Each max_grad_norm", part) for part in parts)

    @property
    def total(self) -> float:
        """How far one record can move the sum."""
        return math.hypot(*self.parts)

    def set(self, value: object) -> None:
        """Change the bound. One number for bounds by layer scales them all."""
        if self.layers is not None and not isinstance(value, (list, tuple)):
            factor = checks.positive("max_grad_norm", value) / self.total
            value = [part * factor for part in self.parts]
        self.parts = self._checked(value)


class Clipped(NamedTuple):
    """One physical batch's clipped sum over the divisor, with `None` for a leaf that it missed."""

    sums: list[Tensor | None]
    rows: int
    bound: tuple[float, ...]

    @property
    def max_norm(self) -> float:
        """How far one record can have moved the sum, before the divisor."""
        return math.hypot(*self.bound)


class Clipper(abc.ABC):
    """Turns what a backward pass left on the model into a clipped sum."""

    def __init__(self, watch: Watch, params: Sequence[Tensor], bound: Bound, divisor: int) -> None:
        self.watch, self.params, self.bound, self.divisor = watch, params, bound, divisor

    @abc.abstractmethod
    def take(self) -> Clipped:
        """The result of the one backward pass since the last step."""

    def zero_grad(self) -> None:
        """Drop the last backward pass. A forward pass may still be waiting for its own."""
        for param in self.params:
            param.grad = None
            vars(param).update(grad_sample=None, summed_grad=None)

    def clear(self) -> None:
        """Drop all that any pass left behind."""
        self.zero_grad()
        self.watch.clear()
