"""Standard normal noise from ChaCha20, in NumPy. `noise.hpp` and `gpu_noise` give the same values.

A stream is named by a 256-bit key and a nonce: 64 bits for the leaf and 31 for the substream. Its
blocks come in tiles of 16, and each block gives a normal to each row of its tile, in the block's
own column. So vector code needs no transpose, and any element can be made without the others.

Box–Muller makes two normals from a radius and half a turn; one more bit picks the half. The radius
is `√(−2 log u)`. A uniform `u` above ½ is held as `u − 1`, its *offset*, since a float near 1 would
round its last bits away, and at worst make both normals 0.

- float64: a block has 4 pairs, each with 63 bits of radius and 53 of angle. The tail ends at 9.4σ.
- float32: a block has 8 pairs, each with 39 bits of radius and 24 of angle. Where the first 15
  bits are 0, the same block of a second stream adds 31 more. The tail ends at 9.9σ.
"""

from __future__ import annotations

import hashlib
import struct

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from torch import Tensor

from opake_compile.backends.table import NoisePlace

_SECOND_STREAM = 1 << 31
_TILES_AT_ONCE = 512


def leaf_number(name: str) -> int:
    """What stands for a leaf in a nonce."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8]) >> 1


def words(key: bytes, leaf: int, substream: int, first: int, tiles: int) -> np.ndarray:
    """The cipher's output for some tiles, by word, tile and block."""
    nonce = struct.pack("<IQI", 16 * first, leaf, substream)
    data = Cipher(algorithms.ChaCha20(key, nonce), None).encryptor().update(bytes(1024 * tiles))
    return np.frombuffer(data, "<i4").reshape(tiles, 16, 16).transpose(2, 0, 1)


def box_muller(offset: np.ndarray, negative: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """The first normals of some pairs, and then the second ones."""
    whole = (offset < 0).astype(offset.dtype)
    uniform = whole + offset
    radius = np.sqrt(2 * ((uniform - whole) - offset - np.log(uniform)))  # with what it rounded off
    first = np.where(negative, -radius, radius) * np.cos(np.pi * angle)
    return np.concatenate([first, radius * np.sin(np.pi * angle)])


def _singles(key: bytes, leaf: int, substream: int, first: int, tiles: int) -> np.ndarray:
    a, b = np.split(words(key, leaf, substream, first, tiles), 2)
    high = a & 0x7FFFFFFF
    rest = np.full(high.shape, 0.5, np.float32)
    for pair, tile, block in np.argwhere(high < 1 << 16).tolist():
        more = words(key, leaf, substream | _SECOND_STREAM, first + tile, 1)[pair, 0, block]
        rest[pair, tile, block] = ((int(more) & 0x7FFFFFFF) + 0.5) * 2.0**-31
    low = ((b & 0xFF).astype(np.float32) + rest) * 2.0**-7
    angle = ((b >> 8).astype(np.float32) + 0.5) * 2.0**-24
    return box_muller(((a << 1).astype(np.float32) + low) * 2.0**-32, a < 0, angle)


def _doubles(key: bytes, leaf: int, substream: int, first: int, tiles: int) -> np.ndarray:
    a, low, b, fine = np.split(words(key, leaf, substream, first, tiles), 4)
    offset = ((a << 1) + (low.astype(np.uint32) + 0.5) * 2.0**-31) * 2.0**-32
    return box_muller(offset, a < 0, (b + (fine.astype(np.uint32) + 0.5) * 2.0**-32) * 2.0**-32)


def draw(key: bytes, place: NoisePlace, count: int, dtype: torch.dtype) -> Tensor:
    """`count` consecutive normals of a stream, on the CPU."""
    make, width = (_singles, 256) if dtype == torch.float32 else (_doubles, 128)
    first, skipped = divmod(place.start, width)
    tiles = -(-(skipped + count) // width)
    out = np.empty((tiles, width // 16, 16), np.float32 if dtype == torch.float32 else np.float64)
    for i in range(0, tiles, _TILES_AT_ONCE):
        part = out[i : i + _TILES_AT_ONCE]
        part[:] = make(key, place.leaf, place.substream, first + i, len(part)).transpose(1, 0, 2)
    return torch.from_numpy(out.reshape(-1)[skipped : skipped + count])
