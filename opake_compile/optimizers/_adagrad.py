"""Adagrad."""

from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import not_negative, positive


@oc.rule
def adagrad(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1e-2,
    eps: float = 1e-10,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    *,
    decoupled_weight_decay: bool = True,
    lr_decay: float = 0.0,
    maximize: bool = False,
) -> Tensor:
    """Adagrad: `u = g / (√v + eps)`, with `v` the sum of `g²`.

    DP training needs `noise_bias_correction=True`: without it the noise adds σ² to the sum at
    every step, and the steps shrink to nothing.
    """
    not_negative(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay)
    not_negative(initial_accumulator_value=initial_accumulator_value)
    positive(eps=eps)
    g = -g if maximize else g
    g = g if decoupled_weight_decay else g + weight_decay * p
    v = state.second_moment("v_acc", g, None, init=initial_accumulator_value)
    u = oc.direction(g / (v.sqrt() + eps))
    rate = lr / (1 + lr_decay * (state.step - 1))
    return -rate * (u + weight_decay * p if decoupled_weight_decay else u)
