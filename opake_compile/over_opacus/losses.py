"""Refusing, where it can be seen, a loss in which one record's weight depends on the others."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import optree
import torch
from torch import Tensor

from opake_compile.errors import ConfigurationError

NARROW = (torch.bfloat16, torch.float16)

_PER_RECORD = "The loss must be a plain sum or mean of per-record terms."
_WEIGHTED = (
    f"A weighted mean divides by the batch's total weight, so one record changes the gradients of "
    f"all. {_PER_RECORD} Take reduction='sum' and loss_reduction='sum', or take "
    "reduction='none' and average over the records."
)
_BY_TOKENS = (
    f"This mean divides by a count or a sum over the whole batch, such as its tokens, so one "
    f"record changes the gradients of all. {_PER_RECORD} Take reduction='none', average each "
    "record's own tokens, and then the records."
)
_PAIRS = (
    "The loss broadcasts an output against a target of another shape, which can pair each record "
    "with every other. Make the shapes equal."
)
_CURVED = (
    "The loss is a function of a sum or mean over the batch, such as its root, its logarithm or "
    f"a product of two, so one record changes the gradients of all. {_PER_RECORD} Apply the "
    "function to each record's term, before the mean."
)
_NOT_LINEAR = 0
"""Stands among a value's divisors once a sum over the batch has gone through such a function."""
_LINEAR = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "neg", "pos", "positive", "negative"),
    *("sum", "mean", "stack", "cat", "getitem", "view", "reshape", "squeeze", "unsqueeze"),
    *("flatten", "clone", "contiguous", "to", "type", "type_as", "float", "double", "cpu", "cuda"),
}
_PRODUCTS = ("mul", "rmul", "imul", "multiply")
_QUOTIENTS = ("div", "idiv", "truediv", "itruediv", "divide", "true_divide")
_DIVIDE_BY_WEIGHTS = ("cross_entropy", "nll_loss", "mse_loss", "l1_loss")
_BROADCAST = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_ELEMENTWISE = (*_BROADCAST, "mean", "kl_div", "poisson_nll_loss", "gaussian_nll_loss")


def check_criterion(criterion: Any, reduction: str, is_ghost: bool) -> None:
    """Raise for what a criterion's own settings give away."""
    if criterion is not None and not callable(criterion):
        raise ConfigurationError(f"criterion must be a loss module or function; got {criterion!r}.")
    own = getattr(criterion, "reduction", "none")
    if own not in ("none", reduction):
        raise ConfigurationError(
            f"The criterion's reduction is {own!r}, and loss_reduction is {reduction!r}. Make "
            "them the same."
        )
    if own == "mean" and hasattr(criterion, "ignore_index"):
        if getattr(criterion, "weight", None) is not None:
            raise ConfigurationError(_WEIGHTED)
        if criterion.ignore_index != -100 and not is_ghost:
            raise ConfigurationError(_BY_TOKENS)


def check_call(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Raise for a call of one of torch's losses that ties the records together."""
    if name in _BROADCAST and args[0].shape != args[1].shape:
        raise ConfigurationError(_PAIRS)
    if kwargs["reduction"] == "mean":
        if name in _DIVIDE_BY_WEIGHTS and kwargs.get("weight") is not None:
            raise ConfigurationError(_WEIGHTED)
        if "ignore_index" in kwargs and not args[1].is_floating_point():
            if kwargs["ignore_index"] != -100 or (args[1] == -100).any():
                raise ConfigurationError(_BY_TOKENS)


@dataclass
class Batch:
    """What the way from a model's output to its loss has to know of the current batch.

    In 16 bits, a mean's factor of `1 / rows` changes how every record's gradient is rounded, and
    one record then moves the sum by several bounds. So such a backward pass starts from the sum.

    Attributes:
        reduction: The `loss_reduction` that was declared.
        usual: How many terms each record had in the means of earlier batches.
        is_rounded: Gradients pass through 16-bit values on their way to the trained layers.
        divisors: Those of the loss, if its backward pass was seen.
        is_summed: That pass was of the mean times `rows`.
    """

    reduction: str
    usual: set[int] = field(default_factory=set)
    rows: int = 0
    is_rounded: bool = False
    divisors: frozenset[int] | None = None
    is_summed: bool = False

    @property
    def needs_sum(self) -> bool:
        """Whether the backward pass must not be of the mean."""
        return self.is_rounded and self.reduction == "mean"

    def check_loss(self) -> None:
        """Raise unless each sum in a loss is divided as declared: by 1, or by a fixed `k·rows`."""
        divisors, is_mean = self.divisors or frozenset(), self.reduction == "mean"
        if _NOT_LINEAR in divisors:
            raise ConfigurationError(_CURVED)
        if (1 in divisors and self.rows > 1) if is_mean else divisors - {1}:
            raise ConfigurationError(
                f"The loss is a {'sum' if is_mean else 'mean'}, and loss_reduction is "
                f"{self.reduction!r}, so each record's gradient would depend on the batch's size. "
                "Make them the same."
            )
        if is_mean and self.rows > 1:
            terms = {divisor // self.rows for divisor in divisors}
            if any(d % self.rows for d in divisors) or not (
                terms <= self.usual or terms >= self.usual
            ):
                raise ConfigurationError(_BY_TOKENS)
            self.usual |= terms

    def scaled(self, divisors: frozenset[int], factor: float) -> frozenset[int]:
        """The divisors after a product with a number, which may turn a sum into a mean or back."""
        if self.reduction == "sum" and _NOT_LINEAR not in divisors:
            return frozenset({1}) if factor == self.rows else divisors
        count = round(1 / factor) if 1e-15 < factor <= 1 else 0
        is_count = count and count % max(self.rows, 1) == 0 and math.isclose(count * factor, 1)
        return frozenset(count if is_count and d == 1 else d for d in divisors)


class Watched(Tensor):
    """A model's output on its way to the loss, which is computed where no hook can see it.

    Attributes:
        divisors: For each sum over the batch that went into it, what that was divided by.
    """

    batch: Batch
    divisors: frozenset[int]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        arguments: Any = (args, kwargs)
        leaves: list[Any] = optree.tree_leaves(arguments)
        watched = [leaf for leaf in leaves if type(leaf) is Watched]
        batch, divisors = watched[0].batch, frozenset().union(*(t.divisors for t in watched))
        is_scaling = len(watched) == 1 and (
            name in _PRODUCTS or (name in _QUOTIENTS and args[0] is watched[0])
        )
        if divisors and not (name in _LINEAR or is_scaling or func is Tensor.backward):
            divisors |= {_NOT_LINEAR}
        for tensor in watched:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        try:
            if func is Tensor.backward:
                batch.divisors = divisors
                if batch.needs_sum and not is_narrow(args[0]):
                    batch.is_summed, args = True, (args[0] * batch.rows, *args[1:])
            elif name == "reduce_ex":  # a checkpoint that holds the loss holds a plain tensor
                args = (args[0].detach(), *args[1:])
            elif name in ("sub", "mul", "div") and len(args) == 2:
                divisors = _after_arithmetic(name, args[0], args[1], divisors, batch)
            return call(func, args, kwargs, batch, divisors)
        finally:
            for tensor in watched:
                tensor.__class__ = Watched


def _after_arithmetic(
    name: str, left: Any, right: Any, divisors: frozenset[int], batch: Batch
) -> frozenset[int]:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        if name == "div" and divisors and left.ndim == 0:
            raise ConfigurationError(_BY_TOKENS)
        rows = batch.rows
        if name == "sub" and rows > 1 and {left.shape, right.shape} == {(rows, 1), (rows,)}:
            raise ConfigurationError(_PAIRS)
    elif name != "sub" and divisors and isinstance(right, (int, float)) and right:
        return batch.scaled(divisors, right if name == "mul" else 1 / right)
    return divisors


def _divisor(name: str, reduction: str, x: Tensor, rows: int) -> int:
    """What a reduction of `x` divides by. Losses that are not named here take the rows."""
    if reduction != "mean":
        return 1 if reduction == "sum" else len(x)
    if name in ("cross_entropy", "nll_loss") and x.ndim > 1:
        return x.numel() // x.shape[1]
    return x.numel() if name in _ELEMENTWISE or name.startswith("binary_cross") else rows


def call(
    func: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any],
    batch: Batch,
    divisors: frozenset[int] = frozenset(),
) -> Any:
    """Check and make a call, and watch its result, which may still become the loss."""
    name = getattr(func, "__name__", "")
    if "reduction" in kwargs:
        check_call(name, args, kwargs)
    reduction = kwargs.get("reduction", name)
    reduces = reduction in ("sum", "mean", "batchmean")
    if reduces and batch.needs_sum:
        arguments: Any = (args, kwargs)
        widened: Any = optree.tree_map(lambda x: x.float() if is_narrow(x) else x, arguments)
        args, kwargs = widened
    result = func(*args, **kwargs)
    batch.is_rounded |= is_narrow(result) and result.requires_grad
    if reduces and not divisors and args and type(result) is Tensor and result.ndim == 0:
        divisors = frozenset({_divisor(name, reduction, args[0], batch.rows)})
    watch(result, batch, divisors)
    return result


def is_narrow(value: Any) -> bool:
    """Whether a value is a tensor in a 16-bit format."""
    return isinstance(value, Tensor) and value.dtype in NARROW


def watch(value: Any, batch: Batch, divisors: frozenset[int] = frozenset(), depth: int = 5) -> None:
    """Turn each differentiable tensor in an output into a `Watched`, where it stands."""
    if type(value) is Tensor and value.grad_fn is not None:
        vars(value).update(batch=batch, divisors=divisors)
        value.__class__ = Watched
    elif depth and not callable(value) and not isinstance(value, Tensor):
        items = (
            value if isinstance(value, (Mapping, list, tuple)) else getattr(value, "__dict__", ())
        )
        for item in items.values() if isinstance(items, Mapping) else items:
            if not isinstance(item, (int, float)):
                watch(item, batch, divisors, depth - 1)
