"""Kernel calls that are ready to be made, and joining them so that a GPU sees few."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from opake_compile.compiler.kernels import Kernel, Packing
from opake_compile.runtime.machine import Machine
from opake_compile.runtime.runs import Run

GANGS = (8, 4, 2, 1)
"""How many buckets share a launch on a GPU. Each of these sizes is compiled once."""


@dataclass(eq=False)
class Launch:
    """One stage of one run.

    Attributes:
        before: Work that fills an operand, put off so that the memory can be shared.
        after: Work that copies a written operand to where it belongs.
    """

    run: Run
    kernel: Kernel
    operands: list[Tensor] = field(default_factory=list)
    before: list[Callable[[], Any]] = field(default_factory=list)
    after: list[Callable[[], Any]] = field(default_factory=list)
    results: Sequence[Tensor] = ()


def _gangs(launches: Sequence[Launch]) -> list[list[Launch]]:
    gangs: list[list[Launch]] = []
    alike: dict[Any, list[Launch]] = {}
    for launch in launches:
        bucket, operands = launch.run.bucket, launch.operands
        if bucket.leaf.device.type == "cpu" or bucket.packing != Packing.FLAT or launch.before:
            gangs.append([launch])
            continue
        length = max(operand.numel() for operand in operands[1:])
        if length % 16 or not 0 < length < 2**31:  # these have kernels of their own
            gangs.append([launch])
            continue
        key = (launch.kernel.function, bucket.leaf.device, *[t.dtype for t in operands])
        alike.setdefault(key, []).append(launch)
    for rest in alike.values():
        for size in GANGS:
            while len(rest) >= size:
                gangs.append(rest[:size])
                del rest[:size]
    return gangs


def launch_all(launches: Sequence[Launch], machine: Machine) -> None:
    """Make the calls. Everything is compiled before the first, so a failure writes nothing."""
    ready = []
    for gang in _gangs(launches):
        operands = [operand for launch in gang for operand in launch.operands]
        function = gang[0].kernel.function.times(len(gang))
        call = machine.prepare(function, operands, [launch.run for launch in gang])
        ready.append((gang, call, operands))
    for gang, call, operands in ready:
        for work in gang[0].before:
            work()
        results = call(*operands)
        each = len(results) // len(gang)
        for at, launch in enumerate(gang):
            launch.results = results[at * each : (at + 1) * each]
            for work in launch.after:
                work()
