"""Ghost clipping: one backward pass for Opacus's norms, and another with the records weighted.

Its bound holds only if the norms are of the very gradient that the second pass gives. Most of
this file makes sure of that.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import torch
from opacus.utils.fast_gradient_clipping_utils import (
    DPLossFastGradientClipping,
    DPTensorFastGradientClipping,
)
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from opake_compile import _torch
from opake_compile.errors import ConfigurationError
from opake_compile.over_opacus.clipper import Clipped, Clipper
from opake_compile.over_opacus.watch import Call

_ONE_BACKWARD = (
    "With ghost clipping each step takes one backward pass, of the loss that make_private's "
    "criterion gives. The model's own loss, or any other, is not clipped."
)
# Opacus finds a squared norm as a sum over pairs of tokens. Where those cancel, rounding can take
# this many of the dtype's epsilons, times the squared sum of the tokens' norms, away from it.
_ROUNDING = 4
_USE_HOOKS = "Freeze it, or use grad_sample_mode='hooks'."


class Ghost(Clipper):
    """The mode "ghost". The sum is kept here, so any `.grad` must come from another pass."""

    _held: Clipped | None = None

    def take(self) -> Clipped:
        held, self._held = self._held, None
        if held is None:
            raise ConfigurationError(f"This step has no clipped gradients. {_ONE_BACKWARD}")
        self._refuse_other_gradients()
        return held

    def zero_grad(self) -> None:
        super().zero_grad()
        self._held = None

    def _refuse_other_gradients(self) -> None:
        for param in self.params:
            if param.grad is not None or self._held is not None:
                name = self.watch.names[param]
                raise ConfigurationError(f"{name!r} has a second gradient. {_ONE_BACKWARD}")

    def backward(self, losses: Tensor) -> None:
        """Find the clipped sum of the gradients of one loss for each record."""
        watch, hooks = self.watch, self.watch.hooks
        self._refuse_other_gradients()
        rows = watch.rows()
        if losses.shape != (rows,):
            raise ConfigurationError(
                "The criterion must give one loss for each record, of shape [rows]; got "
                f"{'another length' if losses.ndim == 1 else f'{losses.ndim} axes'}. Give a "
                "function reduction='none', and average each record's own tokens or outputs in it."
            )
        for param in filter(_torch.has_gradient_hooks, self.params):
            raise ConfigurationError(
                f"{watch.names[param]!r} has a hook on its gradient, which would see and change "
                "the clipped sum before its noise. Remove it, or use grad_sample_mode='hooks'."
            )
        calls, others = self._reached(losses)
        try:
            with watch.without_autocast():
                norms = self._norms(losses, calls, others)
                hooks.max_grad_norm = self.bound.total
                finite = norms.isfinite()
                weights = hooks.get_clipping_coef().where(finite, 0) / self.divisor
                hooks.disable_hooks()
                if watch.batch.is_rounded or losses.dtype.itemsize < 4 or not finite.all():
                    self._weigh_by_layer(losses, calls, weights, finite)
                else:
                    losses.backward(weights.to(losses))
            sums = [param.grad for param in self.params]
        finally:
            hooks.enable_hooks()
            self.clear()
        self._held = Clipped(sums, rows, self.bound.parts)

    def _reached(self, losses: Tensor) -> tuple[list[Call], list[GradientEdge]]:
        """The layers' calls and the untrained leaves that the loss depends on.

        Every path from the loss to a trained parameter must run through a call of its own layer,
        and enter it through the backward hook in which Opacus takes the norm.
        """
        names = self.watch.names
        outputs = {call.output.node: call for call in self.watch.calls if call.output}
        calls: dict[Call, None] = {}
        others: list[GradientEdge] = []
        seen: set[tuple[Node, Call | None]] = set()
        stack: list[tuple[Any, Any, Call | None]] = [(losses.grad_fn, None, None)]
        while stack:
            node, user, inside = stack.pop()
            if node in outputs and outputs[node] is not inside:
                inside = outputs[node]
                calls[inside] = None
                if type(user).__name__ != "BackwardHookFunctionBackward":
                    raise ConfigurationError(
                        f"A forward hook takes or changes the output of {inside.name!r}, which "
                        f"Opacus's norms would miss. {_USE_HOOKS}"
                    )
            if inside is not None and node in inside.sources:
                inside = None
            if node is None or (node, inside) in seen:
                continue
            seen.add((node, inside))
            leaf = getattr(node, "variable", None)
            if leaf is not None and leaf not in names:
                others.append(GradientEdge(node, 0))
            elif leaf is not None and (inside is None or leaf not in inside.params):
                raise ConfigurationError(
                    f"{names[leaf]!r} is used outside the call of its own layer, or that layer is "
                    "in eval mode. Ghost clipping would not bound that part of its gradient. "
                    "Give each use a layer and a weight of its own, or freeze it."
                )
            stack.extend((source, node, inside) for source, _ in node.next_functions)
        if not calls:
            raise ConfigurationError("The loss depends on no trained layer, so it has no gradient.")
        return list(calls), others

    def _norms(self, losses: Tensor, calls: list[Call], others: list[GradientEdge]) -> Tensor:
        """Each record's norm. This pass stops at the layers, and skips the weights' gradients."""
        for param in self.params:
            vars(param).pop("_norm_sample", None)
        ends = [call.output for call in calls if call.output] + others
        torch.autograd.backward(losses, torch.ones_like(losses), retain_graph=True, inputs=ends)
        reached = {param: call for call in calls for param in call.params}
        for param in self.params:
            if param not in reached:
                vars(param)["_norm_sample"] = param.new_zeros(len(losses))
            elif "_norm_sample" not in vars(param):
                raise ConfigurationError(
                    f"Opacus gave no norm for {self.watch.names[param]!r}, whose layer took an "
                    f"input with {reached[param].input.ndim} axes. A linear layer may take "
                    f"three axes at most, and every call must reach the loss. {_USE_HOOKS}"
                )
            elif (extent := self.watch.extents.get(param)) is not None:
                slack = (_ROUNDING * torch.finfo(extent.dtype).eps) ** 0.5 * extent
                vars(param)["_norm_sample"] = vars(param)["_norm_sample"].hypot(slack)
        norms: Tensor = self.watch.hooks.get_norm_sample()
        return norms

    def _weigh_by_layer(
        self, losses: Tensor, calls: list[Call], weights: Tensor, finite: Tensor
    ) -> None:
        """The second pass, with the weights put in at each layer and only the finite records.

        A weight at the loss would be rounded with every 16-bit value on its way down, and a weight
        of zero does not clear an infinity.
        """
        edges = [call.output for call in calls if call.output]
        gradients = torch.autograd.grad(losses, edges, torch.ones_like(losses))
        kept = finite.nonzero()[:, 0]
        for call, gradient in zip(calls, gradients, strict=True) if len(kept) else ():
            mine = kept.to(gradient.device)
            shape = [-1 if axis == call.axis else 1 for axis in range(gradient.ndim)]
            weighted = gradient * weights.to(gradient.device).view(shape)
            with torch.enable_grad(), self.watch.paused():
                output = call.layer.forward(call.input.index_select(call.axis, mine))
                output.backward(weighted.index_select(call.axis, mine))


def _arithmetic(name: str) -> Callable[[Loss, Any], Loss]:
    def method(self: Loss, other: Any) -> Loss:
        other = other.loss_per_sample if isinstance(other, Loss) else other
        is_per_record = isinstance(other, Tensor) and other.shape == self.loss_per_sample.shape
        if not is_per_record and not isinstance(other, numbers.Real):
            found = "a tensor of another shape" if isinstance(other, Tensor) else repr(other)
            raise ConfigurationError(
                "A ghost-clipped loss combines only with a number, or with one value for each "
                f"record; got {found}. A term of the whole batch ties its records together."
            )
        return Loss(self.ghost, getattr(self.loss_per_sample, name)(other), self.loss_reduction)

    return method


class Loss(DPTensorFastGradientClipping):  # type: ignore[misc]
    """What the criterion gives: each record's loss, with a `backward` that clips."""

    def __init__(self, ghost: Ghost, losses: Tensor, reduction: str) -> None:
        super().__init__(ghost.watch.hooks, None, losses, reduction)
        self.ghost = ghost

    __add__ = __radd__ = _arithmetic("__add__")
    __mul__ = __rmul__ = _arithmetic("__mul__")
    __sub__, __rsub__ = _arithmetic("__sub__"), _arithmetic("__rsub__")
    __truediv__ = _arithmetic("__truediv__")

    def __neg__(self) -> Loss:
        return self * -1

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def backward(self) -> None:
        """Clip and sum the records' gradients, for the next step."""
        self.ghost.backward(self.loss_per_sample)


class Criterion(DPLossFastGradientClipping):  # type: ignore[misc]
    """The caller's criterion, made to give a `Loss`. It takes Opacus's `shape=` too."""

    def __init__(self, ghost: Ghost, criterion: Callable[..., Tensor], reduction: str) -> None:
        self.ghost, self.module, self.optimizer = ghost, ghost.watch.hooks, None
        self.criterion, self.loss_reduction = _Unreduced(criterion), reduction

    def __call__(self, *args: Any, **kwargs: Any) -> Loss:
        losses = super().__call__(*args, **kwargs).loss_per_sample
        if losses.ndim == 2 and losses.shape[1] == 1:
            losses = losses[:, 0]
        return Loss(self.ghost, losses, self.loss_reduction)


class _Unreduced:
    """Calls a criterion with its reduction off. A plain function has none, and needs none."""

    reduction = "none"

    def __init__(self, criterion: Any) -> None:
        self.criterion = criterion
        self.ignore_index = getattr(criterion, "ignore_index", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self.criterion, "reduction"):
            return self.criterion(*args, **kwargs)
        reduction, self.criterion.reduction = self.criterion.reduction, "none"
        try:
            return self.criterion(*args, **kwargs)
        finally:
            self.criterion.reduction = reduction
