"""SOAP (arXiv:2409.11321)."""

import torch
from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import not_negative, positive, several_decays


@oc.rule
def soap(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 3e-3,
    betas: tuple[float, float] = (0.95, 0.95),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    precondition_frequency: int = 10,
    max_precond_dim: int = 10000,
    *,
    maximize: bool = False,
) -> Tensor:
    """SOAP: AdamW in the eigenbases of the moving averages of `GGᵀ` and `GᵀG`, one for each axis.

    A parameter's first step only finds the bases, which are refreshed every
    `precondition_frequency` steps after it. A vector, or an axis above `max_precond_dim`, is not
    rotated.
    """
    not_negative(lr=lr, weight_decay=weight_decay, max_precond_dim=max_precond_dim)
    positive(eps=eps)
    several_decays(betas, 2)
    every = precondition_frequency
    message = f"precondition_frequency must be a whole number above 0; got {every}."
    oc.require((every % 1 == 0) & (every > 0), message)
    g = -g if maximize else g
    bases = {
        axis: _basis(state, g, axis, betas[1], every)
        for axis in range(g.ndim)
        if (g.ndim == 2 or (g.ndim > 2 and g.shape[axis] > 1)) and g.shape[axis] <= max_precond_dim
    }
    moves, t = torch.where(state.step > 1, 1.0, 0.0), (state.step - 1).clamp_min(1)
    m = state.ema("mu", moves * g, betas[0])
    v = state.second_moment("nu", moves * _rotated(g, bases), betas[1])
    u = _rotated(_rotated(m, bases) / (v.sqrt() + eps), {axis: q.T for axis, q in bases.items()})
    u = oc.direction(u * ((1 - betas[1] ** t).sqrt() / (1 - betas[0] ** t)))
    return -lr * moves * ((1 - lr * weight_decay) * u + weight_decay * p)


def _basis(state: oc.RuleState, g: Tensor, axis: int, decay: float, every: int) -> Tensor:
    """Last step's eigenvectors of the average Gram matrix of the slices along an axis."""
    name = ("left", "right")[axis] if g.ndim == 2 else f"axis{axis}"
    slices = g.transpose(0, axis).flatten(1)
    gram = state.ema(name, slices @ slices.T, decay)
    basis = state.read(f"{name}_basis", torch.eye(g.shape[axis]))
    if state.step == 1:  # in float32 the solver may not converge
        state.write(f"{name}_basis", torch.linalg.eigh(gram.double())[1].flip(-1).to(g.dtype))
    elif (state.step - 1) % every == 0:
        # One power iteration, the largest eigenvalue first. Each vector then goes back to its
        # place, where its part of the second moment is.
        powered = gram @ basis
        order = (basis * powered).sum(0).argsort(dim=0, descending=True, stable=True)
        refreshed = torch.linalg.qr(powered.index_select(1, order))[0]
        state.write(f"{name}_basis", refreshed.index_select(1, order.argsort()))
    return basis


def _rotated(x: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for axis, basis in bases.items():
        x = x.transpose(axis, -1)  # as one matrix: a batch of thin products would be slow
        x = (x.flatten(0, -2) @ basis).reshape(x.shape).transpose(axis, -1)
    return x
