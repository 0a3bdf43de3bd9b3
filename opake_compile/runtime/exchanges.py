"""What passes between stages: sums over leaves and shards, and means over workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opake_compile.graph import marks
from opake_compile.graph.spec import spec_of
from opake_compile.runtime.launches import Launch
from opake_compile.runtime.machine import Machine
from opake_compile.runtime.runs import Run


class Exchanges:
    """The exchanges of one step.

    Attributes:
        totals: The global sums that are complete, in float64.
    """

    def __init__(self, machine: Machine, workers: Any) -> None:
        self.machine, self.workers = machine, workers
        self.totals: dict[str, Tensor] = {}
        self._parts: dict[str, dict[Any, list[Tensor]]] = {}
        self._copies: dict[Any, Tensor] = {}

    def total(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A global sum, as an operand."""
        key = (name, device, dtype)
        if key not in self._copies:
            self._copies[key] = self.totals[name].to(device, dtype, copy=True)
        return self._copies[key]

    def allow(self, run: Run) -> bool:
        """Whether the sums that a run's next stage needs are complete."""
        inputs = run.bucket.kernels[run.stage].stage.inputs
        return all(n.kwargs["name"] in self.totals for n in inputs if n.target is marks.global_sum)

    def complete(self, launches: Sequence[Launch], runs: Sequence[Run]) -> list[Run]:
        """Take the results of a round of stages, and give the runs that have more to read."""
        shard_sums = []
        for launch in launches:
            run, sharding = launch.run, launch.run.bucket.leaf.sharding
            run.stage += 1
            for node, pieces in zip(launch.kernel.stage.outputs, launch.results, strict=True):
                details: Any = node.kwargs
                if node.target is marks.global_sum:
                    # Only the axes that are split are added up, so a replica counts once.
                    kind = spec_of(node.all_input_nodes[0])
                    groups = sharding.groups(None if kind.full else kind.axes) if sharding else ()
                    parts = self._parts.setdefault(details["name"], {})
                    parts.setdefault((groups, pieces[0].device, pieces[0].dtype), []).extend(pieces)
                    continue
                run.values[node] = pieces = list(map(Tensor.contiguous, pieces))
                if node.target is marks.shard_sum and sharding:
                    groups = sharding.groups(details["axes"])
                    shard_sums += [(pieces, at, groups) for at in range(len(pieces))]
                elif node.target is marks.worker_mean and self.workers is not None:
                    self.machine.all_reduce(pieces[0], self.workers)
                    pieces[0] /= dist.get_world_size(self.workers)

        waiting = [run for run in runs if run.stage < len(run.bucket.kernels) - 1]
        unfinished = {
            node.kwargs["name"]
            for program, stage in {(run.bucket.program, run.stage) for run in waiting}
            for later in program.stages[stage:]
            for node in later.outputs
            if node.target is marks.global_sum
        }
        sums = [
            (name, torch.stack(values).sum(0, dtype=torch.float64), groups)
            for name in list(self._parts)
            if name not in unfinished
            for (groups, _, _), values in self._parts.pop(name).items()
        ]
        results = self.machine.add_up(
            [(pieces[at], groups) for pieces, at, groups in shard_sums]
            + [(value, groups) for _, value, groups in sums]
        )
        for (pieces, at, _), value in zip(shard_sums, results, strict=False):
            pieces[at] = value
        for (name, _, _), value in zip(sums, results[len(shard_sums) :], strict=True):
            so_far = self.totals.get(name)
            self.totals[name] = value if so_far is None else so_far + value.to(so_far.device)
        return waiting
