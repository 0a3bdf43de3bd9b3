"""Lion (arXiv:2302.06675)."""

from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import not_negative, several_decays


@oc.rule
def lion(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    *,
    decoupled_weight_decay: bool = True,
    maximize: bool = False,
) -> Tensor:
    """Lion: `u = sign(β₁·m + (1 − β₁)·g)`, with last step's `m`. It ignores σ."""
    not_negative(lr=lr, weight_decay=weight_decay)
    several_decays(betas, 2)
    g = -g if maximize else g
    g = g if decoupled_weight_decay else g + weight_decay * p
    u = oc.direction((betas[0] * state.read("m") + (1 - betas[0]) * g).sign())
    state.ema("m", g, betas[1])
    return -lr * (u + weight_decay * p if decoupled_weight_decay else u)
