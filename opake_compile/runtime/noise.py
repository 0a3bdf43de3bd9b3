"""Gaussian noise from a 256-bit key."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from opake_compile.compiler.lowering import LENGTH, Function, can_compile

_BLOCK = 1 << 20  # samples at a time, so that the random bytes stay in the shared cache
_ZEROS = memoryview(bytes(_BLOCK * 8))


def derive_key(*parts: int | str) -> bytes:
    """A key that shares nothing with the key of any other list of parts."""
    return hashlib.sha256(json.dumps(["opake_compile.gaussian", *parts]).encode()).digest()


def _sin_pi(x: Tensor) -> Tensor:
    """`sin(πx)` for `|x| ≤ ½`, to the last bit or two. Library sines cost three times as much."""
    terms = 7 if x.dtype == torch.float32 else 11
    total: Any = 0.0
    for k in reversed(range(terms)):
        total = total * (x * x) + (-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1)
    result: Tensor = total * x
    return result


def _box_muller(radial: Tensor, angular: Tensor, first: Tensor, second: Tensor) -> Sequence[Tensor]:
    """Two independent normals from two random integers.

    The radius comes from the integer's magnitude, because floats are dense near zero and that is
    where the tail is decided: it reaches 6.66 in float32 and 9.42 in float64.
    """
    unit = 2.0 ** (1 - 8 * radial.dtype.itemsize)
    uniform = (radial.to(first.dtype) + 0.5).abs() * unit
    radius = (-2 * uniform.log()).sqrt()
    # The angle covers half a turn, and the sign of the first integer picks which half.
    angle = (angular.to(first.dtype) + 0.5) * (unit / 2)
    signed = torch.where(radial.to(first.dtype) < 0, -radius, radius)
    results = signed * _sin_pi(0.5 - angle.abs()), radius * _sin_pi(angle)
    first.copy_(results[0])
    second.copy_(results[1])
    return []


_BOX_MULLER = Function("the Box–Muller transform", _box_muller, [(LENGTH,)] * 4)


def fill(out: Tensor, key: bytes, compiled: bool = True) -> None:
    """Fill a contiguous float32 or float64 tensor with standard normal noise.

    On a CPU the bits are AES-256 in counter mode. Elsewhere they come from torch's generator for
    the device, seeded with 64 bits of the key.
    """
    if out.is_meta:
        return
    if not out.is_cpu:
        seed = int.from_bytes(key[:8], "little")
        out.normal_(generator=torch.Generator(out.device).manual_seed(seed))
        return
    # GCM's output is counter mode, and OpenSSL runs it with wider instructions than plain CTR.
    stream = Cipher(algorithms.AES(key), modes.GCM(bytes(12))).encryptor()
    width = out.element_size()
    spare = 16 // width + 1  # the cipher wants room for one block more than it writes
    words = torch.empty(
        min(out.numel(), _BLOCK) + spare, dtype=getattr(torch, f"int{8 * width}"), device="cpu"
    )
    raw, length = words.numpy().data.cast("B"), 0
    for block in out.view(-1).split(_BLOCK) if out.numel() else ():
        even = block if block.numel() % 2 == 0 else block.new_empty(block.numel() + 1)
        halves = even.chunk(2)
        if even.numel() != length:
            length = even.numel()
            bits = words[:length].chunk(2)
            transform = _BOX_MULLER.uncompiled
            if compiled and can_compile("cpu"):
                transform = _BOX_MULLER.bind([*bits, *halves], out.device)
        stream.update_into(_ZEROS[: length * width], raw)
        transform(*bits, *halves)
        if even is not block:
            block.copy_(even[:-1])
