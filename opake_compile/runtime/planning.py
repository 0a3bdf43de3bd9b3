"""Sorting a model's leaves into buckets, and putting their stages in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from opake_compile.backends.table import Launch
from opake_compile.compiler.kernels import Layout, Mode
from opake_compile.compiler.program import Program
from opake_compile.errors import RuleError
from opake_compile.graph import marks
from opake_compile.graph.host import Source
from opake_compile.runtime.arguments import Arguments
from opake_compile.runtime.bucket import Bucket
from opake_compile.runtime.exchanges import Exchange, Output, Total
from opake_compile.runtime.leaves import Leaf, Leaves
from opake_compile.runtime.operands import Operands
from opake_compile.tracing.recipe import Options

StreamDtypes = Mapping[Source, Sequence[torch.dtype | None]]


@dataclass
class RunStage:
    """An entry of a schedule: one stage over one bucket. It is built when it first has work."""

    operands: Operands
    stage: int
    launches: list[Launch] | None = field(default=None, repr=False)

    def __call__(self) -> None:
        if active := self.operands.active:
            for launch in self.launches or ():
                launch(active)


def make_buckets(
    leaves: Leaves,
    programs_for: Callable[[Leaf], Sequence[Program]],
    dtypes: StreamDtypes,
    mode: Mode,
    options: Options,
) -> list[Bucket]:
    """The buckets. What sorts the leaves is the same in every process, so their order is too."""
    members: dict[tuple[Program, Layout, object], list[tuple[int, Leaf]]] = {}
    for index, leaf in enumerate(leaves.items):
        if leaf is None or 0 in leaf.shape:
            continue
        streams = tuple((source, own[index] or leaf.dtype) for source, own in dtypes.items())
        for program in programs_for(leaf):
            seen = leaf
            if program.graph.needs_whole_leaf:
                seen = leaf._replace(sharding=None, local_shape=leaf.shape, order=None, dense=True)
            if mode == Mode.DIFFERENTIABLE:
                seen = leaf._replace(order=None, dense=True)
            consecutive = seen.sharding is None or seen.sharding.is_consecutive
            order = seen.order if not program.flat or program.draws else None
            layout = Layout(order, options.workers, streams, consecutive)
            key = (program, layout, (seen.device, seen.sharding, seen.dense))
            members.setdefault(key, []).append((index, seen))

    worker = 0 if options.process_group is None else dist.get_rank(options.process_group)
    arguments: dict[torch.device, Arguments] = {}
    buckets = []
    for (program, layout, _), items in members.items():
        indices, own = map(list, zip(*items, strict=True))
        shared = arguments.setdefault(own[0].device, Arguments(own[0].device))
        buckets.append(Bucket(indices, own, program, layout, mode, shared, worker))
    return buckets


def order_reads(
    buckets: Sequence[Operands], mode: Mode, options: Options
) -> tuple[list[RunStage | Exchange], dict[str, Total]]:
    """The stages that read, in rounds with an exchange after each; and the global sums."""
    totals = {name: Total(name) for b in buckets for name in b.bucket.program.sums}
    for operands in buckets:
        for role, name in operands.bucket.columns:
            if role == "total":
                totals[name].readers.append(operands)
    entries: list[RunStage | Exchange] = []
    waiting = {b: 0 for b in buckets if len(b.bucket.tables) > 1}
    open_ = dict(totals)
    while waiting:
        exchange, before = Exchange(mode, options.process_group), len(entries)
        for operands, at in list(waiting.items()):
            bucket, stage = operands.bucket, operands.bucket.program.stages[at]
            if any(
                n.target is marks.global_sum and n.kwargs["name"] in open_ for n in stage.inputs
            ):
                continue
            entries.append(RunStage(operands, at))
            for output in (Output(operands, at, node) for node in stage.outputs):
                if output.node.target is marks.global_sum:
                    parts = totals[str(output.node.kwargs["name"])].parts
                    parts.setdefault((output.groups, bucket.leaf.device), []).append(output)
                elif output.node.target is marks.shard_sum:
                    exchange.shard_sums.append(output)
                elif output.node.target is marks.worker_mean and exchange.workers is not None:
                    exchange.means.append(output)
            waiting[operands] += 1
            if at + 2 == len(bucket.tables):
                del waiting[operands]
        if len(entries) == before:
            raise RuleError("The global sums of the rule's branches wait for each other.")
        unfinished = {
            node.kwargs["name"]
            for operands, at in waiting.items()
            for stage in operands.bucket.program.stages[at:]
            for node in stage.outputs
            if node.target is marks.global_sum
        }
        exchange.totals = [open_.pop(name) for name in list(open_) if name not in unfinished]
        entries.append(exchange)
    return entries, totals
