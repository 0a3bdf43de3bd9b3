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
    """SOAP: AdamW in the eigenbases of the moving averages of `GGᵀ` and `GᵀG`.

    A parameter's first step only finds the bases, which are then refreshed at every
    `precondition_frequency`-th step. A vector, or a side above `max_precond_dim`, is not rotated.
    """
    not_negative(lr=lr, weight_decay=weight_decay, max_precond_dim=max_precond_dim)
    positive(eps=eps)
    several_decays(betas, 2)
    every = precondition_frequency
    message = f"precondition_frequency must be a whole number above 0; got {every}."
    oc.require((every % 1 == 0) & (every > 0), message)
    g = -g if maximize else g
    g = g.flatten(1) if g.ndim > 2 else g
    left = right = None
    if g.ndim == 2:
        left = _basis(state, "left", g, betas[1], every, max_precond_dim)
        right = _basis(state, "right", g.T, betas[1], every, max_precond_dim)
    moves, t = torch.where(state.step > 1, 1.0, 0.0), (state.step - 1).clamp_min(1)
    m = state.ema("mu", moves * g, betas[0]) / (1 - betas[0] ** t)
    v = state.second_moment("nu", moves * _rotated(left, g, right), betas[1]) / (1 - betas[1] ** t)
    u = _rotated(left, _rotated(left, m, right) / (v.sqrt() + eps), right, back=True)
    return -lr * moves * (oc.direction(u.reshape(p.shape) if p.ndim > 2 else u) + weight_decay * p)


def _basis(
    state: oc.RuleState, side: str, g: Tensor, decay: float, every: int, most: int
) -> Tensor | None:
    """Last step's eigenvectors of the average of `g @ g.T`. A refresh is one power iteration."""
    if g.shape[0] > most:
        return None
    gram = state.ema(side, g @ g.T, decay)
    basis = state.read(f"{side}_basis", torch.eye(g.shape[0]))
    if state.step == 1:
        state.write(f"{side}_basis", torch.linalg.eigh(gram)[1].flip(-1))
    elif state.step % every == 0:
        state.write(f"{side}_basis", torch.linalg.qr(gram @ basis)[0])
    return basis


def _rotated(left: Tensor | None, x: Tensor, right: Tensor | None, back: bool = False) -> Tensor:
    x = x if left is None else (left if back else left.T) @ x
    return x if right is None else x @ (right.T if back else right)
