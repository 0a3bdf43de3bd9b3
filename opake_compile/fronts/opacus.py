"""Telling a rule how much noise Opacus has put into `.grad`."""

from __future__ import annotations

from typing import Any

from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.fronts.in_place import CompiledOptimizer

_ON_ONE_RANK = (
    "DPOptimizer",
    "DPPerLayerOptimizer",
    "AdaClipDPOptimizer",
    "DPOptimizerFastGradientClipping",
)
_ACROSS_RANKS = (
    "DistributedDPOptimizer",
    "SimpleDistributedPerLayerOptimizer",
    "DistributedDPOptimizerFastGradientClipping",
)


def _noise_stddev(wrapper: Any) -> Any:
    """σ of the gradients that the wrapper has just noised. It is a tensor if the bound is one."""
    kind, multiplier = type(wrapper).__name__, wrapper.noise_multiplier
    if kind == "AdaClipDPOptimizer" and multiplier > 0:
        # Part of the budget goes to the count of clipped examples (arXiv:1905.03871, theorem 1).
        multiplier = (1 / multiplier**2 - 1 / (4 * wrapper.unclipped_num_std**2)) ** -0.5
    elif kind.endswith("FastGradientClipping"):
        multiplier = getattr(wrapper, "_adjusted_noise_multiplier", multiplier)
    divisor = 1
    if wrapper.loss_reduction == "mean":
        ranks = wrapper.world_size if kind in _ACROSS_RANKS else 1
        divisor = wrapper.expected_batch_size * wrapper.accumulated_iterations * ranks
    return multiplier * wrapper.max_grad_norm / divisor


class _Relay:
    """Reads σ in the wrapper's step hook, and hands it to the one step that follows.

    Later would be too late: adaptive clipping moves its bound before the inner step.
    """

    def __init__(self, earlier_hook: Any) -> None:
        self.earlier_hook = earlier_hook
        self.sigma: Any = None

    def __call__(self, wrapper: Any) -> None:
        if self.earlier_hook is not None:
            self.earlier_hook(wrapper)  # the accountant
        self.sigma = _noise_stddev(wrapper)

    def before_step(self, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        sigma, self.sigma = self.sigma, None
        if sigma is None:
            raise ConfigurationError(
                "This step did not come through Opacus's noise. Call step on the optimizer that "
                "make_private gave, and attach no step hook after oc.attach_opacus."
            )
        return args, {**kwargs, "noise_stddev": sigma}


def attach_opacus(dp_optimizer: Any) -> None:
    """Give the rule inside an Opacus optimizer the σ of each step, and `train()` and `eval()`.

    Call it after `make_private`. The accountant keeps counting. A wrapper whose noise cannot be
    known, which includes any subclass of Opacus's own, is refused.
    """
    kind = type(dp_optimizer)
    accepted = _ON_ONE_RANK + _ACROSS_RANKS
    if kind.__module__.partition(".")[0] != "opacus" or kind.__name__ not in accepted:
        raise InputTypeError(
            f"attach_opacus cannot know the noise of a {kind.__name__}. It takes what "
            f"make_private returns, of these kinds: {', '.join(accepted)}."
        )
    inner = dp_optimizer.original_optimizer
    if not isinstance(inner, CompiledOptimizer):
        raise InputTypeError(
            f"Opacus wraps a {type(inner).__name__}. Give make_private the result of oc.compile."
        )
    if not isinstance(dp_optimizer.step_hook, _Relay):
        relay = _Relay(dp_optimizer.step_hook)
        dp_optimizer.attach_step_hook(relay)
        inner.register_step_pre_hook(relay.before_step)
    dp_optimizer.train, dp_optimizer.eval = inner.train, inner.eval
    dp_optimizer.diagnostics = inner.diagnostics
