"""What a schedule does in one step, read off its entries. Nothing is built or run."""

from __future__ import annotations

import math

from opake_compile.backends.chain import Chain
from opake_compile.backends.table import Table
from opake_compile.report.contents import Cost, KernelInfo
from opake_compile.runtime import whole_leaves
from opake_compile.runtime.bucket import Bucket
from opake_compile.runtime.exchanges import Exchange
from opake_compile.runtime.schedule import Schedule
from opake_compile.runtime.state import shaped


class Survey:
    """The kernels and the cost of a schedule.

    Attributes:
        kernels: By their source.
        used_by: The names of each bucket's kernels.
    """

    def __init__(self, schedule: Schedule, chain: Chain) -> None:
        self.chain = chain
        self.kernels: dict[str, KernelInfo] = {}
        self.used_by: dict[Bucket, dict[str, None]] = {bucket: {} for bucket in schedule.buckets}
        moved = 0
        for entry in schedule.stages:
            bucket = entry.operands.bucket
            table = bucket.tables[entry.stage]
            moved += _bytes_moved(table)
            for language, source, calls, launches in chain.listings(table):
                name = f"kernel {len(self.kernels) + 1}: {table.kernel.name}"
                kernel = self.kernels.setdefault(source, KernelInfo(name, language, source))
                kernel.calls += calls
                kernel.launches += launches
                self.used_by[bucket][kernel.name] = None
        exchanges = [entry for entry in schedule.reads if isinstance(entry, Exchange)]
        self.cost = Cost(
            _state_bytes(schedule),
            moved,
            len(self.kernels),
            sum(k.launches for k in self.kernels.values()) + sum(e.launches for e in exchanges),
            sum(entry.collectives for entry in exchanges) + whole_leaves.collectives(schedule),
            len(schedule.arguments),
        )


def _bytes_moved(table: Table) -> int:
    """Of the leaves' own tensors. Numbers from the host, sums and noise are left out."""
    kernel = table.kernel
    uses = [
        kernel.operands[at]
        for at in (*range(kernel.inputs), *kernel.destinations)
        if kernel.bindings[at].source[0] not in ("scalars", "integers", "place", "total", "part")
        and not kernel.operands[at].drawn
    ]
    return sum(math.prod(o.shape(sizes)) * o.dtype.itemsize for o in uses for sizes in table.sizes)


def _state_bytes(schedule: Schedule) -> int:
    sizes = {
        (index, name): math.prod(shaped(leaf, slot.spec, bucket.workers)[0]) * slot.dtype.itemsize
        for bucket in schedule.buckets
        for index in bucket.indices
        for name, slot in bucket.program.slots.items()
        if (leaf := schedule.leaves.items[index]) and not slot.spec.host
    }
    return sum(sizes.values())
