"""Checking a model, and giving it Opacus's hooks."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.grad_sample import GradSampleModule, prepare_module
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.over_opacus.statistics import check_statistics
from opake_compile.over_opacus.watch import sixteen_bits
from opake_compile.runtime.sharding import is_dtensor


def unwrapped(
    model: nn.Module, ranks: dist.ProcessGroup | None
) -> tuple[nn.Module, dist.ProcessGroup | None]:
    """The model without a data-parallel wrapper, and the ranks that share its run."""
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"make_private takes a torch.nn.Module; got a {type(model).__name__}.")
    if isinstance(model, DifferentiallyPrivateDistributedDataParallel):
        return model.module, ranks or dist.group.WORLD
    if not isinstance(model, DistributedDataParallel):
        return model, ranks
    if model.static_graph:
        raise ConfigurationError("With static_graph, DDP averages unclipped gradients. Drop it.")
    if ranks not in (None, model.process_group):
        raise ConfigurationError("ranks= is not the group of the model's DDP. Leave it out.")
    return model.module, model.process_group


def parameter_groups(model: nn.Module, params: Iterable[Any] | None) -> list[dict[str, Any]]:
    """The optimizer's groups, whose parameters carry the model's names for them."""
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    trained = [param for param in names if param.requires_grad]
    if not trained:
        raise ConfigurationError("No parameter of the model requires grad, so none can be trained.")
    given: list[Any] = list(trained if params is None else params)
    groups = given if all(isinstance(item, dict) for item in given) else [{"params": given}]
    result, found = [], set[Tensor]()
    for group in groups:
        for key in sorted(group.keys() & {"max_grad_norm", "noise_multiplier", "epsilon"}):
            raise ConfigurationError(
                f"{key} holds for the whole run, not for a group. For a bound on each parameter, "
                "use clipping='per_layer'."
            )
        items = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        own = dict.fromkeys(item[1] if isinstance(item, tuple) else item for item in items)
        if not own.keys() <= names.keys():
            raise ConfigurationError("params= holds something that is no parameter of the model.")
        found.update(own)
        result.append(group | {"params": [(names[param], param) for param in own]})
    for param in trained:
        if param not in found:
            raise ConfigurationError(
                f"{names[param]!r} requires grad, but params= leaves it out. Add it, or freeze it."
            )
    return result


def check(model: nn.Module, is_ghost: bool, is_wrapped: bool) -> None:
    """Raise for a model whose records Opacus would not keep apart or would not bound."""
    owners: dict[Tensor, str] = {}
    for name, module in model.named_modules():
        check_statistics(name, module)
        if hasattr(module, "autograd_grad_sample_hooks"):
            raise ConfigurationError(
                "The model has Opacus's hooks already. Pass a new one, or the result of "
                "to_standard_module(). A second run on the same data spends its own ε on top."
            )
        if isinstance(module, (DistributedDataParallel, nn.DataParallel)):
            raise ConfigurationError(
                f"make_private takes no {type(module).__name__} here, only one "
                "DistributedDataParallel around the whole model."
            )
        for own, param in module.named_parameters(name, recurse=False):
            if is_dtensor(param):
                raise ConfigurationError(
                    f"{own!r} is sharded, which make_private does not cover. Use DDP, or clip in "
                    "another way and give the rule privacy=."
                )
            if param.requires_grad and param.dtype.itemsize < 4:
                raise sixteen_bits(own, param)
            if param.requires_grad and is_ghost:
                _check_for_ghost(module, own, owners.setdefault(param, own))
    if not (is_wrapped or is_ghost) and any(p.requires_grad for p in model.parameters(False)):
        raise ConfigurationError(
            "With wrap_model=False, the loss of a model that is itself a trained layer cannot be "
            "checked. Put it in a torch.nn.Sequential."
        )
    if not model.training:
        raise ConfigurationError("The model is in eval mode. Call model.train() first.")
    for error in [*ModuleValidator.validate(model), *GradSampleModule.validate(model)]:
        raise ConfigurationError(
            "Opacus cannot clip this model. Freeze the layer, or try "
            f"opacus.validators.ModuleValidator.fix(model). It says: {error!s:.300}"
        )


def _check_for_ghost(module: nn.Module, name: str, first_name: str) -> None:
    """Opacus's norm is not that of the true gradient in these cases."""
    padding = getattr(module, "padding_mode", "zeros")
    for is_faulty, fault in (
        (name != first_name, f"is also {first_name!r}"),
        (padding != "zeros", f"has padding_mode={padding!r}"),
        ("forward" in vars(module), "belongs to a layer whose forward was replaced"),
        (isinstance(module, nn.EmbeddingBag), "belongs to an EmbeddingBag"),
        (getattr(module, "sparse", False) is True, "has sparse gradients"),
    ):
        if is_faulty:
            raise ConfigurationError(
                f"Ghost clipping cannot bound {name!r}, which {fault}. Change that, freeze it, or "
                "use grad_sample_mode='hooks'."
            )


def share(model: nn.Module, bare: nn.Module, ranks: dist.ProcessGroup | None) -> None:
    """Start the ranks equal, and leave summing to the step, which does it after the clipping."""
    if isinstance(model, DistributedDataParallel):
        model.require_backward_grad_sync = False  # what no_sync() sets
    elif ranks is not None:
        with torch.no_grad():
            for param in bare.parameters():
                dist.broadcast(param, group=ranks, group_src=0)


def hooked(model: nn.Module, mode: str, reduction: str, batch_first: bool, wrap: bool) -> Any:
    """Opacus's wrapper of the model, or its hooks alone."""
    # torch says this of every model's first layer, whose input needs no gradient.
    warnings.filterwarnings("ignore", "Full backward hook is firing", UserWarning)
    reduction = "sum" if mode == "ghost" else reduction  # its first pass is of the losses' sum
    return prepare_module(model, mode, wrap, batch_first=batch_first, loss_reduction=reduction)
