"""Leaves that step together: they share a program, a device and a layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from opake_compile.backends.noise import leaf_number
from opake_compile.backends.table import Column, NoisePlace, Table
from opake_compile.compiler.kernels import Kernel, Layout, Mode, Operand
from opake_compile.compiler.program import Program
from opake_compile.graph.sources import PARAM, OldState, Source, is_like_the_gradient
from opake_compile.graph.spec import Spec
from opake_compile.runtime.arguments import Arguments
from opake_compile.runtime.leaves import Leaf

Pick = Callable[[Sequence[Any]], Sequence[Any]]


def picker(indices: Sequence[int]) -> Pick:
    """A function that gives the entries of a list at these places, which are in rising order."""
    if not indices or indices[-1] - indices[0] == len(indices) - 1:
        return operator.itemgetter(slice(indices[0], indices[-1] + 1) if indices else slice(0))
    return operator.itemgetter(*indices)


class Bucket:
    """What is planned for them. It holds no tensor.

    Attributes:
        indices: The places of its leaves in the model.
        starts: For each leaf, the place in it of this process's first element.
        tables: One for each stage.
        columns: The operands of all of them. Those that each step brings come first.
    """

    def __init__(
        self,
        indices: list[int],
        leaves: list[Leaf],
        program: Program,
        layout: Layout,
        mode: Mode,
        arguments: Arguments,
    ) -> None:
        self.indices, self.leaves, self.leaf, self.program = indices, leaves, leaves[0], program
        self.mode, self.arguments, self.vmap_shape = mode, arguments, program.target.vmap_shape
        self.elements = [math.prod(leaf.shape) for leaf in leaves]
        kernels = [
            Kernel(program, stage, layout, mode, self.leaf.device) for stage in program.stages
        ]
        self.operands: dict[Source, Operand] = {}
        self.specs: dict[Source, Spec] = {}
        for kernel in kernels:
            for (source, spec), operand in zip(kernel.bindings, kernel.operands, strict=True):
                self.operands[source], self.specs[source] = operand, spec
        self.given = [source for source in self.operands if _is_brought(source)]
        self.columns = {
            source: Column(arguments.reserve(len(leaves)))
            for source in dict.fromkeys([*self.given, *self.operands])
        }
        self.flags = Column(arguments.reserve(len(leaves)))
        is_counted = layout.consecutive and (program.draws or program.rounds)
        self.starts = [_start(leaf) if is_counted else 0 for leaf in leaves]
        self.noise = [
            NoisePlace(leaf_number(leaf.name), program.target.rank or 0, start)
            for leaf, start in zip(leaves, self.starts, strict=True)
            if program.draws
        ]
        self.tables = [
            Table(
                kernel,
                [kernel.sizes(leaf.local_shape) for leaf in leaves],
                [self.columns[binding.source] for binding in kernel.bindings],
                self.flags,
                self.leaf.device,
                self.noise,
                {at: x.order for at, x in enumerate(leaves) if x.order and not layout.order},
            )
            for kernel in kernels
        ]

    def rows(self, stage: int) -> list[int]:
        """How many rows each leaf has in a stage's table."""
        table = self.tables[stage]
        return [len(table.kernel.chunks(sizes)) for sizes in table.sizes]


def _is_brought(source: Source) -> bool:
    return source is PARAM or isinstance(source, OldState) or is_like_the_gradient(source)


def _start(leaf: Leaf) -> int:
    """The place in the whole leaf of this process's first element."""
    if leaf.sharding is None or not leaf.sharding.axes or 0 in leaf.local_shape:
        return 0
    return int(leaf.sharding.index(leaf.shape)[0].flatten()[0]) * math.prod(leaf.shape[1:])
