"""The noise that Clip21-SGD2M needs for a privacy budget, and the budget that a noise gives.

A message has L2 sensitivity `2τ`, so `T` steps are one Gaussian mechanism with
`μ = 2τ√T / noise_stddev`, whose (ε, δ) curve is known exactly.
"""

from __future__ import annotations

import math

import opake_compile as oc
from opake_compile.optimizers._checks import not_negative, positive

_UP = 1 + 1e-10  # the accountant's search may end on either side


def _sensitivity(delta: float, steps: int, tau: float) -> float:
    oc.require(0 < delta < 1, f"delta must lie in (0, 1); got {delta}.")
    positive(steps=steps, tau=tau)
    return 2 * tau * math.sqrt(steps)


def clip21_noise_stddev(epsilon: float, delta: float, steps: int, tau: float) -> float:
    """The least `noise_stddev` that makes `steps` steps (ε, δ)-DP for each worker's whole data."""
    from dp_accounting import gaussian_mechanism  # it takes a second

    positive(epsilon=epsilon)
    sensitivity = _sensitivity(delta, steps, tau)
    return sensitivity * float(gaussian_mechanism.get_sigma_gaussian(epsilon, delta)) * _UP


def clip21_epsilon(noise_stddev: float, delta: float, steps: int, tau: float) -> float:
    """The ε that `steps` steps spend. It is the inverse of `clip21_noise_stddev`."""
    from dp_accounting import gaussian_mechanism

    not_negative(noise_stddev=noise_stddev)
    ratio = noise_stddev / _sensitivity(delta, steps, tau)
    return float(gaussian_mechanism.get_epsilon_gaussian(ratio, delta)) * _UP
