"""AdEMAMix (arXiv:2409.03137)."""

from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import not_negative, positive, several_decays


@oc.rule
def ademamix(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1e-3,
    betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    alpha: float = 5.0,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    decoupled_weight_decay: bool = True,
    maximize: bool = False,
) -> Tensor:
    """AdEMAMix: `u = (m̂₁ + α·m₂) / (√v̂ + eps)`, with `m₂` a much slower average than `m₁`."""
    not_negative(lr=lr, alpha=alpha, weight_decay=weight_decay)
    positive(eps=eps)
    several_decays(betas, 3)
    g = -g if maximize else g
    g = g if decoupled_weight_decay else g + weight_decay * p
    m = state.ema("m_fast", g, betas[0], debias=True) + alpha * state.ema("m_slow", g, betas[2])
    v = state.second_moment("nu", g, betas[1], debias=True, fallback=m, fallback_floor=eps**2)
    u = oc.direction(m / (v.sqrt() + eps))
    return -lr * (u + weight_decay * p if decoupled_weight_decay else u)
