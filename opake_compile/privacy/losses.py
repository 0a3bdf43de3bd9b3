"""The privacy losses of one Poisson-sampled Gaussian, on a grid.

`dp-accounting` takes these from second differences of δ, one point at a time. On the grids that a
small rate needs, that takes seconds, and its rounding errors add mass that the steps multiply.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Losses(NamedTuple):
    """The chances of the losses from `lowest` times the grid up, and of an infinite one."""

    lowest: int
    chances: Floats
    infinite: float


def _masses(edges: Floats) -> Floats:
    """A standard normal's mass below the edges, between each two, and above them."""
    edges = np.concatenate([[-np.inf], edges, [np.inf]])
    tails = torch.special.erfc(torch.from_numpy(np.abs(edges) / math.sqrt(2))).numpy() / 2
    is_across = (edges[:-1] < 0) & (edges[1:] >= 0)
    masses: Floats = np.where(is_across, 1 - tails[:-1] - tails[1:], np.abs(np.diff(tails)))
    return masses


def _at_the_ends(masses: Floats, upper: Floats) -> Floats:
    """Each interval's mass, of which `upper` goes to its upper end and the rest to its lower."""
    upper = upper.clip(0, masses)
    return np.asarray(np.append(masses - upper, 0) + np.append(0, upper), np.float64)


@np.errstate(all="ignore")
def on_grid(multiplier: float, rate: float, grid: float, tail: float) -> list[Losses]:
    """The losses of removing a record, and of adding one if those differ.

    The outputs between two points are shared out to both, so that their mass stays the same with
    the record and without. That is never more private than the truth (arXiv:2207.04380).

    Args:
        tail: The most mass that may be left off the grid, and count as an infinite loss.
    """
    variance, absent = multiplier**2, np.log1p(-rate)
    reach = multiplier * math.sqrt(-2 * math.log(tail))
    ends = np.logaddexp(absent, math.log(rate) + np.array([-1, 1]) * (reach + 0.5) / variance)
    first, last = math.floor(ends[0] / grid), math.ceil(ends[1] / grid)
    losses = np.arange(first, last + 1) * grid
    # The log of how much likelier the output with each loss is, if the record is drawn.
    drawn = losses - math.log(rate) + np.log(np.maximum(-np.expm1(absent - losses), 0))
    without, shifted = (_masses(multiplier * drawn + side / multiplier) for side in (0.5, -0.5))
    present = (1 - rate) * without + rate * shifted

    # `present − without·exp(loss)`, with what cancels taken out. To leave a term out rounds up.
    odds = np.where(losses < -1, np.exp(losses) - (1 - rate), np.expm1(losses) + rate)[:-1]
    excess = rate * shifted[1:-1] - np.where(np.isfinite(odds), without[1:-1] * odds, 0)
    upper = excess / -math.expm1(-grid)
    removing = _at_the_ends(present[1:-1], upper)
    removing[0] += present[0]
    result = [Losses(first, removing, float(present[-1]))]
    if rate < 1:
        adding = _at_the_ends(without[1:-1], upper * np.exp(-losses[1:]))
        adding[-1] += without[-1]
        result.append(Losses(-last, adding[::-1], float(without[0])))
    return result
