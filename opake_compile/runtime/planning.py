"""Sorting a model's leaves into buckets, and putting their stages in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from opake_compile.backends.table import Launch
from opake_compile.compiler.kernels import Layout, Mode
from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError, RuleError
from opake_compile.graph import marks
from opake_compile.graph.sources import Source, Total
from opake_compile.runtime.arguments import Arguments
from opake_compile.runtime.bucket import Bucket
from opake_compile.runtime.exchanges import Exchange, GlobalSum, Output
from opake_compile.runtime.leaves import Leaf, Leaves

StreamDtypes = Mapping[Source, Sequence[torch.dtype | None]]


class _SolverFailed(ConfigurationError, torch.linalg.LinAlgError):  # type: ignore[name-defined, misc]
    """Code that catches torch's own error catches this too."""


@dataclass
class RunStage:
    """An entry of a schedule: one stage over one bucket. It is built when it first has work."""

    bucket: Bucket
    stage: int
    launches: list[Launch] | None = field(default=None, repr=False)

    def __call__(self) -> None:
        if active := self.bucket.active:
            for launch in self.launches or ():
                try:
                    launch(active)
                except torch.linalg.LinAlgError:
                    self._blame(launch)
                    raise

    def _blame(self, launch: Launch) -> None:
        """Find the leaf that a solver failed on. A stage with a solver only reads."""
        bucket = self.bucket
        for i in bucket.active:
            try:
                launch([i])
            except torch.linalg.LinAlgError as error:
                advice = (
                    " If a gradient has a NaN or an infinity, skip_nonfinite=True skips the step."
                )
                raise _SolverFailed(
                    f"A solver in {bucket.program.config.name} failed on "
                    f"{bucket.leaves[i].name!r}, and nothing was changed."
                    f"{'' if bucket.program.graph.taken is not None else advice}\n{error}"
                ) from None


def make_buckets(
    leaves: Leaves,
    programs: Mapping[int, Sequence[Program]],
    sums: Mapping[Program, dict[str, str]],
    dtypes: StreamDtypes,
    mode: Mode,
) -> list[Bucket]:
    """The buckets. What sorts the leaves is the same in every process, so their order is too."""
    members: dict[tuple[Program, Layout, object], list[tuple[int, Leaf]]] = {}
    for index, leaf in enumerate(leaves.items):
        if leaf is None or index not in programs:
            continue
        streams = tuple((source, own[index] or leaf.dtype) for source, own in dtypes.items())
        for program in programs[index]:
            seen = leaf
            if program.graph.needs_whole_leaf:
                seen = leaf._replace(sharding=None, local_shape=leaf.shape, order=None, dense=True)
            if mode == Mode.DIFFERENTIABLE:
                seen = leaf._replace(order=None, dense=True)
            consecutive = seen.sharding is None or seen.sharding.is_consecutive
            order = None if program.follows_memory(seen.shape, seen.order) else seen.order
            shape = seen.local_shape if program.has_blocks and (order or not program.flat) else None
            layout = Layout(order, streams, consecutive, shape)
            key = (program, layout, (seen.device, seen.sharding, seen.dense))
            members.setdefault(key, []).append((index, seen))

    arguments: dict[torch.device, Arguments] = {}
    buckets = []
    for (program, layout, _), items in members.items():
        indices, own = map(list, zip(*items, strict=True))
        shared = arguments.setdefault(own[0].device, Arguments(own[0].device))
        buckets.append(Bucket(indices, own, program, layout, mode, shared, sums[program]))
    return buckets


def _sums_among(nodes: Sequence[Node], names: Mapping[str, str]) -> list[str]:
    return [names[str(n.kwargs["name"])] for n in nodes if n.target is marks.global_sum]


def order_reads(
    buckets: Sequence[Bucket], mode: Mode
) -> tuple[list[RunStage | Exchange], dict[str, GlobalSum]]:
    """The stages that read, in rounds with an exchange after each; and the global sums."""
    totals = {name: GlobalSum() for bucket in buckets for name in bucket.parts.values()}
    for bucket in buckets:
        for source in bucket.columns:
            if isinstance(source, Total):
                totals[bucket.sums[source.name]].readers.append((bucket, source.name))
    entries: list[RunStage | Exchange] = []
    waiting = {b: 0 for b in buckets if len(b.tables) > 1}
    open_ = dict(totals)
    while waiting:
        exchange, before = Exchange(mode, buckets[0].program.target.group), len(entries)
        for bucket, i in list(waiting.items()):
            stage = bucket.program.stages[i]
            if not open_.keys().isdisjoint(_sums_among(stage.inputs, bucket.sums)):
                continue
            entries.append(RunStage(bucket, i))
            for output in (Output(bucket, i, node) for node in stage.outputs):
                if output.node.target is marks.global_sum:
                    parts = totals[bucket.parts[str(output.node.kwargs["name"])]].parts
                    parts.setdefault((output.groups, bucket.leaf.device), []).append(output)
                elif output.node.target is marks.shard_sum:
                    exchange.shard_sums.append(output)
                elif output.node.target in marks.MEANS and exchange.group is not None:
                    exchange.means.append(output)
            waiting[bucket] += 1
            if i + 2 == len(bucket.tables):
                del waiting[bucket]
        if len(entries) == before:
            raise RuleError("The global sums of the rule's branches wait for each other.")
        unfinished = {
            name
            for bucket, i in waiting.items()
            for stage in bucket.program.stages[i:]
            for name in _sums_among(stage.outputs, bucket.parts)
        }
        exchange.totals = [open_.pop(name) for name in list(open_) if name not in unfinished]
        entries.append(exchange)
    return entries, totals
