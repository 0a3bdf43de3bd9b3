"""Hooks that see each forward pass, and refuse one in which records are not kept apart."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from opacus.layers.dp_rnn import DPGRU, DPLSTM, DPRNN, RNNLinear
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from opake_compile.errors import ConfigurationError
from opake_compile.over_opacus import losses
from opake_compile.over_opacus.statistics import NO_STATISTICS, Snapshot, check_statistics


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a trained layer. Only ghost clipping needs more than its rows.

    Attributes:
        axis: The axis of its input and output along which the records lie.
        output, sources: Where it ends and begins in the autograd graph.
    """

    name: str
    layer: nn.Module
    params: frozenset[Tensor]
    axis: int
    rows: int
    input: Tensor
    output: GradientEdge | None = None
    sources: tuple[Node, ...] = ()


def _contiguous(layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Opacus takes the wrong patches of a channels-last image, and fails on expanded ids."""
    return tuple(x.contiguous() for x in args)


class _Functions(TorchFunctionMode):
    """Sees the functions that a model calls itself: `F.batch_norm`, a loss, and 16-bit maths."""

    def __init__(self, batch: losses.Batch, checks_loss: bool) -> None:
        self.batch, self.checks_loss = batch, checks_loss

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.batch_norm and kwargs["training"]:
            raise ConfigurationError(f"The model calls batch_norm in training, {NO_STATISTICS}")
        if self.checks_loss and "reduction" in kwargs:
            return losses.call(func, args, kwargs, self.batch)
        result = func(*args, **kwargs)
        self.batch.is_rounded |= losses.is_narrow(result) and result.requires_grad
        return result


class _Around:
    """Stands in for a module's `forward`. Two hooks would leave a context open after Ctrl-C."""

    def __init__(self, module: nn.Module, run: Callable[[nn.Module, Callable[[], Any]], Any]):
        self.module, self.run, self.earlier = module, run, vars(module).get("forward")
        vars(module)["forward"] = self

    @property
    def _forward(self) -> Any:
        return self.earlier or functools.partial(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.module, functools.partial(self._forward, *args, **kwargs))

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self.earlier is not None:
            vars(self.module)["forward"] = self.earlier


class Watch:
    """The calls of a model's trained layers since its last step.

    Attributes:
        hooks: Opacus's wrapper of the model, or its hooks alone.
        names: The name of each trained parameter.
        extents: For a linear layer on tokens, each record's sum of its tokens' gradient norms.
    """

    def __init__(self, model: nn.Module, hooks: Any, is_ghost: bool, reduction: str) -> None:
        self.model, self.hooks, self.is_ghost, self.reduction = model, hooks, is_ghost, reduction
        self.names: dict[Tensor, str] = {
            p: name for name, p in model.named_parameters() if p.requires_grad
        }
        self.calls: list[Call] = []
        self.extents: dict[Tensor, Tensor] = {}
        self.batch, self._is_paused = losses.Batch(reduction), False
        vars(hooks)["rearrange_grad_samples"] = self._rearranged
        names = {module: name or "the model" for name, module in model.named_modules()}
        self._layers = {
            layer: (names[layer], frozenset(p for p in layer.parameters() if p.requires_grad))
            for layer in hooks.iterate_submodules(model)
            if type(layer) not in (DPRNN, DPLSTM, DPGRU)
        }
        handles = hooks.autograd_grad_sample_hooks  # so that to_standard_module removes ours too
        for module, name in names.items():
            if hasattr(module, "running_mean") or hasattr(module, "scale_grad_by_freq"):
                check = functools.partial(check_statistics, name)
                handles.append(module.register_forward_pre_hook(check))
        for layer in self._layers:
            if type(layer) in (nn.Conv2d, nn.Embedding):
                handles.append(layer.register_forward_pre_hook(_contiguous))
            if is_ghost:
                handles.append(layer.register_forward_pre_hook(self._widen))
                handles.append(_Around(layer, self._run_layer))
            handles.append(layer.register_forward_hook(self._note, prepend=True, with_kwargs=True))
        handles.append(_Around(model, self._run_model))
        refuse = functools.partial(_refuse_other_optimizers, weakref.ref(self))
        weakref.finalize(self, register_optimizer_step_pre_hook(refuse).remove)
        if model in self._layers and not is_ghost:  # its backward hook replaces its output
            handles.append(hooks.register_forward_hook(self._watch_output))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"calls": [], "extents": {}}

    def _run_model(self, model: nn.Module, forward: Callable[[], Any]) -> Any:
        if self._is_paused or not (model.training or torch.is_grad_enabled()):
            return forward()
        if self._records(model):
            self.check_trained()
        before = Snapshot(model)
        checks_loss = self._records(model) and not self.is_ghost
        with _Functions(self.batch, checks_loss):
            output = forward()
        before.check()
        if checks_loss:
            losses.watch(output, self.batch)
        return output

    def _watch_output(self, wrapper: nn.Module, args: Any, output: Any) -> None:
        if self._records(self.model):
            losses.watch(output, self.batch)

    def _widen(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        param = next(layer.parameters())
        is_autocast = self._records(layer) and torch.is_autocast_enabled(param.device.type)
        self.batch.is_rounded |= is_autocast
        return tuple(
            x.to(param.dtype)
            if is_autocast and isinstance(x, Tensor) and x.is_floating_point()
            else x
            for x in args
        )

    def _run_layer(self, layer: nn.Module, forward: Callable[[], Any]) -> Any:
        """Keep autocast out of a ghost-clipped layer, whose sum and norms it would round."""
        if not (self.batch.is_rounded and self._records(layer)):
            return forward()
        with self.without_autocast():
            return forward()

    def _rearranged(self, **details: Any) -> Any:
        """Opacus undoes a mean here, which it must not do for a pass that began from the sum."""
        if self.batch.is_summed:
            details["loss_reduction"] = "sum"
        inputs, backprops = type(self.hooks).rearrange_grad_samples(self.hooks, **details)
        layer = details["module"]
        if self.is_ghost and type(layer) is nn.Linear and backprops.ndim == 3:
            lengths = backprops.norm(dim=2)
            self.extents[layer.weight] = (lengths * inputs[0].norm(dim=2)).sum(1)
            self.extents[layer.bias] = lengths.sum(1)
        return inputs, backprops

    def _records(self, layer: nn.Module) -> bool:
        return layer.training and torch.is_grad_enabled() and not self._is_paused

    def _note(self, layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if not self._records(layer):
            return
        name, params = self._layers[layer]
        axis = 0 if self.hooks.batch_first or type(layer) is RNNLinear else 1
        first = output[0] if isinstance(output, tuple) and not self.is_ghost else output
        is_plain = args and isinstance(first, Tensor) and first.ndim > axis
        if not is_plain or (self.is_ghost and (len(args) > 1 or kwargs)):
            raise ConfigurationError(
                f"Opacus cannot clip {name!r}, which owns trained parameters: it must take one "
                "tensor and give one, each with a row for every record. Move them into a layer "
                "that does, or freeze them."
            )
        graph: tuple[Any, ...] = ()
        if self.is_ghost and first.grad_fn is not None:
            sources = (get_gradient_edge(args[0]).node,) if args[0].requires_grad else ()
            graph = get_gradient_edge(first), sources
        self.batch.rows = rows = first.shape[axis]
        self.batch.is_rounded |= losses.is_narrow(first)
        self.calls.append(Call(name, layer, params, axis, rows, args[0].detach(), *graph))

    def rows(self) -> int:
        """The number of rows that each layer saw."""
        if not self.calls:
            raise ConfigurationError(
                "No trained layer has run since the last step. Call model.train(), and take a "
                "forward pass of each batch."
            )
        last = self.calls[-1]
        for call in self.calls:
            if call.rows != last.rows:
                raise ConfigurationError(
                    f"The layer {call.name!r} saw {'more' if call.rows > last.rows else 'fewer'} "
                    f"rows than {last.name!r}. Each trained layer must see one row for each "
                    "record: flatten no tokens into rows, give position_ids a row for each record, "
                    "or freeze the layer. Evaluate under torch.no_grad()."
                )
        return last.rows

    def check_trained(self) -> None:
        """Raise unless the trained parameters are still those that Opacus has hooks for."""
        now = dict[Tensor, str]()
        for name, param in self.model.named_parameters():
            if param.requires_grad:
                now[param] = name
                if param.dtype.itemsize < 4:
                    raise sixteen_bits(name, param)
        for changed in now.keys() ^ self.names.keys():
            raise ConfigurationError(
                f"{(self.names | now)[changed]!r} was frozen, unfrozen or replaced after "
                "make_private. The trained parameters are fixed for the run: choose them before."
            )

    def without_autocast(self) -> contextlib.ExitStack:
        """A context in which sums and norms keep their dtype."""
        stack = contextlib.ExitStack()
        for kind in filter(torch.is_autocast_enabled, ("cpu", next(iter(self.names)).device.type)):
            stack.enter_context(torch.autocast(kind, enabled=False))
        return stack

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context in which calls are not noted."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def clear(self) -> None:
        """Forget the calls, and what Opacus still holds of those that never reached the loss."""
        self.calls, self.extents = [], {}
        self.batch = losses.Batch(self.reduction, self.batch.usual)
        if self.is_ghost:
            self.hooks.per_sample_gradient_norms = None
        for layer in self._layers:
            vars(layer).pop("activations", None)
            vars(layer).pop("max_batch_len", None)
        for param in self.names:
            own = vars(param)
            own["_forward_counter"] = 0
            own.pop("_current_grad_sample", None)
            own.pop("_norm_sample", None)


def _refuse_other_optimizers(watch: Callable[[], Watch | None], optimizer: Any, *_: Any) -> None:
    """After a backward pass, `.grad` is neither clipped nor noised. Our own step replaces it."""
    live = watch()
    if live is not None and live.calls:
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if param in live.names and vars(param).get("grad_sample") is not None:
                raise ConfigurationError(
                    f"A {type(optimizer).__name__} is stepping {live.names[param]!r} with a "
                    "gradient that has no clip and no noise. Step the optimizer that make_private "
                    "gave, and drop the earlier one."
                )


def sixteen_bits(name: str, param: Tensor) -> ConfigurationError:
    """The error for a trained parameter in a 16-bit format."""
    return ConfigurationError(
        f"The trained parameter {name!r} is {param.dtype}. Rounding the clipped sum to 16 bits "
        "moves it by more than the bound. Train in float32; autocast works."
    )
