"""The matrices of correlated noise, and the coefficients with the least error.

The error is the RMS, over the steps, of the noise in the running sum of the gradients.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Numbers = Sequence[float] | Floats


def _filtered(above: Numbers, below: Numbers, x: Floats) -> Floats:
    from scipy import signal  # it takes a second, and independent noise has no use for it

    return np.asarray(signal.lfilter(above, below, x), np.float64)


def solve_banded(coefficients: Numbers, x: Floats) -> Floats:
    """`C⁻¹x`, for bands."""
    return _filtered([1.0], coefficients, x) if len(coefficients) > 1 else x / coefficients[0]


def _times_buffered(scales: Numbers, decays: Numbers, x: Floats) -> Floats:
    """`Cx`, for buffers. One filter of a higher order would lose digits where decays are near 1."""
    pairs = zip(scales, decays, strict=True)
    return x + sum(_filtered([0.0, scale], [1.0, -decay], x) for scale, decay in pairs)


def solve_buffered(scales: Numbers, decays: Numbers, x: Floats) -> Floats:
    """`C⁻¹x`. The inverse has buffers too, whose decays are the recurrence's eigenvalues."""
    roots = np.sqrt(scales)
    values, vectors = np.linalg.eigh(np.diag(decays) - np.outer(roots, roots))
    return _times_buffered(-((roots @ vectors) ** 2), values, x)


def sensitivity(scales: Numbers, decays: Numbers, steps: int, apart: int) -> float:
    """The norm of the sum of the columns 0, `apart`, 2·`apart`, … of `C` (arXiv:2408.08868)."""
    taken = (np.arange(steps) % apart == 0).astype(np.float64)
    return float(np.linalg.norm(_times_buffered(scales, decays, taken))) if steps else 0.0


def error(sums: Floats) -> float:
    """The error, from the first column of the matrix that gives the running sum's noise."""
    return math.sqrt(np.arange(len(sums), 0, -1.0) @ sums**2 / len(sums))


@functools.lru_cache(256)
def best_bands(bands: int, steps: int) -> tuple[float, ...]:
    """The coefficients with the least error at norm 1.

    Each is sought as a share of the one before it. They thus fall, which keeps the noise bounded.
    """
    if bands == 1:
        return (1.0,)
    from scipy import optimize

    ones, counts = np.ones(steps), np.arange(steps, 0, -1.0)

    def coefficients(falls: Floats) -> Floats:
        logs: Floats = -np.concatenate([[0.0], falls]).cumsum()
        return np.exp(logs)

    def log_of_squared_error(falls: Floats) -> tuple[float, Floats]:
        c = coefficients(falls)
        sums = solve_banded(c, ones)
        weighted, again = counts * sums, solve_banded(c, sums)
        total = weighted @ sums
        lagged = np.array([weighted[lag:] @ again[: max(steps - lag, 0)] for lag in range(bands)])
        by_log = 2 * c * (c / (c @ c) - lagged / total)
        return math.log(total * (c @ c)), -by_log[::-1].cumsum()[::-1][1:]

    square_root = -np.log1p(-0.5 / np.arange(1, bands))
    found = optimize.minimize(
        log_of_squared_error,
        square_root,
        method="L-BFGS-B",
        jac=True,
        bounds=[(1e-4, 4.0)] * (bands - 1),
        options={"ftol": 1e-11, "maxiter": 200},
    )
    c = coefficients(found.x)
    return tuple(map(float, c / math.hypot(*c)))


@functools.lru_cache(256)
def best_buffers(buffers: int, steps: int, apart: int) -> tuple[tuple[float, ...], ...]:
    """The scales and the decays with the least error at a sensitivity of 1.

    Both are float32 numbers, so that the kernels make the very noise that is accounted for.
    """
    from scipy import optimize

    ones = np.ones(steps)

    def read(x: Floats) -> tuple[Floats, Floats]:
        shares = np.exp([0.0, *x[:buffers]])
        return shares[1:] / shares.sum(), 1 / (1 + np.exp(-x[buffers:]))

    def log_of_error(x: Floats) -> float:
        scales, decays = read(x)
        spread = error(solve_buffered(scales, decays, ones))
        return math.log(spread * sensitivity(scales, decays, steps, apart))

    # Memories from a few steps up to about an epoch, each with its share of a square root's tail.
    lengths = np.geomspace(2, 2 + min(apart, steps), 2 * buffers + 1)[1::2]
    found = optimize.minimize(
        log_of_error,
        np.concatenate([-np.log(lengths) / 2, np.log(lengths)]),
        method="L-BFGS-B",
        bounds=[(-20.0, 8.0)] * buffers + [(-8.0, 14.0)] * buffers,
        options={"ftol": 1e-6, "maxiter": 60},
    )
    return tuple(tuple(map(float, part.astype(np.float32))) for part in read(found.x))
