"""8-bit state: how a tensor is cut into blocks, and what its codes stand for.

A code `c` in a block with the scale `s` stands for `sign(c)·(|c| / 126)ʳᵒᵒᵗ·|s|`. With the fourth
root, a positive scale says that no value of the block is negative, and the codes then count from
−126, for twice the levels. −128 stands for what is not finite. It is read as NaN, or with the
fourth root as infinity, which is what a square that overflowed is.

The `eight_bit` suite of the benchmark is bound by the number of operations here. So where
a state cannot be negative, `signed=False` leaves out the work on signs.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

ROOTS = {"signed": 2, "square": 4, "excess": 4}
"""The codes, by the names that they are stored under. "excess" is of a moment over its `φ`."""

SMALL = 4096
"""A leaf with fewer elements keeps its state as floats."""

LARGEST = torch.finfo(torch.float32).max
"""What is larger has no scale, and counts as not finite."""

_LEVELS, _NOT_FINITE = 126.0, -128.0
_LEAST_SCALE = 2.0**-94  # the fourth power of the levels over it must fit a float32
_WIDEST, _NARROWEST, _SHORTEST_ROW = 256, 40, 32
_LEAST_OF_PHI = 2.0**-10
_ROOM, _MOST_ROOM = 0x00100000, 0x00280000  # in the bits of a float32: about 9% and 24%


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


def _levels(scales: Tensor, root: int) -> tuple[Tensor | float, Tensor | float]:
    """For each block, its largest code, and how far down its codes are moved."""
    offset = 0.0 if root == 2 else (scales[..., None] > 0).to(scales.dtype) * _LEVELS
    return _LEVELS + offset, offset


def _power(x: Tensor | float, root: int) -> Tensor | float:
    square = x * x
    return square if root == 2 else square * square


class _Bits(torch.autograd.Function):
    """`x.view(dtype)`, which torch 2.11 cannot `vmap`."""

    @staticmethod
    def forward(x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.view(dtype)

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: tuple[Tensor, torch.dtype], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(
        info: object, dims: tuple[int, None], x: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, int]:
        return _Bits.apply(x, dtype), dims[0]


def scales_of(x: Tensor, old: Tensor, root: int, signed: bool = True) -> Tensor:
    """Each block's largest finite size, rounded up to a bfloat16.

    Squares change slowly, and a new scale rounds all of them afresh. So with the fourth root, a
    new scale leaves some room, and an old one stays while it fits.
    """
    bits = _Bits.apply(_in_blocks(x, old).float(), torch.int32)
    # The exponent of what is not finite wraps round to 0, below that of any finite size.
    largest = ((bits - 0x7F800000) & 0x7FFFFFFF).amax(-1) - 0x00800000
    if root == 4:
        kept, largest = _Bits.apply(old.abs().float(), torch.int32), largest.clamp(0, 0x7F7F0000)
        fits = (largest <= kept) & (kept - largest <= _MOST_ROOM)
        largest = torch.where(fits, kept, largest + _ROOM)
    rounded = _Bits.apply((largest.clamp(0, 0x7F7F0000) + 0xFFFF) & -0x10000, torch.float32)
    scales = rounded.clamp_min(_LEAST_SCALE).to(x.dtype)
    return torch.where(bits.amin(-1) < 0, -scales, scales) if signed and root == 4 else scales


def encode(x: Tensor, scales: Tensor, root: int, signed: bool = True) -> Tensor:
    """Codes with a fraction: the odds of rounding up under which the mean decodes to `x`.

    With the fourth root only 0 becomes 0, since such a state is divided by.
    """
    value, (levels, offset) = _in_blocks(x, scales), _levels(scales, root)
    if x.dtype == torch.float64:
        value = torch.where(value.abs() <= LARGEST, value, math.nan)
    wanted = (value.abs() if signed else value) * (_power(levels, root) / scales[..., None].abs())
    low = (wanted.sqrt() if root == 2 else wanted.sqrt().sqrt()).floor()
    high = low + 1
    if root == 2:
        code = (wanted + low * high) / (low + high)  # low + (wanted − low²) / (high² − low²)
    else:
        code = low + (wanted - _power(low, 4)) / (_power(high, 4) - _power(low, 4))
        code = torch.where(wanted < 1, wanted.ceil(), code)
    code = code.copysign(value) if signed else code
    code = code if root == 2 else code - offset
    return torch.where(code > _NOT_FINITE, code, _NOT_FINITE).reshape(x.shape)


def decode(codes: Tensor, scales: Tensor, root: int, signed: bool = True) -> Tensor:
    """The values that codes stand for. Both arguments are floats."""
    code, (levels, offset) = _in_blocks(codes, scales), _levels(scales, root)
    unit = scales[..., None].abs() / _power(levels, root)
    power = code if root == 2 else code + offset
    for _ in range(root // 2):
        power = power * (power.abs() if signed else power)
    fault = math.nan if root == 2 else math.inf
    return torch.where(code > _NOT_FINITE, power * unit, fault).reshape(codes.shape)


def code_of(share: float) -> float:
    """The signed code that stands for this share of its block's scale."""
    return _LEVELS * math.sqrt(share)


def pack(x: Tensor, shape: tuple[int, ...], root: int) -> tuple[Tensor, Tensor]:
    """The nearest codes, and their scales of this shape, as they are stored."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    scales = scales_of(x, torch.zeros(shape, device=x.device), root)
    return encode(x, scales, root).round().to(torch.int8), scales.bfloat16()


def moment_from(excess: Any, phi: Any) -> Any:
    """A second moment from its excess over `φ`. Rounding must not take it to 0 or below."""
    return (excess + phi).clamp_min(_LEAST_OF_PHI * phi)
