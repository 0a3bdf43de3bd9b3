"""The noise of `noise.py`, as Triton source."""

from __future__ import annotations

import math

_SINE = [(-1) ** i * math.pi ** (2 * i + 1) / math.factorial(2 * i + 1) for i in range(7)]
_WORDS = [f"x{i}" for i in range(16)]
_ALL = ", ".join(_WORDS)
_START = ["0x61707865", "0x3320646E", "0x79622D32", "0x6B206574"]
_START += [f"tl.load(key + {i})" for i in range(8)] + [
    "counter",
    "leaf",
    "(leaf >> 32)",
    "substream",
]
_MIXES = [
    [4 * row + (column + row * slant) % 4 for row in range(4)]
    for slant in (0, 1)
    for column in range(4)
]


def _lines(indent: int, lines: list[str]) -> str:
    return ("\n" + " " * indent).join(lines)


def _picked(names: list[str]) -> str:
    """The one of these values that `pair` names."""
    text = names[-1]
    for i in reversed(range(len(names) - 1)):
        text = f"tl.where(pair == {i}, {names[i]}, {text})"
    return text


def _joined(names: list[str]) -> str:
    """These values along new last axes of size two, in order."""
    return (
        names[0] if len(names) == 1 else f"tl.join({_joined(names[::2])}, {_joined(names[1::2])})"
    )


def _series(terms: list[float]) -> str:
    """A polynomial in `y`, by Horner's scheme."""
    return f"tl.fma({_series(terms[1:])}, y, {terms[0]})" if terms[1:] else f"{terms[0]}"


def _mix(places: list[int]) -> str:
    names = ", ".join(_WORDS[i] for i in places)
    return f"{names} = mix({names})"


SOURCE = f"""
@triton.jit
def mix(a, b, c, d):
    a = a + b
    d = d ^ a
    d = (d << 16) | (d >> 16)
    c = c + d
    b = b ^ c
    b = (b << 12) | (b >> 20)
    a = a + b
    d = d ^ a
    d = (d << 8) | (d >> 24)
    c = c + d
    b = b ^ c
    return a, (b << 7) | (b >> 25), c, d


@triton.jit
def chacha20(key, counter, leaf, substream):
    zero = tl.zeros(counter.shape, tl.uint32)
    {_lines(4, [f"s{i} = zero + tl.cast({word}, tl.uint32)" for i, word in enumerate(_START)])}
    {_ALL} = {_ALL.replace("x", "s")}
    for _ in range(10):
        {_lines(8, list(map(_mix, _MIXES)))}
    return {", ".join(f"x{i} + s{i}" for i in range(16))}


@triton.jit
def box_muller(a, low, cosine, sine):
    offset = ((a << 1).to(tl.int32).to(low.dtype) + low) * {2.0**-32}
    whole = (offset < 0).to(low.dtype)
    uniform = whole + offset
    radius = tl.sqrt(2 * ((uniform - whole) - offset - tl.log(uniform)))
    return tl.where(a >> 31 != 0, -radius, radius) * cosine, radius * sine


@triton.jit
def sin_pi(x):
    # For |x| <= 1/2. The library's sine carries code and a stack for angles of any size.
    y = x * x
    return x * {_series(_SINE)}


@triton.jit
def is_short(a):
    return (a & 0x7FFF0000) == 0


@triton.jit
def singles(a, b, more):
    rest = tl.where(is_short(a), ((more & 0x7FFFFFFF).to(tl.float32) + 0.5) * {2.0**-31}, 0.5)
    low = ((b & 0xFF).to(tl.float32) + rest) * {2.0**-7}
    angle = ((b.to(tl.int32) >> 8).to(tl.float32) + 0.5) * {2.0**-24}
    return box_muller(a, low, sin_pi(0.5 - tl.abs(angle)), sin_pi(angle))


@triton.jit
def doubles(a, low, b, fine):
    angle = b.to(tl.int32).to(tl.float64) + (fine.to(tl.float64) + 0.5) * {2.0**-32}
    turn = angle * tl.full([], {math.pi * 2.0**-32}, tl.float64)
    return box_muller(a, (low.to(tl.float64) + 0.5) * {2.0**-31}, tl.cos(turn), tl.sin(turn))


@triton.jit
def normals_at(key, leaf, substream, start, count, index, WIDE: tl.constexpr):
    # Any elements of an operand, each from a block of its own.
    ROWS: tl.constexpr = 8 if WIDE else 16
    index = tl.zeros([1], tl.int64) + index
    substream = substream + index // count
    place = start + index % count
    counter = place // (16 * ROWS) * 16 + place % 16
    row = place // 16 % ROWS
    pair = row % (ROWS // 2)
    {_ALL} = chacha20(key, counter, leaf, substream)
    if WIDE:
        first, second = doubles({", ".join(_picked(_WORDS[i : i + 4]) for i in (0, 4, 8, 12))})
    else:
        a = {_picked(_WORDS[:8])}
        b = {_picked(_WORDS[8:])}
        more = a
        if tl.max(is_short(a).to(tl.int32)) != 0:
            {_ALL} = chacha20(key, counter, leaf, substream + 0x80000000)
            more = {_picked(_WORDS[:8])}
        first, second = singles(a, b, more)
    return tl.where(row == pair, first, second)


@triton.jit
def normals_from(key, leaf, substream, start, COUNT: tl.constexpr):
    # Whole tiles of float32, for a sixteenth of the cipher's work.
    counter = start // 16 + tl.arange(0, COUNT // 16)
    {_ALL} = chacha20(key, counter, leaf, substream)
    {_ALL.replace("x", "m")} = {_ALL}
    if tl.max(({" | ".join(f"is_short({word})" for word in _WORDS[:8])}).to(tl.int32)) != 0:
        {_ALL.replace("x", "m")} = chacha20(key, counter, leaf, substream + 0x80000000)
    {_lines(4, [f"n{i}, n{i + 8} = singles(x{i}, x{i + 8}, m{i})" for i in range(8)])}
    by_block = tl.reshape({_joined([f"n{i}" for i in range(16)])}, [COUNT // 256, 16, 16])
    return tl.reshape(tl.permute(by_block, (0, 2, 1)), [COUNT])
"""
