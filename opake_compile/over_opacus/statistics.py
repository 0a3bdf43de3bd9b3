"""Refusing a forward pass that uses statistics of its batch, or keeps any in the model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from opake_compile import _torch
from opake_compile.errors import ConfigurationError

NO_STATISTICS = (
    "which ties each record to the others, or stores it without noise. Use GroupNorm or "
    "LayerNorm, or freeze the layer and call its eval() after each model.train()."
)
_LARGEST_COPY = 1 << 16  # larger buffers are mostly masks, tables and quantized weights


def check_statistics(name: str, module: nn.Module, *_: Any) -> None:
    """Raise if a module of torch's, as it is set now, uses or updates statistics of its batch."""
    is_batch_norm = "BatchNorm" in type(module).__name__
    keeps = getattr(module, "running_mean", None) is not None
    if (keeps and module.training) or (is_batch_norm and not keeps):
        raise ConfigurationError(f"{name!r} uses the batch's statistics, {NO_STATISTICS}")
    for option in ("max_norm", "scale_grad_by_freq"):
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and getattr(module, option):
            raise ConfigurationError(
                f"With {option}, {name!r} depends on which tokens the batch holds. Leave it off."
            )


class Snapshot:
    """A model's tensors before a forward pass.

    Small buffers are copied too, since writes through `.data` leave no other trace.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, buffers = model, dict(model.named_buffers())
        self.tensors: dict[str, Tensor] = dict(model.named_parameters()) | buffers  # type: ignore[operator]
        self.versions = list(map(_torch.version, self.tensors.values()))
        self.copies = {k: b.clone() for k, b in buffers.items() if b.numel() <= _LARGEST_COPY}

    @torch.no_grad()
    def check(self) -> None:
        """Raise if the pass changed any, after putting back those that were copied."""
        pairs = zip(self.tensors.items(), self.versions, strict=True)
        changed = [name for (name, tensor), old in pairs if _torch.version(tensor) != old]
        for name, old in self.copies.items():
            new = self.tensors[name]
            if new.shape != old.shape or not torch.allclose(new, old, 0, 0, equal_nan=True):
                new.data = old
                changed.append(name)
        replaced = {k for k, b in self.model.named_buffers() if b is not self.tensors.get(k)}
        if replaced:  # one that is not saved is a cache, such as a table of positions
            changed += replaced & self.model.state_dict().keys()
        if changed:
            raise ConfigurationError(f"The forward pass changed {changed[0]!r}, {NO_STATISTICS}")
