"""Telling a rule how much noise Opacus has put into `.grad`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.frontend import gradients
from opake_compile.inplace.optimizer import CompiledOptimizer

if TYPE_CHECKING:
    from opacus.optimizers import DPOptimizer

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
# The methods that decide how much noise ends up in `.grad`, and the function that draws it.
_NOISING = ("pre_step", "add_noise", "scale_grad", "reduce_gradients")
_DRAW = "_generate_noise"


def _is_opacus(function: Callable[..., object], name: str) -> bool:
    """Whether Opacus defined a function under this name. `functools.wraps` hides neither."""
    module: str = getattr(function, "__globals__", {}).get("__name__", "")
    return module.partition(".")[0] == "opacus" and function.__code__.co_qualname == name


def _replaced(wrapper: DPOptimizer) -> str | None:
    """The name of a part of the noising that is no longer Opacus's own."""
    for name in _NOISING:
        if name in vars(wrapper):
            return name
        for kind in type(wrapper).__mro__:  # one method may call the one that it overrides
            if name in vars(kind):
                method = vars(kind)[name]
                if not _is_opacus(method, f"{kind.__name__}.{name}"):
                    return name
                draws = _DRAW in method.__code__.co_names
                if draws and not _is_opacus(method.__globals__[_DRAW], _DRAW):
                    return _DRAW
    return None


def _check(wrapper: DPOptimizer) -> None:
    """Raise unless the wrapper's noise is known, and a rule is there to be told of it."""
    kind = type(wrapper)
    accepted = _ON_ONE_RANK + _ACROSS_RANKS
    if kind.__module__.partition(".")[0] != "opacus" or kind.__name__ not in accepted:
        raise InputTypeError(
            f"attach_opacus cannot know the noise of a {kind.__name__}. It takes what "
            f"make_private returns, of these kinds: {', '.join(accepted)}."
        )
    if name := _replaced(wrapper):
        raise InputTypeError(
            f"attach_opacus cannot know the noise of a {kind.__name__} whose {name} was replaced. "
            "Keep Opacus's own, or call its pre_step() and then its original_optimizer's "
            "step(noise_stddev=...), without attach_opacus."
        )
    if not isinstance(wrapper.original_optimizer, CompiledOptimizer):
        raise InputTypeError(
            f"Opacus wraps a {type(wrapper.original_optimizer).__name__}. Give make_private the "
            "result of oc.compile, or an optimizer from oc.optim."
        )


def _noise_stddev(wrapper: DPOptimizer) -> float | Tensor:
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
    sigma: float | Tensor = multiplier * wrapper.max_grad_norm / divisor
    return sigma


class _Gate:
    """An optimizer's step hook, which lets no step pass without its σ.

    There is one for each optimizer, however many wrappers it has had.
    """

    def __init__(self) -> None:
        self.sigma: float | Tensor | None = None
        self.noised: list[tuple[Tensor, weakref.ref[Tensor]]] = []

    def expect(self, sigma: float | Tensor, params: list[Tensor]) -> None:
        """Keep σ for one step on the gradients that these parameters have now."""
        self.sigma = sigma
        self.noised = [(p, weakref.ref(p.grad)) for p in params if p.grad is not None]

    def _holds_the_noise(self) -> bool:
        same = [p.grad is grad() for p, grad in self.noised if p.grad is not None]
        return bool(same) and all(same)

    def __call__(
        self, _: object, args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        given = gradients.unwrap(
            kwargs.get("grads"), kwargs.get("noise_stddev"), kwargs.get("noisy_squared_grads")
        )
        is_told = given.sigma is not None or given.squares is not None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if given.grads is None and self._holds_the_noise():
            if is_told or closure is not None:
                raise ConfigurationError(
                    "Opacus has just noised .grad, and this step gets that σ. Call step with no "
                    "closure and no σ of its own."
                )
            self.noised = []
            return args, {**kwargs, "noise_stddev": self.sigma}
        if not is_told:
            raise ConfigurationError(
                "This step did not come through Opacus's noise. Call step on the optimizer that "
                "make_private gave, call oc.attach_opacus after each make_private, and attach no "
                "step hook after that. For a step on public data, pass noise_stddev=0.0."
            )
        return None


_GATES: weakref.WeakKeyDictionary[CompiledOptimizer, _Gate] = weakref.WeakKeyDictionary()


def _connect(wrapper: DPOptimizer) -> _Gate:
    """The gate of the wrapper's optimizer. Anyone may have changed either since the last step."""
    _check(wrapper)
    inner = wrapper.original_optimizer
    if inner not in _GATES:
        _GATES[inner] = _Gate()
        inner.register_step_pre_hook(_GATES[inner])
    wrapper.train, wrapper.eval, wrapper.diagnostics = inner.train, inner.eval, inner.diagnostics
    return _GATES[inner]


class _Relay:
    """A wrapper's step hook, which reads σ before anything can change what it is made of.

    Adaptive clipping moves its bound before the inner step, and an earlier hook may move anything.
    """

    def __init__(self, earlier_hook: Callable[[DPOptimizer], None] | None) -> None:
        self.earlier_hook = earlier_hook

    def __call__(self, wrapper: DPOptimizer) -> None:
        try:
            _connect(wrapper).expect(_noise_stddev(wrapper), wrapper.params)
        finally:  # the accountant, which counts also a step that is refused: `.grad` holds it
            if self.earlier_hook is not None:
                self.earlier_hook(wrapper)


def attach_opacus(dp_optimizer: DPOptimizer) -> None:
    """Give the rule inside an Opacus optimizer the σ of each step, and `train()` and `eval()`.

    Call it after each `make_private`. The accountant keeps counting. From then on, a step that does
    not come through Opacus has to give its own σ, which is `noise_stddev=0.0` on public data. A
    wrapper whose noise cannot be known is refused: a subclass of Opacus's own, or one whose
    noising was replaced.
    """
    _connect(dp_optimizer)
    if not isinstance(dp_optimizer.step_hook, _Relay):
        dp_optimizer.attach_step_hook(_Relay(dp_optimizer.step_hook))
