"""Rectified Adam (arXiv:1908.03265)."""

import torch
from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._checks import not_negative, positive, several_decays


@oc.rule
def radam(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    decoupled_weight_decay: bool = False,
    debias_eps: bool = False,
    maximize: bool = False,
) -> Tensor:
    """RAdam: `u = m̂` until `v` has seen enough steps, and then `u = r·m̂ / (√v̂ + eps)`.

    With `debias_eps`, `eps` is added to `√v` before the hat, as in `torch.optim.RAdam`.
    """
    not_negative(lr=lr, weight_decay=weight_decay)
    positive(eps=eps)
    several_decays(betas, 2)
    g = -g if maximize else g
    g = g if decoupled_weight_decay else g + weight_decay * p
    m = state.ema("mu", g, betas[0], debias=True)
    v = state.second_moment("nu", g, betas[1], debias=True, fallback=m, fallback_floor=eps**2)
    limit, power = 2 / (1 - betas[1]) - 1, betas[1] ** state.step
    rho = limit - 2 * state.step * power / (1 - power)
    r = torch.where(rho > 5, (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho), 1.0)
    root = v.sqrt() + (eps / (1 - power).sqrt() if debias_eps else eps)
    u = oc.direction(torch.where(rho > 5, r.sqrt() * m / root, m))
    return -lr * (u + weight_decay * p if decoupled_weight_decay else u)
