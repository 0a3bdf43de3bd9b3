"""Large CPU tensors whose first use is cheap.

Touching fresh pages costs several times a whole step: see the `functional` suite of the
benchmark. So they come from NumPy, which asks for huge pages, and are used again once dead.
"""

from __future__ import annotations

import collections
import functools
import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LARGE = 1 << 20
_ALIGNMENT = 64


class Pool:
    """Keeps up to `spares` blocks of each size. One comes back when its last view has died."""

    def __init__(self, spares: int) -> None:
        self._free: dict[int, collections.deque[np.ndarray]] = collections.defaultdict(
            functools.partial(collections.deque, maxlen=spares)
        )

    def allocate(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> Tensor:
        """Uninitialized memory, with no gaps."""
        size, strides = math.prod(shape) * dtype.itemsize, strides or strides_for(shape, None)
        if device.type != "cpu" or size < _LARGE:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        free = self._free[size]
        block = free.pop() if free else np.empty(size + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        lease = block[start : start + size]
        weakref.finalize(lease, free.append, block)
        storage = torch.from_numpy(lease).untyped_storage()
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def strides_for(shape: Sequence[int], order: Sequence[int] | None) -> tuple[int, ...]:
    """The strides of a tensor with no gaps, whose axes lie in this order or the usual one."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


allocate = Pool(0).allocate
