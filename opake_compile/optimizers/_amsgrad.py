"""AMSGrad's running maximum, which Adam and AdamW share."""

from torch import Tensor

import opake_compile as oc


def largest_yet(state: oc.RuleState, v: Tensor, decay: float) -> Tensor:
    """The largest that a moment has been without its hat, given this step's hat."""
    bias = 1 - decay**state.step
    largest = (v * bias).maximum(state.read("nu_max"))
    state.write("nu_max", largest)
    return largest / bias
