"""What code that was written for `torch.optim` may do, and a rule must not pass over in silence."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from opake_compile import _torch
from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError
from opake_compile.runtime.leaves import Leaf
from opake_compile.tracing.recipe import Recipe

# With one of these on, torch's optimizers compute something else or step in another way.
_GROUP_KEYS = {
    *("maximize", "amsgrad", "centered", "nesterov", "momentum", "dampening", "lr_decay"),
    *("weight_decay", "decoupled_weight_decay", "betas", "eps", "alpha", "rho", "lr"),
    *("initial_accumulator_value", "capturable", "differentiable"),
}
_REASONS = {
    "capturable": "its step counts live on the host, where a CUDA graph would freeze them",
    "differentiable": "a step in place records no gradients, as the rule's own update does",
}
_STATE_KEYS = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"),
    *("square_avg", "acc_delta", "grad_avg", "sum"),
}


def foreign_keys(group: Mapping[str, Any], recipe: Recipe) -> list[str]:
    """The keys of a group that someone expects to act, and that its rule does not read."""
    return sorted((group.keys() & {*_GROUP_KEYS, *vars(recipe.options)}) - recipe.addresses.keys())


def check_idle(group: Mapping[str, Any], key: str, recipe: Recipe) -> None:
    """Refuse such a key unless it asks for nothing."""
    value, options = group.get(key), vars(recipe.options)
    if key in options:  # ZeroRedundancyOptimizer repeats every argument in every group
        if (tuple(value) if isinstance(value, list) else value) != options[key]:
            raise ConfigurationError(f"{key} holds for a whole optimizer, not for a group.")
    elif isinstance(value, Tensor) or value:
        if key != "decoupled_weight_decay" or group.get("weight_decay"):
            reason = _REASONS.get(key, "the rule has no such argument")
            raise ConfigurationError(
                f"{recipe.name} cannot honour {key}={value!r}: {reason}. Leave it out."
            )


def check_state(names: Sequence[str], states: Iterable[Mapping[str, Any]], own: list[str]) -> None:
    """Refuse state under one of torch's names, unless the rule keeps its own under it."""
    for name, state in zip(names, states, strict=True):
        if strays := (state.keys() & _STATE_KEYS).difference(own):
            raise ConfigurationError(
                f"The state of {name!r} has {min(strays)!r}, which torch.optim would use and this "
                f"rule would ignore. Its state is {', '.join(own) or 'only the step'}. The classes "
                "of oc.optim keep theirs under torch's names."
            )


def is_made_by_zero() -> bool:
    """Whether a `ZeroRedundancyOptimizer` of several ranks is making the caller its local one.

    It hands over a share of the parameters and says nothing else, so only the stack can tell.
    """
    module, frame = sys.modules.get("torch.distributed.optim"), inspect.currentframe()
    while module is not None and frame is not None:
        if frame.f_globals.get("__name__", "").startswith(module.__name__):
            maker = frame.f_locals.get("self")
            if isinstance(maker, module.ZeroRedundancyOptimizer):
                return dist.get_world_size(maker.process_group) > 1
        frame = frame.f_back
    return False


def check_shares(
    recipe: Recipe, programs: Iterable[tuple[Leaf, Program, Tensor]], under_zero: bool
) -> None:
    """Refuse a rule that needs more than the share of the model that this rank steps."""
    for leaf, program, param in programs:
        is_flat = _torch.is_flat_shard(param)
        if recipe.options.privacy and (is_flat or under_zero):
            raise ConfigurationError(
                "privacy= needs each rank to know its parameters' places in the whole model, which "
                "FSDP1 and ZeroRedundancyOptimizer hide. Use DDP, or fully_shard (FSDP2)."
            )
        if is_flat and (not program.flat or program.reads_sizes or program.graph.shape_use):
            need = f"the shape of {leaf.name!r}, which FSDP1 has flattened"
        elif program.sums and (under_zero or (is_flat and dist.get_world_size() > 1)):
            stack = "ZeroRedundancyOptimizer" if under_zero else "FSDP1"
            need = f"a sum over the whole model, and under {stack} each rank sees only a part"
        else:
            continue
        raise ConfigurationError(
            f"{recipe.name} needs {need}. Shard with torch.distributed.fsdp.fully_shard (FSDP2), "
            "or use an elementwise rule with no update_rms_clip."
        )
