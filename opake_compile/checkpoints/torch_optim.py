"""Reading the `state_dict` of torch's Adam, AdamW and SGD."""

from __future__ import annotations

from typing import Any

from opake_compile.errors import CheckpointError

_ADAM = {"exp_avg": "mu", "exp_avg_sq": "nu"}
_ADAM_KEYS = {"lr", "betas", "eps", "weight_decay", "amsgrad"}
_SGD_KEYS = {"lr", "momentum", "dampening", "weight_decay", "nesterov"}
_HOW_IT_RAN = ("foreach", "fused", "capturable", "differentiable")


def translate_group(rule: str, ours: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
    """A saved group in our terms. Raises if our rule would not go on with the same numbers."""
    group = {key: value for key, value in group.items() if key not in _HOW_IT_RAN}
    if rule == "sgd" and group.keys() >= _SGD_KEYS:
        return group
    if rule not in ("adam", "adamw") or not group.keys() >= _ADAM_KEYS:
        raise CheckpointError(
            f"The checkpoint is not of {rule}. Of torch's optimizers, AdamW and Adam load into "
            f"adamw or adam, and SGD into sgd; this group has {sorted(group.keys() - {'params'})}."
        )
    for option in ("amsgrad", "maximize"):
        if group.pop(option, False):
            raise CheckpointError(f"The checkpoint has {option}=True, which {rule} lacks.")
    if "decoupled_weight_decay" not in ours:
        if group.pop("decoupled_weight_decay", False) and group["weight_decay"]:
            raise CheckpointError("The checkpoint decouples its weight decay. Load it into adamw.")
    return group


def translate_state(state: dict[str, Any]) -> dict[str, Any]:
    """A parameter's saved state in our terms."""
    if "momentum_buffer" in state:  # SGD counts nothing; a buffer shows that it has started
        buffer = state["momentum_buffer"]
        return {} if buffer is None else {"step": 1, "trace": buffer}
    return {_ADAM.get(name, name): value for name, value in state.items()}
