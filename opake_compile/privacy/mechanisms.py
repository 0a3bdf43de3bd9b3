"""The kinds of noise, each with the sampling and the accounting that go with it.

Step `t` adds row `t` of `C⁻¹z`, where `z` is standard normal and `C` is lower triangular.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opake_compile.errors import ConfigurationError
from opake_compile.graph.spec import NoiseForm
from opake_compile.privacy import checks
from opake_compile.privacy.accounting import Releases


class Sampling(NamedTuple):
    """Batch `t` takes each record of group `t mod groups` with probability `rate`."""

    groups: int
    rate: float

    def __str__(self) -> str:
        if self.groups == 1:
            return f"each batch takes each record in secret with probability {self.rate:.4g}"
        odds = f" in secret with probability {self.rate:.4g}" * (self.rate < 1)
        return (
            f"each record falls at random into one of {self.groups} groups, and batch t takes "
            f"each record of group t mod {self.groups}{odds}"
        )


class Mechanism(abc.ABC):
    """What `noise=` takes."""

    @property
    @abc.abstractmethod
    def form(self) -> NoiseForm:
        """What the compiler has to know."""

    @abc.abstractmethod
    def sampling(self, records: int, batch_size: int) -> Sampling:
        """How batches must be drawn."""

    @abc.abstractmethod
    def releases(self, sampling: Sampling, steps: int) -> Releases:
        """A series of Gaussians that is no more private than the first `steps` steps."""

    @abc.abstractmethod
    def weights(self, step: int) -> tuple[float, ...]:
        """What `nₜ` takes of `zₜ`, and then of each earlier value that `form` names."""

    @abc.abstractmethod
    def stddevs(self, steps: int) -> list[float]:
        """The standard deviation of each `nₜ`: the norms of the rows of `C⁻¹`."""


@dataclass(frozen=True)
class Banded(Mechanism):
    """`C[i, j] = coefficients[i − j]`, with norm 1. One band is independent noise."""

    coefficients: tuple[float, ...]

    def __str__(self) -> str:
        bands = len(self.coefficients)
        return "independent noise" if bands == 1 else f"banded noise of {bands} bands"

    @property
    def form(self) -> NoiseForm:
        return NoiseForm(kept=len(self.coefficients) - 1)

    def sampling(self, records: int, batch_size: int) -> Sampling:
        bands = len(self.coefficients)
        if bands * batch_size > records:
            raise ConfigurationError(
                f"{bands} bands with batches of {batch_size} need {bands * batch_size} records; "
                f"got {records}. Use at most {records // batch_size} bands, or smaller batches."
            )
        return Sampling(bands, bands * batch_size / records)

    def releases(self, sampling: Sampling, steps: int) -> Releases:
        # The columns of a record's steps share no row, so each is a Gaussian of its own.
        return Releases(math.ceil(steps / sampling.groups), sampling.rate)

    def weights(self, step: int) -> tuple[float, ...]:
        return self._weights

    @functools.cached_property
    def _weights(self) -> tuple[float, ...]:
        first, *rest = self.coefficients
        return (1 / first, *(-c / first for c in rest))

    def stddevs(self, steps: int) -> list[float]:
        fresh, *past = self._weights
        inverse, oldest_first = np.zeros(len(past) + steps), np.array(past[::-1])
        inverse[len(past)] = fresh
        for step in range(1, steps if past else 0):
            inverse[len(past) + step] = inverse[step : len(past) + step] @ oldest_first
        return list(map(float, np.sqrt(np.cumsum(inverse[len(past) :] ** 2))))


@dataclass(frozen=True)
class LambdaCGD(Mechanism):
    """`C[i, j] = decay^(i − j)`, so that `nₜ = zₜ − decay·zₜ₋₁`."""

    decay: float

    def __str__(self) -> str:
        return f"λ-CGD noise with λ = {self.decay:g}"

    @property
    def form(self) -> NoiseForm:
        return NoiseForm(redrawn=True)

    def sampling(self, records: int, batch_size: int) -> Sampling:
        groups = records // batch_size
        return Sampling(groups, groups * batch_size / records)

    def releases(self, sampling: Sampling, steps: int) -> Releases:
        # No entry of C is negative, so the worst record is in group 0 and always pulls one way.
        # Leaving it out of some of its batches only lowers that, so the rate is not counted on.
        entry = squares = 0.0
        for step in range(steps):
            entry = self.decay * entry + (step % sampling.groups == 0)
            squares += entry * entry
        return Releases(min(steps, 1), 1.0, math.sqrt(squares))

    def weights(self, step: int) -> tuple[float, ...]:
        return (1.0, -self.decay if step else 0.0)

    def stddevs(self, steps: int) -> list[float]:
        return [1.0] + [math.hypot(1, self.decay)] * (steps - 1)


INDEPENDENT = Banded((1.0,))


def banded(bands: int, coefficients: Iterable[float] | None = None) -> Mechanism:
    """Noise that later steps partly cancel (arXiv:2306.08153). It keeps `bands − 1` model copies.

    `nₜ = (zₜ − Σⱼ cⱼ·nₜ₋ⱼ) / c₀`, for `j` from 1 to `bands − 1`.

    Args:
        coefficients: `c`, which is scaled to norm 1. By default `cⱼ ∝ C(2j, j) / 4ʲ`.
    """
    bands = checks.count("bands", bands)
    if coefficients is None:
        c = [math.comb(2 * j, j) / 4**j for j in range(bands)]
    else:
        given = list(coefficients) if isinstance(coefficients, Iterable) else [coefficients]
        c = [checks.real("Each of the coefficients", value) for value in given]
        if len(c) != bands:
            raise ConfigurationError(f"{bands} bands take {bands} coefficients; got {len(c)}.")
        if c[0] == 0 or np.abs(np.roots(c)).max(initial=0) > 1 - 1e-9:
            raise ConfigurationError(
                f"With the coefficients {c} the noise would grow without bound. Every root of "
                "c₀xᵇ⁻¹ + c₁xᵇ⁻² + … must lie inside the unit circle, as it does if they are "
                "positive and strictly falling."
            )
    norm = math.hypot(*c)
    return Banded(tuple(value / norm for value in c))


def lambda_cgd(decay: float) -> Mechanism:
    """Noise of which the next step takes back a share: `nₜ = zₜ − decay·zₜ₋₁`.

    It takes no memory, since `zₜ₋₁` is drawn again from its key. It gains nothing from sampling,
    so it pays only at larger ε.
    """
    decay = checks.real("decay", decay)
    if not 0 <= decay < 1:
        raise ConfigurationError(f"decay must be at least 0 and below 1; got {decay}.")
    return LambdaCGD(decay)
