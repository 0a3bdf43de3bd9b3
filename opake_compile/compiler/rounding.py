"""Stochastic rounding to bfloat16, in arithmetic that Inductor vectorizes.

The usual way adds random bits to a float's bit pattern, but on a CPU Inductor reinterprets a
vector one lane at a time. The `rounding` suite of the benchmark measures this way.
"""

from __future__ import annotations

import torch
from torch import Tensor

_SPREAD, _MIX, _PER_STORE = 0x3C6EF35F, 0x2545F491, 0x4F1BBCDD


def random_bits(like: Tensor, seed: Tensor, store: int) -> Tensor:
    """32 bits for each element, from its position, the step's seed and the number of the store."""
    position = torch.arange(like.numel(), device=like.device).to(torch.int32).view(like.shape)
    bits = (position ^ seed) * _SPREAD
    return (bits ^ (bits >> 15)) * ((_MIX + 2 * store * _PER_STORE) % 2**31)


def round_stochastically(x: Tensor, bits: Tensor) -> Tensor:
    """One of the two bfloat16 neighbours of `x`, with the odds that make the mean `x`."""
    x = x.float()
    tame = torch.where(x.abs() < 2.0**100, x, 0.0)  # the next line must not overflow
    scaled = tame * (2.0**23 + 1)
    power = scaled - scaled * (1 - 2.0**-24)  # the power of two at or below x (Rump's ufp)
    shift = power * (1.5 * 2.0**16)  # adding this leaves no bit finer than bfloat16's last
    error = tame - ((tame + shift) - shift)
    dither = bits.float() * (power * 2.0**-39)  # uniform, one bfloat16 step wide
    return ((x - error) + (((error + dither) + shift) - shift)).to(torch.bfloat16)
