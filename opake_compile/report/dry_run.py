"""The real step, run on meta tensors and a machine that only keeps count."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opake_compile.compiler.kernels import Mode
from opake_compile.compiler.lowering import Function, can_compile
from opake_compile.fronts.foreign import bases_of
from opake_compile.graph import marks
from opake_compile.graph.spec import spec_of
from opake_compile.report.contents import KernelInfo
from opake_compile.runtime.engine import Engine
from opake_compile.runtime.leaves import Leaves
from opake_compile.runtime.machine import Call, Machine
from opake_compile.runtime.memory import Memory
from opake_compile.runtime.plan import Plan
from opake_compile.runtime.runs import Run
from opake_compile.runtime.sharding import local
from opake_compile.runtime.step import GRAD, PARAM, Inputs
from opake_compile.tracing.recipe import Hypers, Recipe

_META = torch.device("meta")


class Counter(Machine):
    """Writes each kernel's source, and runs none."""

    def __init__(self, compiled: bool) -> None:
        super().__init__(compiled)
        self.kernels: dict[Any, KernelInfo] = {}
        self.used_by: dict[Any, dict[str, None]] = collections.defaultdict(dict)
        self.bytes_moved = self.collectives = self.uploads = 0

    def place(self, device: torch.device) -> torch.device:
        return _META

    def upload(self, data: np.ndarray, device: torch.device) -> Tensor:
        self.uploads += 1
        return torch.empty(len(data), dtype=torch.uint8, device=device)

    def all_reduce(self, tensor: Tensor, group: Any) -> None:
        self.collectives += 1

    def prepare(
        self, function: Function, operands: Sequence[Tensor], run: Run, rows: list[int]
    ) -> Call:
        bucket, device = run.bucket, run.bucket.leaf.device
        stage, _, destinations = bucket.kernels[run.stage]
        language, source = "Python", stage.module.code.strip()
        if self.compiled and can_compile(device.type) and not any(0 in t.shape for t in operands):
            language = "C++" if device.type == "cpu" else "Triton"
            source = function.bind(operands, device, source_only=True).lowered.source
        name = f"kernel {len(self.kernels) + 1}: {function.name}"
        kernel = self.kernels.setdefault(source, KernelInfo(name, language, source))
        self.used_by[bucket][kernel.name] = None
        kernel.calls += 1
        started = re.findall(r"\.run\(|extern_kernels\.\w+\(|= torch\.ops\.aten\.\w+\.", source)
        kernel.launches += len(started) if language == "Triton" else 1

        def result(node: Any, row: int) -> Tensor:
            kind = spec_of(node)
            if node.target is marks.global_sum:
                return torch.empty(bucket.lead(kind), dtype=kind.dtype, device=_META)
            shape = bucket.templates(kind)[row].shape
            return torch.empty(shape, dtype=kind.dtype, device=_META)

        results = [] if stage.writes else [result(n, row) for row in rows for n in stage.outputs]
        width = len(operands) // len(rows)
        touched = [*range(1, 1 + len(stage.inputs)), *destinations]
        moved = [operands[start + at] for start in range(0, len(operands), width) for at in touched]
        self.bytes_moved += sum(tensor.nbytes for tensor in [*moved, *results])
        return lambda *_: results


def dry_run(
    recipe: Recipe, leaves: Leaves, hypers: list[Hypers], mode: Mode
) -> tuple[Plan, Counter, int]:
    """The plan, what one step of it does, and the bytes of state that this process holds."""
    counter, workers = Counter(recipe.options.backend == "inductor"), recipe.options.workers

    def stand_ins(lead: tuple[int, ...]) -> list[Any]:
        result: list[Any] = []
        for leaf in leaves.items:
            part = leaf and torch.empty((*lead, *leaf.local_shape), dtype=leaf.dtype, device=_META)
            result.append(leaf.sharding.wrap(part, leaf.shape) if leaf and leaf.sharding else part)  # type: ignore[arg-type]
        return result

    grads, count = stand_ins(() if workers is None else (workers,)), len(leaves.items)
    inputs = Inputs({GRAD: grads, PARAM: stand_ins(())}, [1.0] * count, hypers)
    engine, memory = Engine(recipe, counter), Memory({"step": [0] * count})
    plan = engine.plan(leaves, inputs, mode)
    plan.secret = b""  # agreed on once, and not at each step
    inputs.tensors.update({("foreign", name): list(grads) for name in bases_of(plan.programs)})
    engine.step(plan, inputs, memory)
    state = [value for column in memory.columns.values() for value in column]
    return plan, counter, sum(local(t).nbytes for t in state if isinstance(t, Tensor))
