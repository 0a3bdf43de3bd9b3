"""Stochastic rounding to bfloat16 and int8. The `rounding` suite of the benchmark measures it."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

_GOLDEN, _PER_STORE = -0x61C88647, 0x4F1BBCDD


def rounding_seed(step: int) -> int:
    """The same on every replica and after a resume, and unrelated to any noise."""
    digest = hashlib.blake2s(b"rounding %d" % step, digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def first_place(leaf: int) -> int:
    """Where the count of a leaf's elements starts, so that leaves do not round alike."""
    return leaf * 0x632BE5AB


def random_bits(like: Tensor, place: Tensor, seed: Tensor, store: int, mixed: bool) -> Tensor:
    """16 bits for each element, from its place in its leaf, the step's seed and the store's number.

    A uniform seed makes each element's bits uniform and independent of its other steps', which is
    all that an unbiased store needs. Within a step, they spread evenly over the places.
    If `mixed`, elements are independent of each other too: coarse codes would else err together.
    """
    within = torch.arange(like.numel(), device=like.device).to(torch.int32).view(like.shape)
    stream = store // 2 if mixed else store  # two stores share the work of mixing
    shift = place * _GOLDEN + seed.to(torch.int32) * ((1 + 2 * stream * _PER_STORE) % 2**31)
    bits = within * _GOLDEN + shift
    if mixed:
        bits = (bits ^ ((bits >> 16) & 0xFFFF)) * _PER_STORE
    return (bits if mixed and store % 2 else bits >> 16) & 0xFFFF


def round_stochastically(x: Tensor, bits: Tensor, dtype: torch.dtype) -> Tensor:
    """One of the two neighbours of `x` in a dtype, with the odds that make the mean `x`."""
    if dtype == torch.int8:
        return (((x * 2.0**16).to(torch.int32) + bits) >> 16).to(dtype)
    x = x.float()
    rounded = ((x.view(torch.int32) + bits) & -0x10000).view(torch.float32)
    return torch.where(x == x, rounded, x).to(torch.bfloat16)  # a carry could turn NaN into 0
