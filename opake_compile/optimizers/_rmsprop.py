"""RMSprop."""

import torch
from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import decays, not_negative, positive

_CENTERED = (
    "centered=True cannot take noise_bias_correction: it subtracts the squared mean after the "
    "correction, which leaves a moment that no floor bounds. Turn one of the two off."
)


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
    momentum: float = 0.0,
    centered: bool = False,
    maximize: bool = False,
    noise_bias_correction: bool = False,
) -> Tensor:
    """RMSprop: `u = g / (√v + eps)`, with `v` the moving average of `g²`.

    `centered` takes the squared average of `g` off `v`. `momentum` sums the `u`s with that decay.
    """
    not_negative(lr=lr, momentum=momentum, weight_decay=weight_decay)
    positive(eps=eps)
    decays(alpha=alpha)
    oc.require(not (centered and noise_bias_correction), _CENTERED)
    g = -g if maximize else g
    g = g if decoupled_weight_decay else g + weight_decay * p
    v = state.second_moment("nu", g, alpha, fallback=g, fallback_floor=eps**2)
    if centered:  # rounding, or noised squares, can leave the difference at or below 0
        spread = v - state.ema("mu", g, alpha).square()
        v = torch.where(spread > 0, spread, v)
    u = oc.direction(g / (v.sqrt() + eps))
    if momentum > 0:
        u = momentum * state.read("trace") + u
        state.write("trace", u)
    return -lr * (u + weight_decay * p if decoupled_weight_decay else u)
