"""The operations that torch lacks. Passes find their work by these, never by names.

Each body is what the mark means for one worker with one whole leaf, so that the graph of any
pass can be run.
"""

from __future__ import annotations

import torch
from torch import Tensor

from opake_compile.graph import blocks


def square(x: Tensor) -> Tensor:
    """The square that feeds a second moment."""
    return x * x


def second_moment(value: Tensor, **details: object) -> Tensor:
    """A second moment where the rule uses it. `RuleState.second_moment` lists the details."""
    return value


def previous(value: Tensor, *, name: str) -> Tensor:
    """Last step's value of a piece of state, where the rule uses it."""
    return value


def noise_free(value: Tensor) -> Tensor:
    """A value that counts as free of this step's noise, whatever it was computed from."""
    return value


def noised(value: Tensor) -> Tensor:
    """The gradient with the private step's noise, which is all that the rule sees of it."""
    return value


def direction(value: Tensor, *, clip: Tensor | None, name: str) -> Tensor:
    """The value that `update_rms_clip` acts on."""
    return value


def global_sum(value: Tensor, *, name: str) -> Tensor:
    """The sum over every element of every leaf, of the values that share `name`."""
    return value.sum()


def worker_mean(value: Tensor) -> Tensor:
    """The mean over workers."""
    return value


def shard_sum(value: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """The sum over the processes among which these axes of the leaf are split."""
    return value


def extent(value: Tensor, dim: int) -> int:
    """A size that is used as a size, as in `reshape`."""
    return value.size(dim)


def scalar(value: Tensor, *, index: int) -> Tensor:
    """A number that the host computes, read from the kernel's table of scalars."""
    return value


def integer(value: Tensor) -> Tensor:
    """A whole number that the host knows, where it meets integers and must not become a float."""
    return value.to(torch.int64)


def decode(codes: Tensor, scales: Tensor, root: int, signed: bool = True) -> Tensor:
    """The values that 8-bit codes stand for, with their blocks' scales and the code's root."""
    return blocks.decode(codes, scales, root, signed)


def block_scales(value: Tensor, like: Tensor, root: int, signed: bool = True) -> Tensor:
    """A scale that holds each block's finite values, for blocks like those of the old scales."""
    return blocks.scales_of(value, like, root, signed)


def encode(value: Tensor, scales: Tensor, root: int, signed: bool = True) -> Tensor:
    """The 8-bit codes of values, before they are rounded."""
    return blocks.encode(value, scales, root, signed)


def load(value: Tensor, *, dtype: torch.dtype) -> Tensor:
    """A stored tensor, widened for the maths."""
    return value.to(dtype)


def store(value: Tensor, *, dtype: torch.dtype, stochastic: bool) -> Tensor:
    """A result, rounded for storage."""
    return value.to(dtype)


HINTS = (second_moment, previous, noise_free, noised, direction)
"""Marks that only inform passes, and compute nothing."""

MEANS = (worker_mean,)
"""Marks that average a value that varies, over its leading axes or over processes."""

EXCHANGES = (global_sum, *MEANS, shard_sum)
"""Marks whose result needs other leaves, workers or processes."""
