"""The few things that a step does to hardware. A report runs the same step on a stand-in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from opake_compile.compiler.lowering import Function, can_compile
from opake_compile.runtime import noise

Call = Callable[..., Sequence[Tensor]]


class Machine:
    """Runs kernels and collectives where the tensors are."""

    def __init__(self, compiled: bool) -> None:
        self.compiled = compiled

    def place(self, device: torch.device) -> torch.device:
        """The device for the tensors of leaves that are on this one."""
        return device

    def prepare(
        self, function: Function, operands: Sequence[Tensor], run: Any, rows: list[int]
    ) -> Call:
        """What to call with these operands. Any compiling happens here, and not in the call.

        `rows` says which of the run's pieces the operands are.
        """
        device = run.bucket.device
        if self.compiled and can_compile(device.type) and not any(0 in t.shape for t in operands):
            return function.bind(operands, device)
        return function.uncompiled

    def upload(self, data: np.ndarray, device: torch.device) -> Tensor:
        """Copy bytes to a device on its current stream, without waiting for it.

        Each call pins a new block, which torch does not hand out again until the copy has run. So
        the host may be any number of steps ahead.
        """
        host = torch.from_numpy(data)
        if device.type == "cuda":
            host = host.pin_memory()
        return host.to(device, non_blocking=True)

    def all_reduce(self, tensor: Tensor, group: Any) -> None:
        """Sum a tensor over a process group, in place."""
        dist.all_reduce(tensor, group=group)

    def draw(self, out: Tensor, key: bytes) -> None:
        """Fill a contiguous tensor with standard normal noise."""
        noise.fill(out, key, self.compiled)

    def add_up(self, parts: Sequence[tuple[Tensor, tuple[Any, ...]]]) -> list[Tensor]:
        """Sum each tensor over its groups, with one collective for each group and dtype."""
        results = [tensor for tensor, _ in parts]
        batches: dict[Any, list[int]] = {}
        for at, (tensor, groups) in enumerate(parts):
            if groups:
                batches.setdefault((groups, tensor.dtype, tensor.device), []).append(at)
        for (groups, _, _), members in batches.items():
            flat = torch.cat([results[at].reshape(-1) for at in members])
            for group in groups:
                self.all_reduce(flat, group)
            pieces = flat.split([results[at].numel() for at in members])
            for at, piece in zip(members, pieces, strict=True):
                results[at] = piece.view(results[at].shape)
        return results
