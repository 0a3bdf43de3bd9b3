"""Prodigy (arXiv:2306.06101)."""

import math

import torch
from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import decays, not_negative, positive, several_decays

_NO_ABSOLUTE_FLOOR = (
    "prodigy cannot honour variance_floor: its second moment is scaled by d². Use relative_floor."
)


@oc.rule
def prodigy(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    beta3: float | None = None,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decouple: bool = True,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: float = 1e-6,
    d_coef: float = 1.0,
    growth_rate: float = math.inf,
    fsdp_in_use: bool = False,
    slice_p: int = 1,
    *,
    maximize: bool = False,
    variance_floor: float | None = None,
) -> Tensor:
    """Prodigy, as in `prodigyopt`: Adam, times an estimate `d` of the distance to the solution.

    Leave `lr` at 1. `fsdp_in_use` changes nothing: the sums always span a sharded model.
    """
    not_negative(lr=lr, weight_decay=weight_decay)
    positive(eps=eps, d0=d0, d_coef=d_coef, growth_rate=growth_rate)
    several_decays(betas, 2)
    decays(beta3=(beta3 := math.sqrt(betas[1]) if beta3 is None else beta3))
    message = f"slice_p must be a whole number above 0; got {slice_p}."
    oc.require((slice_p % 1 == 0) & (slice_p > 0), message)
    oc.require(variance_floor is None, _NO_ABSOLUTE_FLOOR)
    g = -g if maximize else g
    g = g if decouple else g + weight_decay * p
    d, k = state.model.read("d", d0), state.model.read("k", 0.0) + 1
    rate = lr * d
    if use_bias_correction:
        rate = rate * (1 - betas[1] ** k).sqrt() / (1 - betas[0] ** k)
    on = (lr > 0) * 1.0  # at lr = 0, no average moves

    some_g, some_p = (x.flatten()[:: int(slice_p)] if slice_p > 1 else x for x in (g, p))
    s = beta3**on * state.read("s") + on * d / d0 * (d if safeguard_warmup else rate) * some_g
    state.write("s", s)
    progress = oc.global_sum(d / d0 * rate * some_g * (state.read("p0", some_p) - some_p))
    size = oc.global_sum(on * s.abs())
    new_d = _estimate(state, progress, size, beta3, d0, d_coef, growth_rate)

    m = state.ema("mu", d * g, betas[0] ** on) if betas[0] > 0 else new_d * g
    v = state.second_moment("nu", d * g, betas[1] ** on)
    u = oc.direction(m / (v.sqrt() + new_d * eps))
    return torch.where(size > 0, -rate, 0.0) * (u + weight_decay * p if decouple else u)


def _estimate(
    state: oc.RuleState,
    progress: Tensor,
    size: Tensor,
    beta3: float,
    d0: float,
    d_coef: float,
    growth_rate: float,
) -> Tensor:
    """Advance the model's numbers, unless there is nothing to learn from yet. Gives the new `d`."""
    starts = {"d": d0, "d_max": d0, "d_numerator": 0.0, "k": 0.0}
    old = {name: state.model.read(name, start) for name, start in starts.items()}
    numerator = beta3 * old["d_numerator"] + progress
    d_hat = d_coef * numerator / torch.where(size > 0, size, 1.0)
    d_max = old["d_max"].maximum(d_hat)
    d = torch.where(old["d"] == d0, old["d"].maximum(d_hat), old["d"])
    d = d_max.minimum(d * growth_rate)
    for name, new in {"d": d, "d_max": d_max, "d_numerator": numerator, "k": old["k"] + 1}.items():
        state.model.write(name, torch.where(size > 0, new, old[name]))
    return torch.where(size > 0, d, old["d"])
