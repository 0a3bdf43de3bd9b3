"""Splitting buckets where their leaves' numbers differ, and getting those numbers to the device."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from opake_compile.compiler.program import size_inputs
from opake_compile.graph.host import Number, Source
from opake_compile.runtime.buckets import Bucket, Pieces
from opake_compile.runtime.machine import Machine
from opake_compile.runtime.memory import Memory
from opake_compile.tracing.recipe import Hypers

_ALIGNMENT = 16  # Inductor copies a GPU operand that is not aligned to this
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.int32: np.int32}


@dataclass(eq=False)
class Run:
    """Consecutive leaves of a bucket that have gradients and agree in every number.

    A bucket is one run unless its leaves have drifted apart in step, σ or `φ`.

    Attributes:
        numbers: The step so far, σ, and the state that is on the host.
        written: The new values of that state.
        values: The operands that were fetched or computed in this step.
    """

    bucket: Bucket
    start: int
    stop: int
    numbers: tuple[Any, ...]
    key: tuple[Any, ...]
    table: Tensor = field(init=False)
    seed: Tensor = field(init=False)
    written: list[Number] = field(init=False)
    stage: int = 0
    values: dict[Node, Pieces] = field(default_factory=dict)

    @property
    def calls(self) -> int:
        """The number of pieces in each of its operands."""
        return 1 if self.bucket.packed else self.stop - self.start

    @property
    def indices(self) -> list[int]:
        """The places of its leaves in the model."""
        return self.bucket.indices[self.start : self.stop]


def _comparable(column: Sequence[Any]) -> Sequence[Any]:
    """Tensors compare by identity here, since comparing their values would read them."""
    if set(map(type, column)) <= {float, int}:
        return column
    return [(id(value),) if isinstance(value, Tensor) else value for value in column]


def find_runs(
    bucket: Bucket, grads: Sequence[Any], sigmas: Sequence[Any], memory: Memory
) -> list[Run]:
    """The runs of a bucket in this step."""
    program, count = bucket.program, len(bucket.indices)
    uses_sigma = ("sigma", None) in program.numbers.sources
    columns = [
        bucket.pick(memory.columns["step"]),
        bucket.pick(sigmas) if uses_sigma else (0.0,) * count,
        *[bucket.pick(memory.columns[name]) for name in program.host_state],
    ]
    absent = [grad is None for grad in bucket.pick(grads)]
    runs, start = [], 0
    for key, members in itertools.groupby(zip(absent, *map(_comparable, columns), strict=True)):
        stop = start + len(list(members))
        if not key[0]:
            runs.append(Run(bucket, start, stop, tuple([c[start] for c in columns]), key))
        start = stop
    return runs


def count_elements(runs: Sequence[Run]) -> dict[Source, Number]:
    """For each global mean, the number of elements that go into it in this step."""
    by_program: dict[Any, int] = {}
    for run in runs:
        bucket = run.bucket
        elements = bucket.elements[run.stop] - bucket.elements[run.start]
        by_program[bucket.program] = by_program.get(bucket.program, 0) + elements
    counts: dict[Source, Number] = {}
    for program, elements in by_program.items():
        for name in program.sums:
            counts["elements", name] = counts.get(("elements", name), 0) + elements
    return counts


def fill_tables(
    runs: Sequence[Run], hypers: Sequence[Hypers], counts: dict[Source, Number], machine: Machine
) -> None:
    """Compute the scalars once for each set of runs that share them, and upload them together."""
    cohorts: dict[Any, list[Run]] = {}
    for run in runs:
        bucket, leaf = run.bucket, run.bucket.leaf
        shape = leaf.shape if bucket.program.reads_sizes else ()
        cohorts.setdefault((bucket.program, leaf.group, shape, leaf.device, run.key), []).append(
            run
        )

    uploads: dict[torch.device, list[tuple[list[Any], torch.dtype, list[Run]]]] = {}
    for (program, group, shape, device, _), members in cohorts.items():
        step, sigma, *state = members[0].numbers
        inputs = hypers[group].numbers | counts | size_inputs(shape)
        inputs["step", None], inputs["sigma", None] = step + 1, sigma
        inputs.update(zip((("state", name) for name in program.host_state), state, strict=True))
        numbers = program.numbers(inputs)
        written = [n if isinstance(n, Tensor) else float(n) for n in numbers[program.table_size :]]
        rows = uploads.setdefault(device, [])
        rows.append((numbers[: program.table_size] or [0.0], program.target.dtype, members))
        for run in members:
            run.written = written
            if program.rounds:
                rows.append(([_rounding_seed(step, run.indices[0])], torch.int32, [run]))

    for rows in uploads.values():
        device = rows[0][2][0].bucket.device
        tables = _upload([(numbers, dtype) for numbers, dtype, _ in rows], device, machine)
        for table, (_, dtype, members) in zip(tables, rows, strict=True):
            for run in members:
                if dtype == torch.int32:
                    run.seed = table[0]
                else:
                    run.table = table


def _rounding_seed(step: int, leaf: int) -> int:
    """The same on every replica and after a resume, and unrelated to any noise."""
    digest = hashlib.blake2s(b"rounding %d %d" % (step, leaf), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def _upload(
    rows: Sequence[tuple[list[Any], torch.dtype]], device: torch.device, machine: Machine
) -> list[Tensor]:
    """A tensor for each row, from one transfer. Numbers that are tensors join on the device."""
    sizes = [len(numbers) * dtype.itemsize for numbers, dtype in rows]
    starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
    data = np.zeros(starts[-1], np.uint8)
    with np.errstate(over="ignore"):
        for (numbers, dtype), start, size in zip(rows, starts, sizes, strict=False):
            known = [0.0 if isinstance(n, Tensor) else n for n in numbers]
            data[start : start + size].view(_NUMPY[dtype])[:] = known
    uploaded = machine.upload(data, device)
    tables = []
    for (numbers, dtype), start, size in zip(rows, starts, sizes, strict=False):
        table = uploaded[start : start + size].view(dtype)
        if any(isinstance(n, Tensor) for n in numbers):
            pairs = zip(numbers, table, strict=True)
            table = torch.stack(
                [n.to(device, dtype) if isinstance(n, Tensor) else t for n, t in pairs]
            )
        tables.append(table)
    return tables
