"""Sorting a model's leaves into buckets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opake_compile.compiler.kernels import Mode
from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError
from opake_compile.graph.source import rule_error
from opake_compile.passes.paired_stream import DROP_IT
from opake_compile.runtime.buckets import Bucket, PackedBucket
from opake_compile.runtime.leaves import Leaf, Leaves
from opake_compile.runtime.machine import Machine
from opake_compile.tracing.recipe import Hypers, Recipe

PACK_BELOW = {"cpu": 1 << 15, "gpu": 1 << 17}
"""A leaf with fewer elements costs less to copy than to call a kernel for."""

PACK_CHEAP_CALLS_BELOW = 1 << 10
"""The same for a compiled elementwise rule on a CPU, whose call takes a few microseconds."""

MOST_PACKED = {"cpu": 1 << 20, "gpu": 1 << 24}
"""The elements in a packed bucket. On a CPU, what was packed should still be in the cache."""


class Plan:
    """The buckets for a model. It holds while the leaves and the rule's branches stay the same.

    Sizes are those of whole leaves, so that every process makes the same plan.

    Attributes:
        whole: Sharded leaves whose rule needs them whole, with their programs.
    """

    def __init__(
        self,
        recipe: Recipe,
        leaves: Leaves,
        program_for: Callable[[Leaf], Program],
        mode: Mode,
        machine: Machine,
    ) -> None:
        self.leaves, self.mode = leaves, mode
        self.whole: dict[int, Program] = {}
        self.empty: list[int] = []
        self.scratch: dict[Any, torch.Tensor] = {}
        self.secret: bytes | None = None
        self.steps_taken = 0
        members: dict[Any, list[tuple[int, Leaf]]] = {}
        for index, leaf in enumerate(leaves.items):
            if leaf is None:
                continue
            if 0 in leaf.shape:
                self.empty.append(index)
                continue
            program = program_for(leaf)
            if program.graph.needs_whole_leaf:
                self.whole[index] = program
                leaf = leaf._replace(sharding=None, local_shape=leaf.shape, order=None)
            # Noise is drawn, and a message is sent, for one piece at a time.
            sends = program.draws or recipe.options.process_group is not None
            is_cheap = machine.compiled and program.flat and not sends and leaf.device_kind == "cpu"
            limit = PACK_CHEAP_CALLS_BELOW if is_cheap else PACK_BELOW[leaf.device_kind]
            packed = math.prod(leaf.shape) < limit and mode != Mode.DIFFERENTIABLE
            shape = leaf.shape if program.reads_sizes or (packed and not program.flat) else None
            alone = index if sends or mode == Mode.DIFFERENTIABLE else None
            layout = None if packed else (leaf.order, alone)
            key = (program, packed, leaf.group, leaf.device, leaf.sharding, shape, layout)
            members.setdefault(key, []).append((index, leaf))

        self.buckets: list[Bucket] = []
        for (program, packed, *_), items in members.items():
            for chunk in _chunks(items) if packed else [items]:
                indices, parts = map(list, zip(*chunk, strict=True))
                device, workers = machine.place(parts[0].device), recipe.options.workers
                kind = PackedBucket if packed else Bucket
                self.buckets.append(kind(indices, parts, program, mode, workers, device))
        self._checks = {
            (b.program, b.leaf.group, b.leaf.shape if b.program.reads_sizes else ())
            for b in self.buckets
        }
        self.programs = list(dict.fromkeys(bucket.program for bucket in self.buckets))
        self.slots = list(dict.fromkeys(name for p in self.programs for name in p.slots))
        self._refuse_what_cannot_run(recipe)

    def holds(self, hypers: Sequence[Hypers]) -> bool:
        """Whether every leaf's rule would take the same branches with these numbers."""
        return all(program.holds(hypers[group], shape) for program, group, shape in self._checks)

    def _refuse_what_cannot_run(self, recipe: Recipe) -> None:
        for program in self.programs:
            if program.target.paired and not any("pair" in p.graph.honoured for p in self.programs):
                raise ConfigurationError(
                    f"{recipe.name} has no second moment that takes a paired stream. {DROP_IT}"
                )
            if not program.target.has_params and ("param", None) in program.sources:
                raise ConfigurationError(f"{recipe.name} uses the parameters. Pass params=.")
        if self.leaves.sharded and recipe.options.worker_count is not None:
            raise ConfigurationError(
                "workers and process_group need each worker to hold whole parameters, not DTensors."
            )
        own = [{k: v for k, v in p.sums.items() if k.startswith("sum")} for p in self.programs]
        for first, second in itertools.combinations(own, 2):
            for name in first.keys() & second.keys():
                if first[name] != second[name] and len(first) != len(second):
                    raise rule_error(
                        "Leaves that take different branches meet in a global sum by the order of "
                        "the calls, and here the branches make different numbers of calls. Make "
                        "the same calls in each, or move them out of the branches.",
                        first[name],
                    )


def _chunks(items: list[tuple[int, Leaf]]) -> list[list[tuple[int, Leaf]]]:
    chunks: list[list[tuple[int, Leaf]]] = []
    room = 0
    for index, leaf in items:
        if math.prod(leaf.shape) > room:
            chunks.append([])
            room = MOST_PACKED[leaf.device_kind]
        chunks[-1].append((index, leaf))
        room -= math.prod(leaf.shape)
    return chunks
