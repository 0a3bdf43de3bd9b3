"""Range checks that the built-in rules share. They use nothing but `oc.require`."""

from __future__ import annotations

import opake_compile as oc


def not_negative(**values: float) -> None:
    """Require that each value is at least 0."""
    for name, value in values.items():
        oc.require(value >= 0, f"{name} must be at least 0; got {value}.")


def positive(**values: float) -> None:
    """Require that each value is above 0."""
    for name, value in values.items():
        oc.require(value > 0, f"{name} must be above 0; got {value}.")


def decays(**values: float) -> None:
    """Require that each value lies in [0, 1)."""
    for name, value in values.items():
        oc.require((value >= 0) & (value < 1), f"{name} must lie in [0, 1); got {value}.")


def several_decays(betas: tuple[float, ...], count: int) -> None:
    """Require a tuple of decays."""
    fits = isinstance(betas, tuple) and len(betas) == count
    oc.require(fits, f"betas must be {count} numbers; got {betas}.")
    decays(**{f"betas[{i}]": beta for i, beta in enumerate(betas)})
