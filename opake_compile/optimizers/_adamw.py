"""Adam with decoupled weight decay (arXiv:1711.05101)."""

from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import not_negative, positive, several_decays


@oc.rule
def adamw(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    *,
    decoupled_weight_decay: bool = True,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Tensor:
    """AdamW: `u = m̂ / (√v̂ + eps)`, with `m` and `v` moving averages of `g` and `g²`."""
    not_negative(lr=lr, weight_decay=weight_decay)
    positive(eps=eps)
    several_decays(betas, 2)
    g = -g if maximize else g
    g = g if decoupled_weight_decay else g + weight_decay * p
    m = state.ema("mu", g, betas[0], debias=True)
    v = state.second_moment("nu", g, betas[1], debias=True, fallback=m, fallback_floor=eps**2)
    v = _largest_yet(state, v, betas[1]) if amsgrad else v
    u = oc.direction(m / (v.sqrt() + eps))
    return -lr * (u + weight_decay * p if decoupled_weight_decay else u)


def _largest_yet(state: oc.RuleState, v: Tensor, decay: float) -> Tensor:
    """AMSGrad: the largest that a moment has been without its hat, given this step's hat."""
    bias = 1 - decay**state.step
    largest = (v * bias).maximum(state.read("nu_max"))
    state.write("nu_max", largest)
    return largest / bias
