"""Refusing, where it can be seen, a loss in which one record's weight depends on the others."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from opake_compile.errors import ConfigurationError

NARROW = (torch.bfloat16, torch.float16)

_PER_RECORD = "The loss must be a plain sum or mean of per-record terms."
_WEIGHTED = (
    f"A weighted mean divides by the batch's total weight, so one record changes the gradients of "
    f"all. {_PER_RECORD} Take reduction='sum' and loss_reduction='sum', or the .mean() of "
    "reduction='none'."
)
_BY_TOKENS = (
    f"This mean divides by a count or a sum over the whole batch, such as its tokens, so one "
    f"record changes the gradients of all. {_PER_RECORD} Take reduction='none', average each "
    "record's own tokens, and then the records."
)
_DIVIDE_BY_WEIGHTS = ("cross_entropy", "nll_loss", "mse_loss", "l1_loss")
_BROADCAST = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")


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
        raise ConfigurationError(
            f"{name} broadcasts an output of shape {list(args[0].shape)} against a target of shape "
            f"{list(args[1].shape)}, which can pair each record with every other. Make them equal."
        )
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
        is_rounded: Gradients pass through 16-bit values on their way to the trained layers.
        is_summed: The backward pass was of the mean times `rows`.
    """

    reduction: str
    rows: int = 0
    is_rounded: bool = False
    is_summed: bool = False

    @property
    def needs_sum(self) -> bool:
        """Whether the backward pass must not be of the mean."""
        return self.is_rounded and self.reduction == "mean"


class Watched(Tensor):
    """A model's output on its way to the loss, which is computed where no hook can see it.

    Attributes:
        reduced_by: "sum" or "mean", if that is what has just made this one number.
    """

    batch: Batch
    reduced_by: str | None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        arguments: Any = (args, kwargs)
        leaves: list[Any] = optree.tree_leaves(arguments)
        watched = [leaf for leaf in leaves if type(leaf) is Watched]
        batch, reduced_by = watched[0].batch, watched[0].reduced_by
        if name == "backward" and reduced_by not in (None, batch.reduction):
            raise ConfigurationError(
                f"The loss is a {reduced_by}, and loss_reduction is {batch.reduction!r}, so each "
                "record's gradient would depend on the batch's size. Make them the same."
            )
        if reduced_by and name in ("div", "div_") and isinstance(args[-1], Tensor):
            raise ConfigurationError(_BY_TOKENS)
        for tensor in watched:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        try:
            if func is Tensor.backward and batch.needs_sum and args[0].dtype not in NARROW:
                batch.is_summed, args = True, (args[0] * batch.rows, *args[1:])
            if name == "__reduce_ex__":  # a checkpoint that holds the loss holds a plain tensor
                args = (args[0].detach(), *args[1:])
            return call(func, args, kwargs, batch)
        finally:
            for tensor in watched:
                tensor.__class__ = Watched


def call(func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], batch: Batch) -> Any:
    """Check and make a call, and watch its result, which may still become the loss."""
    name = getattr(func, "__name__", "")
    if "reduction" in kwargs:
        check_call(name, args, kwargs)
    reduction = kwargs.get("reduction", name)
    if batch.needs_sum and reduction in ("sum", "mean", "batchmean"):
        arguments: Any = (args, kwargs)
        widened: Any = optree.tree_map(lambda x: x.float() if is_narrow(x) else x, arguments)
        args, kwargs = widened
    result = func(*args, **kwargs)
    batch.is_rounded |= is_narrow(result) and result.requires_grad
    is_reduced = type(result) is Tensor and result.ndim == 0 and reduction in ("sum", "mean")
    watch(result, batch, reduction if is_reduced else None)
    return result


def is_narrow(value: Any) -> bool:
    """Whether a value is a tensor in a 16-bit format."""
    return isinstance(value, Tensor) and value.dtype in NARROW


def watch(value: Any, batch: Batch, reduced_by: str | None = None) -> None:
    """Turn each differentiable tensor in an output into a `Watched`, where it stands."""
    if type(value) is Tensor and value.grad_fn is not None:
        vars(value).update(batch=batch, reduced_by=reduced_by)
        value.__class__ = Watched
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(item, (int, float)):
                watch(item, batch)
