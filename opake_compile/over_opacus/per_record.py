"""Clipping from each record's own gradient, which Opacus's hooks leave in `grad_sample`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from opacus.optimizers import DPOptimizer, DPPerLayerOptimizer
from torch import Tensor

from opake_compile.errors import ConfigurationError
from opake_compile.over_opacus.clipper import Clipped, Clipper


class PerRecord(Clipper):
    """The modes "hooks" and "functorch"."""

    def take(self) -> Clipped:
        samples: list[Any] = [vars(param).get("grad_sample") for param in self.params]
        reached = [at for at, sample in enumerate(samples) if sample is not None]
        for param, sample in zip(self.params, samples, strict=True):
            is_half_done = "_current_grad_sample" in vars(param)
            if isinstance(sample, list) or is_half_done:
                raise ConfigurationError(
                    f"{self.watch.names[param]!r} took more than one forward or backward pass "
                    "since the last step. Each batch takes one of each. Evaluate under "
                    "torch.no_grad(), and split a large batch with Opacus's BatchMemoryManager."
                )
            if reached and sample is None and param.grad is not None:
                raise ConfigurationError(
                    f"{self.watch.names[param]!r} has a gradient, but not from a call of its own "
                    "layer, so Opacus has none for each record. Call the layer, or freeze it."
                )
        if not reached:
            raise ConfigurationError(
                "This step has no gradients. Every batch takes a backward pass and then a step, "
                "whatever its loss, with no zero_grad between the two."
            )
        rows, batch = self.watch.rows(), self.watch.batch
        if batch.divisors is None or (batch.needs_sum and not batch.is_summed):
            raise ConfigurationError(
                "The loss could not be checked. Call the model itself, and not a part or another "
                "method of it; compute the loss from the tensors that it returns; and call "
                "loss.backward()."
            )
        # Flat, since Opacus would take a 0-d parameter's norm over all records; and wide, since
        # it would take a 16-bit norm in 16 bits.
        flat = [samples[at].reshape(rows, -1).to(self.params[at].dtype) for at in reached]
        sums = self._clipped(reached, flat)
        if not torch.stack([total.sum().cpu() for total in sums]).isfinite().all():
            finite = torch.stack([sample.isfinite().all(1).cpu() for sample in flat]).all(0)
            flat = [sample.masked_fill_(~finite[:, None].to(sample.device), 0) for sample in flat]
            sums = self._clipped(reached, flat)
        result: list[Tensor | None] = [None] * len(samples)
        for at, total in zip(reached, sums, strict=True):
            result[at] = total.div_(self.divisor).view(self.params[at].shape)
        return Clipped(result, rows, self.bound.parts)

    def _clipped(self, reached: list[int], samples: list[Tensor]) -> list[Tensor]:
        """Opacus's clipped sums, of the leaves that the batch reached."""
        params: list[Any] = [self.params[at] for at in reached]
        for param, sample in zip(params, samples, strict=True):
            param.grad_sample = sample.detach()
        kind, bound = DPOptimizer, self.bound.total
        if self.bound.layers is not None:
            kind, bound = DPPerLayerOptimizer, [self.bound.parts[at] for at in reached]  # type: ignore[assignment]
        holder = SimpleNamespace(param_groups=[{"params": params}])
        opacus = kind(holder, noise_multiplier=0, max_grad_norm=bound, expected_batch_size=1)
        opacus.clip_and_accumulate()
        return [param.summed_grad for param in params]
