"""Adam (arXiv:1412.6980)."""

import inspect

from torch import Tensor

import opake_compile as oc
from opake_compile.optimizers._adamw import adamw


@oc.rule
def adam(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    decoupled_weight_decay: bool = False,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Tensor:
    """Adam: `u = m̂ / (√v̂ + eps)`, with weight decay added to the gradient."""
    return inspect.unwrap(adamw)(  # type: ignore[no-any-return]
        g,
        p,
        state,
        lr,
        betas,
        eps,
        weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
    )
