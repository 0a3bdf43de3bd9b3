"""Kernel calls that are ready to be made, and joining them so that there are few."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from opake_compile.compiler.kernels import Kernel, Packing
from opake_compile.runtime.buckets import Pieces
from opake_compile.runtime.machine import Call, Machine
from opake_compile.runtime.runs import Run

GANGS = {"cpu": (4, 1), "gpu": (8, 4, 2, 1)}
"""How many leaves share a call. Each of these sizes is compiled once."""

_SHORT = 1 << 15  # on a CPU, waking the threads is much of such a leaf's time: see `bench adamw`
_MANY = 64  # but fewer of them than this do not repay a second compile

_dtype = operator.attrgetter("dtype")


@dataclass(eq=False)
class Launch:
    """One stage of one run.

    Attributes:
        dtypes: Those of the operands whose dtype the caller chooses.
        before: Work that fills an operand, put off so that its memory is shared or in the cache.
        after: Work that copies a written operand to where it belongs.
    """

    run: Run
    kernel: Kernel
    operands: list[Pieces] = field(default_factory=list)
    dtypes: list[Any] = field(default_factory=list)
    before: list[Callable[[], Any]] = field(default_factory=list)
    after: list[Callable[[], Any]] = field(default_factory=list)
    results: list[Pieces] = field(default_factory=list)


def _gangs(launch: Launch, rows: Sequence[Sequence[Tensor]]) -> list[list[int]]:
    """Which calls go together."""
    bucket = launch.run.bucket
    kind = bucket.leaf.device_kind
    gangs: list[list[int]] = []
    alike: dict[Any, list[int]] = {}
    for at, row in enumerate(rows):
        length = max(operand.numel() for operand in row[1:])
        if kind == "cpu":
            joins = length < _SHORT and launch.kernel.stage.writes
        else:  # other lengths have kernels of their own
            joins = length % 16 == 0 and length < 2**31
        if joins and length and bucket.packing == Packing.FLAT:
            alike.setdefault(tuple(map(_dtype, row)), []).append(at)
        else:
            gangs.append([at])
    for rest in alike.values():
        for size in GANGS[kind] if kind == "gpu" or len(rest) >= _MANY else (1,):
            while len(rest) >= size:
                gangs.append(rest[:size])
                del rest[:size]
    return gangs


def _joined(rows: Sequence[Sequence[Tensor]], gang: list[int]) -> list[Tensor]:
    return list(itertools.chain.from_iterable([rows[at] for at in gang]))


def _calls(
    launch: Launch, rows: Sequence[Sequence[Tensor]], machine: Machine
) -> list[tuple[Call, list[int]]]:
    run, function = launch.run, launch.kernel.function
    key = (run.start, run.stop, *launch.dtypes)
    known = run.bucket.calls.get(run.stage)
    if known is None or known[0] != key:
        calls = [
            (machine.prepare(function.times(len(gang)), _joined(rows, gang), run, gang), gang)
            for gang in _gangs(launch, rows)
        ]
        known = run.bucket.calls[run.stage] = key, calls
    return known[1]


def launch_all(launches: Sequence[Launch], machine: Machine) -> None:
    """Make the calls. Everything is compiled before the first, so a failure writes nothing."""
    ready = []
    for launch in launches:
        rows = list(zip(*launch.operands, strict=True))
        ready.append((launch, rows, _calls(launch, rows, machine)))
    for launch, rows, calls in ready:
        for work in launch.before:
            work()
        results: list[Sequence[Tensor]] = [()] * len(rows)
        for call, gang in calls:
            if len(gang) == 1:
                results[gang[0]] = call(*rows[gang[0]])
                continue
            together = call(*_joined(rows, gang))
            each = len(together) // len(gang)
            for place, at in enumerate(gang if each else ()):
                results[at] = together[place * each : (place + 1) * each]
        launch.results = list(map(list, zip(*results, strict=True)))
        for work in launch.after:
            work()
