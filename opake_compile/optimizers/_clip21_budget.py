"""The noise that Clip21-SGD2M needs for a privacy budget, and the budget that a noise gives.

A message has L2 sensitivity `2τ`, so `T` steps are one Gaussian mechanism with
`μ = 2τ√T / noise_stddev`, whose (ε, δ) curve is known exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

import opake_compile as oc
from opake_compile.optimizers._checks import not_negative, positive


def _delta(epsilon: float, mu: float) -> float:
    points = torch.tensor([mu / 2, -mu / 2], dtype=torch.float64, device="cpu") - epsilon / mu
    upper, lower = torch.special.log_ndtr(points).tolist()
    return float(math.exp(upper) * -math.expm1(min(epsilon + lower - upper, 0.0)))


def _least(is_enough: Callable[[float], bool]) -> float:
    """The least positive number that is enough, rounded up."""
    low, high = 0.0, 1.0
    while high < math.inf and not is_enough(high):
        low, high = high, 2 * high
    while high - low > 1e-12 * high > 1e-300:
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _sensitivity(delta: float, steps: int, tau: float) -> float:
    oc.require(0 < delta < 1, f"delta must lie in (0, 1); got {delta}.")
    positive(steps=steps, tau=tau)
    return 2 * tau * math.sqrt(steps)


def clip21_noise_stddev(epsilon: float, delta: float, steps: int, tau: float) -> float:
    """The least `noise_stddev` that makes `steps` steps (ε, δ)-DP for each worker's whole data."""
    positive(epsilon=epsilon)
    sensitivity = _sensitivity(delta, steps, tau)
    if epsilon == math.inf:
        return 0.0
    return sensitivity * _least(lambda ratio: _delta(epsilon, 1 / ratio) <= delta)


def clip21_epsilon(noise_stddev: float, delta: float, steps: int, tau: float) -> float:
    """The ε that `steps` steps spend. It is the inverse of `clip21_noise_stddev`."""
    not_negative(noise_stddev=noise_stddev)
    sensitivity = _sensitivity(delta, steps, tau)
    if noise_stddev == 0:
        return math.inf
    mu = sensitivity / noise_stddev
    if mu == 0 or _delta(0.0, mu) <= delta:
        return 0.0
    return _least(lambda epsilon: _delta(epsilon, mu) <= delta)
