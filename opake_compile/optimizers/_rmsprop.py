"""RMSprop."""

from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import decays, not_negative, positive


@oc.rule
def rmsprop(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    decoupled_weight_decay: bool = True,
) -> Tensor:
    """RMSprop: `u = g / (√v + eps)`, with `v` the moving average of `g²`."""
    not_negative(lr=lr, weight_decay=weight_decay)
    positive(eps=eps)
    decays(alpha=alpha)
    g = g if decoupled_weight_decay else g + weight_decay * p
    v = state.second_moment("nu", g, alpha, fallback=g, fallback_floor=eps**2)
    u = oc.direction(g / (v.sqrt() + eps))
    return -lr * (u + weight_decay * p if decoupled_weight_decay else u)
