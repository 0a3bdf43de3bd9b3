"""What a schedule does in each kind of step, read off its entries. Nothing is built or run."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from opake_compile.backends.inductor import Assignment
from opake_compile.backends.selector import BackendSelector
from opake_compile.backends.table import KernelListing, Table
from opake_compile.compiler.program import Program
from opake_compile.graph.sources import INTEGERS, PLACE, SCALARS, Part, Total
from opake_compile.report import pointers
from opake_compile.report.contents import Cost, KernelInfo, and_more, plural
from opake_compile.report.graphs import Graph
from opake_compile.report.state_size import state_bytes
from opake_compile.report.steps import StepKind
from opake_compile.runtime import whole_leaves
from opake_compile.runtime.bucket import Bucket
from opake_compile.runtime.exchanges import Exchange
from opake_compile.runtime.schedule import Schedule


class _KernelUse(NamedTuple):
    """Some leaves of a bucket, and the code that runs one stage for them.

    Attributes:
        each: It is called for each leaf, and not once for the table.
    """

    bucket: Bucket
    stage: int
    places: set[int]
    listing: KernelListing
    each: bool
    key: pointers.Key


class Survey:
    """The kernels and the costs of a schedule.

    Attributes:
        kernels: By their source.
        used_by: The names of each bucket's kernels.
        costs: One for each kind of step.
    """

    def __init__(
        self,
        schedule: Schedule,
        backends: BackendSelector,
        kinds: list[StepKind],
        graphs: Mapping[Program, Graph],
        names: list[str],
    ) -> None:
        self.backends, self._schedule, self._names = backends, schedule, names
        self._uses = [
            use
            for entry in schedule.stages
            for use in self._uses_of(entry.bucket, entry.stage, graphs)
        ]
        by_source: dict[str, list[_KernelUse]] = {}
        for use in self._uses:
            by_source.setdefault(use.listing.source, []).append(use)
        self.kernels = {
            source: self._kernel(number, uses)
            for number, (source, uses) in enumerate(by_source.items(), 1)
        }
        self.used_by: dict[Bucket, dict[str, None]] = {bucket: {} for bucket in schedule.buckets}
        for use in self._uses:
            self.used_by[use.bucket][self.kernels[use.listing.source].name] = None
        self._state_bytes = state_bytes(
            {
                index: (leaf, bucket.program)
                for bucket in schedule.buckets
                for index in bucket.indices
                if (leaf := schedule.leaves.items[index])
            }.values()
        )
        self.costs = list(map(self._cost, kinds))

    def _uses_of(
        self, bucket: Bucket, stage: int, graphs: Mapping[Program, Graph]
    ) -> Iterator[_KernelUse]:
        table, names = bucket.tables[stage], graphs[bucket.program].stages[stage]
        listings = self.backends.listings(table)
        if listings and listings[0].language == "Python":
            key = pointers.key_of(table.kernel, None, names, True)
            yield _KernelUse(bucket, stage, set(range(len(table.sizes))), listings[0], True, key)
            return
        found = Assignment(table)
        served = [(code, {c.leaf for c in chunks}, False) for code, chunks in found.tables.items()]
        served += [(code, set(leaves), True) for code, leaves in found.libraries.items()]
        for listing, (code, places, each) in zip(listings, served, strict=True):
            key = pointers.key_of(table.kernel, code, names, each)
            yield _KernelUse(bucket, stage, places, listing, each, key)

    def _kernel(self, number: int, uses: list[_KernelUse]) -> KernelInfo:
        shapes = {
            self._names[use.bucket.indices[i]]: use.bucket.leaves[i].shape
            for use in uses
            for i in sorted(use.places)
        }
        ordered = sorted(set(shapes.values()), key=lambda shape: (math.prod(shape), shape))
        least, most = ordered[0], ordered[-1]
        sizes = f"of shape {least}" if least == most else f"of shapes {least} to {most}"
        stages = dict.fromkeys(use.bucket.program.title(use.stage) for use in uses)
        # Code that every branch of its leaves runs has no condition worth naming.
        ours = {use.bucket for use in uses}
        indices = {use.bucket.indices[i] for use in uses for i in use.places}
        conditions = dict.fromkeys(use.bucket.program.condition for use in uses)
        is_always = all(b in ours for b in self._schedule.buckets if indices & {*b.indices})
        when = "" if is_always or "" in conditions else f", when {', or '.join(conditions)}"
        name = f"kernel {number}: {' or '.join(stages)}, on {plural(len(shapes), 'leaf')} {sizes}"
        language, source, *_ = uses[0].listing
        kernel = KernelInfo(name + when, language, source, leaves=list(shapes))
        for use in uses:
            pointers.merge(kernel.key, use.key)
        return kernel

    def _cost(self, kind: StepKind) -> Cost:
        schedule, active = self._schedule, kind.active
        calls, launches = collections.Counter[str](), collections.Counter[str]()
        for bucket, _, places, listing, each, _ in self._uses:
            count = len(places & active.get(bucket, set())) if each else bucket in active
            if count:
                calls[listing.source] += count
                launches[listing.source] += count * listing.launches // listing.calls
        for source, kernel in self.kernels.items():
            kernel.calls = max(kernel.calls, calls[source])
            kernel.launches = max(kernel.launches, launches[source])
        exchanges = [
            replace(
                entry,
                shard_sums=[out for out in entry.shard_sums if out.bucket in active],
                means=[out for out in entry.means if out.bucket in active],
            )
            for entry in schedule.reads
            if isinstance(entry, Exchange)
        ]
        return Cost(
            self._state_bytes,
            sum(
                _bytes_moved(table, active[bucket]) for bucket in active for table in bucket.tables
            ),
            len(calls),
            launches.total() + sum(entry.launches for entry in exchanges),
            sum(entry.collectives for entry in exchanges)
            + whole_leaves.collectives(schedule.whole, schedule.leaves),
            len(schedule.arguments),
            condition := self._condition(kind),
            kind.steps if condition else [],
        )

    def _condition(self, kind: StepKind) -> str:
        """Leaves are named if they differ, as groups with their own periods do."""
        leaves: dict[str, list[str]] = {}
        for bucket, places in kind.active.items():
            if bucket.program.condition:
                own = leaves.setdefault(bucket.program.condition, [])
                own += [self._names[bucket.indices[i]] for i in sorted(places)]
        if len(leaves) < 2:
            return "".join(leaves)
        return "; ".join(f"{condition} for {and_more(own)}" for condition, own in leaves.items())


def _bytes_moved(table: Table, places: set[int]) -> int:
    """Of the leaves' own tensors. Numbers from the host, sums and noise are left out."""
    kernel = table.kernel
    uses = [
        kernel.operands[i]
        for i in (*range(kernel.inputs), *kernel.destinations)
        if (source := kernel.bindings[i].source) not in (SCALARS, INTEGERS, PLACE)
        and not isinstance(source, Total | Part)
        and not kernel.operands[i].drawn
    ]
    return sum(math.prod(o.shape(table.sizes[i])) * o.dtype.itemsize for o in uses for i in places)
