"""Stochastic rounding to bfloat16. The `rounding` suite of the benchmark measures it."""

from __future__ import annotations

import torch
from torch import Tensor

_GOLDEN, _PER_STORE = -0x61C88647, 0x4F1BBCDD


def random_bits(like: Tensor, seed: Tensor, store: int) -> Tensor:
    """16 bits for each element, from its position, the step's seed and the number of the store.

    A uniform seed makes each element's bits uniform and independent of its other steps', which is
    all that an unbiased store needs. Within a step, they spread evenly over the positions.
    """
    position = torch.arange(like.numel(), device=like.device).to(torch.int32).view(like.shape)
    return ((position * _GOLDEN + seed * ((1 + 2 * store * _PER_STORE) % 2**31)) >> 16) & 0xFFFF


def round_stochastically(x: Tensor, bits: Tensor) -> Tensor:
    """One of the two bfloat16 neighbours of `x`, with the odds that make the mean `x`."""
    x = x.float()
    rounded = ((x.view(torch.int32) + bits) & -0x10000).view(torch.float32)
    return torch.where(x == x, rounded, x).to(torch.bfloat16)  # a carry could turn NaN into 0
