"""8-bit state: how a tensor is cut into blocks, and what its codes stand for.

A code `c` in a block with the scale `s` stands for `sign(c)·(|c| / 126)ʳᵒᵒᵗ·|s|`. With the fourth
root, a positive scale says that no value of the block is negative, and the codes then count from
−126, for twice the levels. ±127 is an infinity, and −128 is NaN.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

ROOTS = {"signed": 2, "square": 4, "excess": 4}
"""The codes, by the names that they are stored under. "excess" is of a moment over its `φ`."""

SCALES = "scales"
SMALL = 4096
"""A leaf with fewer elements keeps its state as floats."""

_LEVELS = 126.0
_WIDEST, _NARROWEST, _SHORTEST_ROW = 256, 40, 32
_LEAST_OF_PHI = 2.0**-10


def is_window(axis: int, size: int) -> bool:
    """Whether an axis is like a convolution's window: so short that it is compiled in."""
    return axis >= 2 and size <= 8


def fits_rows(shape: tuple[int, ...]) -> bool:
    """Whether each slice along the first axis can have blocks of its own, and so be sharded."""
    return math.prod(shape[1:]) >= _SHORTEST_ROW


@functools.cache
def _count(length: int) -> int:
    """The number of equal blocks in a run: the widest up to 256, or else the narrowest beyond."""
    low = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    widths = sorted(n for n in {*low, *(length // n for n in low)} if n >= _NARROWEST)
    return length // max([n for n in widths if n <= _WIDEST] or widths[:1] or [length or 1])


def scales_shape(shape: tuple[int, ...], in_rows: bool) -> tuple[int, ...]:
    """The shape of a tensor's scales. A convolution's filter is one block, in any memory format."""
    if not in_rows:
        return (_count(math.prod(shape)),)
    is_filter = len(shape) > 2 and all(is_window(2, size) for size in shape[2:])
    return shape[0], 1 if is_filter else _count(math.prod(shape[1:]))


def _in_blocks(x: Tensor, scales: Tensor) -> Tensor:
    return x.reshape(*scales.shape, -1 if scales.numel() else 1)


def _levels(scales: Tensor, root: int) -> tuple[Any, Any]:
    """For each block, its largest code, and how far down its codes are moved."""
    offset = 0.0 if root == 2 else (scales[..., None] > 0).to(scales.dtype) * _LEVELS
    return _LEVELS + offset, offset


def _power(x: Any, root: int) -> Any:
    square = x * x
    return square if root == 2 else square * square


def scales_of(x: Tensor, like: Tensor, root: int) -> Tensor:
    """Each block's largest finite size, rounded up to a bfloat16."""
    x = _in_blocks(x, like)
    x = torch.where(x.abs() < math.inf, x, 0.0)
    largest = x.abs().amax(-1).clamp_max(torch.finfo(torch.bfloat16).max).float()
    scales = ((largest.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32).to(x.dtype)
    return scales if root == 2 else torch.where(x.amin(-1) < 0, -scales, scales)


def encode(x: Tensor, scales: Tensor, root: int) -> Tensor:
    """Codes with a fraction: the odds of rounding up under which the mean decodes to `x`.

    With the fourth root only 0 becomes 0, since such a state is divided by.
    """
    value, (levels, offset) = _in_blocks(x, scales), _levels(scales, root)
    size = value.abs()
    inverse = 1 / scales[..., None].abs().clamp_min(torch.finfo(torch.float32).tiny)
    wanted = size * inverse * _power(levels, root)
    low = (wanted.sqrt() if root == 2 else wanted.sqrt().sqrt()).floor()
    below = _power(low, root)
    code = low + (wanted - below) / (_power(low + 1, root) - below)
    code = torch.where(code < levels, code, levels)
    if root == 4:
        code = torch.where((code < 1) & (size > 0), 1.0, code)
    code = code.copysign(value) if root == 2 else code.copysign(value) - offset
    special = torch.where(value > 0, 127.0, torch.where(value < 0, -127.0, -128.0))
    return torch.where(size < math.inf, code, special).reshape(x.shape)


def decode(codes: Tensor, scales: Tensor, root: int) -> Tensor:
    """The values that codes stand for. Both arguments are floats."""
    code, (levels, offset) = _in_blocks(codes, scales), _levels(scales, root)
    part = (code if root == 2 else code + offset) * (1 / levels)
    value = part * part.abs() if root == 2 else part * part.abs() * (part * part)
    special = (code + 128) * code * math.inf
    value = torch.where(code.abs() > _LEVELS, special, value * scales[..., None].abs())
    return value.reshape(codes.shape)


def pack(x: Tensor, shape: tuple[int, ...], root: int) -> tuple[Tensor, Tensor]:
    """The nearest codes, and their scales of this shape, as they are stored."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    scales = scales_of(x, torch.empty(shape, device="meta"), root)
    return encode(x, scales, root).round().to(torch.int8), scales.bfloat16()


def moment_from(excess: Any, phi: Any) -> Any:
    """A second moment from its excess over `φ`. Rounding must not take it to 0 or below."""
    return (excess + phi).clamp_min(_LEAST_OF_PHI * phi)
