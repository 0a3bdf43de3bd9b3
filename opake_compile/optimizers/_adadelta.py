"""Adadelta (arXiv:1212.5701)."""

from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import decays, not_negative, positive


@oc.rule
def adadelta(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    *,
    decoupled_weight_decay: bool = True,
    maximize: bool = False,
) -> Tensor:
    """Adadelta: `u = g·√(d + eps) / √(v + eps)`, with `d` the moving average of earlier `u²`."""
    not_negative(lr=lr, weight_decay=weight_decay)
    positive(eps=eps)
    decays(rho=rho)
    g = -g if maximize else g
    g = g if decoupled_weight_decay else g + weight_decay * p
    v = state.second_moment("v_g", g, rho, fallback=g)
    k = ((state.read("v_dx") + eps) / (v + eps)).sqrt()
    delta = k * g
    state.second_moment("v_dx", delta, rho)
    u = oc.direction(delta)
    return -lr * (u + weight_decay * p if decoupled_weight_decay else u)
