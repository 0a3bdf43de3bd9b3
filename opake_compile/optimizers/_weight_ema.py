"""An exponential moving average of the weights."""

import torch
from torch import Tensor

import opake_compile as oc


@oc.rule
def weight_ema(
    g: Tensor, p: Tensor, state: oc.RuleState, base: oc.Transformation, decay: float = 0.999
) -> Tensor:
    """Step as `base` does, and keep a moving average of the weights that each step leaves.

    It starts as the weights after the first step. It is `state.average`, and `eval()` puts it into
    a compiled model.
    """
    oc.require((decay >= 0) & (decay <= 1), f"decay must lie in [0, 1]; got {decay}.")
    update = state.apply("inner", base, g, p)
    weight = torch.where(state.step == 1, 1.0, 1 - decay)
    state.write("average", state.read("average", p).lerp(p + update, weight), publish=True)
    return update
