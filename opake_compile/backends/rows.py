"""The rows of a table: what a driver needs to call a stage's kernels on one chunk of one leaf.

A row is made once, and holds no address. It names places in the vector of addresses, which the
runtime refreshes. Its integers are:

    the slot of its leaf's flag
    for each operand, a slot and an offset in bytes
    for each operand that is noise: its offset in scratch, and the leaf, substream, start and count
    for each argument of each call, its value or its offset in bytes
    the offset of the row's own scratch, where rows do not share one
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opake_compile.backends.lowering import Code
from opake_compile.backends.table import Table
from opake_compile.backends.wrapper import Buffer
from opake_compile.compiler.kernels import Sizes


class Chunk(NamedTuple):
    """The part of a leaf that one row covers.

    Attributes:
        number: Its place among the leaf's chunks.
        start: Where it starts along the kernel's split.
    """

    leaf: int
    number: int
    start: int
    sizes: Sizes


class RowLayout:
    """Where each thing is in a row."""

    def __init__(self, code: Code) -> None:
        operands, place = code.kernel.operands, itertools.count(1)
        self.operands = [(next(place), next(place)) for _ in operands]
        self.noise = {
            i: list(itertools.islice(place, 5)) for i, o in enumerate(operands) if o.drawn
        }
        self.args = [[next(place) for _ in call.args] for call in code.calls or ()]
        self.scratch = next(place)
        self.width = next(place)


def chunks_of(table: Table, leaf: int) -> Iterator[Chunk]:
    """The chunks of one leaf."""
    kernel, sizes = table.kernel, table.sizes[leaf]
    shared: dict[int, Sizes] = {}
    for number, (start, length) in enumerate(kernel.chunks(sizes)):
        if length not in shared:
            shared[length] = sizes | {kernel.split: length} if kernel.split else sizes
        yield Chunk(leaf, number, start, shared[length])


def make_rows(table: Table, code: Code, chunks: list[Chunk]) -> tuple[np.ndarray, np.ndarray]:
    """The rows, and for each the bytes of scratch that its calls take and that its noise takes."""
    kernel, layout = table.kernel, RowLayout(code)
    rows, scratch = np.zeros((len(chunks), layout.width), np.int64), []
    leaf, number, start = np.array([chunk[:3] for chunk in chunks]).T
    kinds: dict[tuple[int, ...], int] = {}
    kind = np.array([kinds.setdefault(tuple(c.sizes.values()), len(kinds)) for c in chunks])
    units = np.zeros((len(kinds), len(kernel.operands)), np.int64)
    for i, values in enumerate(kinds):
        sizes, alike = dict(zip(chunks[0].sizes, values, strict=True)), kind == i
        replay = code.replay(sizes)
        assert replay is not None
        calls, used = replay
        args = [a.offset if isinstance(a, Buffer) else a for call in calls for a in call.args]
        rows[alike, layout.scratch - len(args) : layout.scratch] = args
        end = used
        for index, operand in enumerate(kernel.operands):
            shape = operand.shape(sizes)
            if operand.dims[:1] == (kernel.split,):
                units[i, index] = math.prod(shape[1:])
            if operand.drawn:
                places, size = layout.noise[index], math.prod(shape) * operand.dtype.itemsize
                rows[alike, places[0]] = end
                rows[alike, places[4]] = math.prod(shape) // operand.mapped
                end += size + -size % 64
        scratch.append((used, end - used))

    rows[:, 0] = table.flags.slot + leaf
    for index, (operand, column) in enumerate(zip(kernel.operands, table.columns, strict=True)):
        (slot, offset), elements = layout.operands[index], start * units[kind, index]
        rows[:, slot] = column.slot + leaf
        if operand.drawn:
            rows[:, layout.noise[index][1:4]] = np.array(table.noise)[leaf]
            rows[:, layout.noise[index][3]] += elements
        else:
            elements = number * operand.mapped if operand.per_row else elements
            rows[:, offset] = elements * operand.dtype.itemsize
    return rows, np.array(scratch)[kind]
