"""Muon: momentum, made nearly orthogonal."""

import math

import torch
from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import not_negative, positive

_ADJUSTMENTS = (None, "original", "match_rms_adamw")


@oc.rule
def muon(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    bfloat16: bool = True,
    maximize: bool = False,
) -> Tensor:
    """Muon, as `torch.optim.Muon`: Newton–Schulz steps make a matrix's momentum nearly orthogonal.

    They run in bfloat16, or with `bfloat16=False` in the precision of the rest. A convolution's
    filter is a matrix with a row for each slice along its first axis. It ignores σ.
    """
    _check(ns_coefficients, ns_steps, adjust_lr_fn)
    not_negative(lr=lr, weight_decay=weight_decay, momentum=momentum, ns_steps=ns_steps)
    positive(eps=eps)
    message = "muon takes only matrices and filters. Give the other parameters another rule."
    oc.require(g.ndim >= 2, message)
    rows, columns, (a, b, c) = g.shape[0], math.prod(g.shape[1:]), ns_coefficients
    g = -g if maximize else g
    m = state.ema("trace", g, momentum)
    x = g.lerp(m, momentum) if nesterov else m
    x = x / x.norm().clamp_min(eps)
    x = x.flatten(1) if g.ndim > 2 else x
    narrow = torch.bfloat16 if bfloat16 else g.dtype
    x = x.to(narrow).T if rows > columns else x.to(narrow)  # for the smaller Gram matrix
    for _ in range(int(ns_steps)):  # each sum is rounded once, and not term by term
        gram = x @ x.T
        polynomial = (b * gram.to(g.dtype) + c * (gram @ gram).to(g.dtype)).to(narrow)
        x = (a * x.to(g.dtype) + (polynomial @ x).to(g.dtype)).to(narrow)
    x = x.T if rows > columns else x
    u = oc.direction((x.reshape(g.shape) if g.ndim > 2 else x).to(g.dtype))
    if adjust_lr_fn == "match_rms_adamw":
        return -lr * (0.2 * math.sqrt(max(rows, columns)) * u + weight_decay * p)
    return -lr * (math.sqrt(max(1, rows / columns)) * u + weight_decay * p)


def _check(coefficients: tuple[float, ...], steps: int, adjustment: str | None) -> None:
    fits = isinstance(coefficients, tuple) and len(coefficients) == 3
    oc.require(fits, f"ns_coefficients must be 3 numbers; got {coefficients}.")
    whole = (steps % 1 == 0) & (steps < 100)
    oc.require(whole, f"ns_steps must be a whole number below 100; got {steps}.")
    message = f"adjust_lr_fn must be one of {_ADJUSTMENTS}; got {adjustment!r}."
    oc.require(adjustment in _ADJUSTMENTS, message)
