"""Stochastic gradient descent."""

import torch
from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import not_negative


@oc.rule
def sgd(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    *,
    moment_requires_grad: bool = False,
    maximize: bool = False,
) -> Tensor:
    """SGD with momentum, as `torch.optim.SGD`. It ignores σ.

    `moment_requires_grad` changes nothing: the state is differentiable whenever the gradients are.
    """
    not_negative(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
    if nesterov:
        message = (
            f"nesterov needs momentum above 0 and dampening 0; got {momentum} and {dampening}."
        )
        oc.require((momentum > 0) & (dampening == 0), message, at_call=True)
    u = g = (-g if maximize else g) + weight_decay * p
    if momentum > 0:
        weight = torch.where(state.is_new("trace"), 1.0, 1 - dampening)
        u = momentum * state.read("trace") + weight * g
        state.write("trace", u)
        u = g + momentum * u if nesterov else u
    return -lr * oc.direction(u)
