"""ε of a series of Poisson-sampled Gaussians, by the PLD accountant of `dp-accounting`."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from opake_compile.errors import ConfigurationError

SMALLEST_DELTA = 1e-12
ROUNDING = 1e-16
"""What is set aside of δ for each release, since the accountant's transforms round either way."""

_LEAST_NOISE, _MOST_NOISE = 0.02, 1e6


class Releases(NamedTuple):
    """`times` Gaussian mechanisms, each of which sees a record with probability `rate`."""

    times: int
    rate: float
    sensitivity: float = 1.0


def _grid(multiplier: float, rate: float) -> float:
    """The spacing of privacy losses. Any spacing gives an upper bound, and a fine one is slow."""
    inverse = 1 / multiplier
    spread = min(inverse, rate * math.sqrt(math.expm1(min(inverse**2, 100))))
    largest = 10 * inverse + inverse**2 / 2
    return max(spread / 20, largest / 30_000)


@functools.lru_cache(maxsize=4096)
def epsilon(releases: Releases, multiplier: float, delta: float) -> float:
    """An upper bound on ε, for one record added or removed."""
    if releases.times == 0:
        return 0.0
    multiplier /= releases.sensitivity
    if multiplier < _LEAST_NOISE:  # ε is in the thousands, where the accountant overflows
        return math.inf
    import dp_accounting  # it takes a second, and most programs never account

    event = dp_accounting.GaussianDpEvent(multiplier)
    if releases.rate < 1:
        event = dp_accounting.PoissonSampledDpEvent(releases.rate, event)
    accountant = dp_accounting.pld.PLDAccountant(
        dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE, _grid(multiplier, releases.rate)
    )
    return float(
        accountant.compose(event, releases.times).get_epsilon(delta - releases.times * ROUNDING)
    )


def noise_multiplier(releases: Releases, target: float, delta: float) -> float:
    """The least multiplier of four significant digits whose ε is within the target.

    Rounding makes it the same number on another machine, where a checkpoint's plan must match.
    """

    def is_enough(multiplier: float) -> bool:
        return epsilon(releases, multiplier, delta) <= target

    low = high = 1.0
    while not is_enough(high):
        low, high = high, high * 2
        if high > _MOST_NOISE:
            raise ConfigurationError(
                f"No noise multiplier up to {_MOST_NOISE:g} reaches epsilon={target}. Raise it."
            )
    while is_enough(low):
        low, high = low / 2, low
    while low < (middle := float(f"{(low + high) / 2:.4g}")) < high:
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
