"""ε of a series of Poisson-sampled Gaussians, whose losses `dp-accounting` composes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opake_compile.errors import ConfigurationError
from opake_compile.privacy import losses

SMALLEST_DELTA = 1e-12
ROUNDING = 1e-16
"""What is set aside of δ for each release, since the accountant's transforms round either way."""

_LEAST_NOISE, _MOST_NOISE = 0.02, 1e6
_CUT = 1e-4  # of δ, for the tails that the grids leave out

# A grid's excess shrinks at least as its root, so later halvings take 2.4 times the last at most.
_SETTLED, _STILL_TO_FALL, _MOST_HALVINGS = 0.01, 4, 12
_MOST_GUESSES = 12


class Releases(NamedTuple):
    """`times` Gaussian mechanisms, each of which sees a record with probability `rate`."""

    times: int
    rate: float
    sensitivity: float = 1.0


def _grid(multiplier: float, rate: float) -> float:
    """A spacing of privacy losses that is fine enough, unless that would take too many points."""
    inverse = 1 / multiplier
    spread = min(inverse, rate * math.sqrt(math.expm1(min(inverse**2, 100))))
    largest = 10 * inverse + inverse**2 / 2
    sampled = math.log1p(rate * math.expm1(min(largest, 100))) + max(largest - 100, 0)
    return max(spread / 20, min(largest / 30_000, sampled / 5000))


@functools.lru_cache(maxsize=4096)
def _on_grid(times: int, rate: float, multiplier: float, delta: float, grid: float) -> float:
    from dp_accounting.pld import pld_pmf  # it takes a second, and most programs never account

    each = losses.on_grid(multiplier, rate, grid, _CUT * delta / times)
    composed = (pld_pmf.DensePLDPmf(grid, *one, True).self_compose(times) for one in each)
    with np.errstate(over="ignore"):
        return float(max(pmf.get_epsilon_for_delta(delta - times * ROUNDING) for pmf in composed))


def _bounds(releases: Releases, multiplier: float, delta: float) -> Iterator[tuple[float, float]]:
    """Upper bounds on ε from ever finer grids, each with how far it fell, until that is little."""
    times, rate, sensitivity = releases
    multiplier /= sensitivity if times else 1
    if rate == 1 and times:  # together they are one Gaussian
        times, multiplier = 1, multiplier / math.sqrt(times)
    if times == 0 or multiplier < _LEAST_NOISE:  # ε in the thousands overflows the accountant
        yield math.inf if times else 0.0, 0.0
        return
    grid = _grid(multiplier, rate)
    last = _on_grid(times, rate, multiplier, delta, 2 * grid)
    for halvings in range(_MOST_HALVINGS):
        found = min(last, _on_grid(times, rate, multiplier, delta, grid / 2**halvings))
        yield found, last - found
        if found >= last * (1 - _SETTLED):
            return
        last = found


def epsilon(releases: Releases, multiplier: float, delta: float) -> float:
    """An upper bound on ε, for one record added or removed."""
    return min(bound for bound, _ in _bounds(releases, multiplier, delta))


def noise_multiplier(releases: Releases, target: float, delta: float) -> float:
    """The least multiplier of four significant digits whose ε is within the target.

    Rounding makes it the same number on another machine, where a checkpoint's plan must match.
    """

    @functools.cache
    def excess(multiplier: float) -> float:
        """The log of ε over the target. Far from it, a coarse grid tells which side it is on."""
        for bound, fall in _bounds(releases, multiplier, delta):
            if bound < target / 2 or bound - _STILL_TO_FALL * fall > 2 * target:
                break
        return math.log(bound / target) if bound else -math.inf

    low = high = 1.0
    while excess(high) > 0:
        low, high = high, high * 2
        if high > _MOST_NOISE:
            raise ConfigurationError(
                f"No noise multiplier up to {_MOST_NOISE:g} reaches epsilon={target}. Raise it."
            )
    while excess(low) <= 0:
        low, high = low / 2, low
    tried = [low, high]
    while low < (middle := _rounded((low + high) / 2)) < high:
        # ε is nearly a power of the multiplier, so a line through the last two saves most tries.
        before, last = tried[-2:]
        slope = (excess(last) - excess(before)) / math.log(last / before)
        if -math.inf < slope < -0.1 and len(tried) < _MOST_GUESSES:
            guess, digit = (
                last * math.exp(-excess(last) / slope),
                10 ** math.floor(math.log10(low) - 3),
            )
            if low <= guess <= high:
                guess = _rounded(min(max(guess, low + digit), high - digit))
                middle = guess if low < guess < high else middle
        low, high = (middle, high) if excess(middle) > 0 else (low, middle)
        tried.append(middle)
    return high


def _rounded(multiplier: float) -> float:
    return float(f"{multiplier:.4g}")
