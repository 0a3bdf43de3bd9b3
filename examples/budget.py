"""Privacy accounting for Poisson-sampled Gaussian steps, by Google's `dp_accounting`."""

import dp_accounting
from dp_accounting.pld import PLDAccountant


def _event(multiplier: float, rate: float, steps: int) -> dp_accounting.DpEvent:
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
    return dp_accounting.SelfComposedDpEvent(step, steps)


def _accountant() -> PLDAccountant:
    return PLDAccountant(value_discretization_interval=1e-3)  # it rounds ε up


def noise_multiplier(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """The noise that keeps `steps` steps within (ε, δ)."""
    return dp_accounting.calibrate_dp_mechanism(
        _accountant, lambda multiplier: _event(multiplier, rate, steps), epsilon, delta, tol=1e-3
    )
