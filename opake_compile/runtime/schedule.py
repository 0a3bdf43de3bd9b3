"""A step as a list that is planned once: the stages that read, exchanges, and the writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opake_compile import _torch
from opake_compile.backends import per_leaf
from opake_compile.backends.chain import Chain
from opake_compile.compiler.kernels import Mode
from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError, RuleError
from opake_compile.graph.host import Number
from opake_compile.graph.sources import GRAD, PARAM, Elements, Source, Stream
from opake_compile.graph.spec import Shape
from opake_compile.runtime import overlap
from opake_compile.runtime.hyperparameters import Hyperparameters
from opake_compile.runtime.inputs import Inputs
from opake_compile.runtime.leaves import Leaf, Leaves
from opake_compile.runtime.meeting import shared_names
from opake_compile.runtime.operands import Operands
from opake_compile.runtime.planning import RunStage, StreamDtypes, make_buckets, order_reads
from opake_compile.runtime.scalars import settings
from opake_compile.runtime.state import ModelNumber
from opake_compile.tracing.options import NOISE_UNDER_VMAP


class Schedule:
    """What a step does. It holds while the leaves and the rule's branches stay the same.

    Attributes:
        reads: The entries that change nothing. A step that fails among them has not happened.
        writes: The entries after those.
        whole: Sharded leaves whose rule needs them whole, with their programs.
        slots: The names of all the state.
        draws: The streams of noise.
        sums: For each program, from its names for the global sums to those in `totals`.
        counts: For each global mean, the number of elements that went into it at the last step.
    """

    def __init__(
        self,
        leaves: Leaves,
        programs_for: Callable[[Leaf], Sequence[Program]],
        dtypes: StreamDtypes,
        mode: Mode,
        vmap_shape: Shape,
    ) -> None:
        self.leaves, self.mode, self._vmap_shape = leaves, mode, vmap_shape
        self.buckets = make_buckets(leaves, programs_for, dtypes, mode)
        self.programs = list(dict.fromkeys(bucket.program for bucket in self.buckets))
        self.slots = list(dict.fromkeys(name for p in self.programs for name in p.slots))
        self.draws = list(dict.fromkeys(stream for p in self.programs for stream in p.draws))
        self.has_bases = any(program.graph.foreign for program in self.programs)
        self.whole = {
            index: bucket.program
            for bucket in self.buckets
            for index in bucket.indices * bucket.program.graph.needs_whole_leaf
        }
        self.arguments = list(dict.fromkeys(bucket.arguments for bucket in self.buckets))
        self.sums = shared_names(self.programs)
        self._operands = [Operands(bucket, self.sums[bucket.program]) for bucket in self.buckets]
        self._share_model_state()
        self._has_branches = any(program.answers for program in self.programs)
        self.reads, self.totals = order_reads(self._operands, mode)
        self.writes = [RunStage(b, len(b.bucket.tables) - 1) for b in self._operands]
        self.stages = [entry for entry in (*self.reads, *self.writes) if type(entry) is RunStage]
        self.counts: dict[str, int] = {}
        self._empty = [at for at, leaf in enumerate(leaves.items) if leaf and 0 in leaf.shape]
        self._everyone = sum(leaf is not None for leaf in leaves.items)
        self._on_a_gpu = any(arguments.device.type == "cuda" for arguments in self.arguments)
        self._unbuilt: list[RunStage] | None = None
        self._overlaps: overlap.Overlaps | None = None
        self._moved = False
        self._agreed: Hyperparameters | None = None

    def _share_model_state(self) -> None:
        """Groups with the same rule share it, whatever their arguments and wrappers."""
        holders: dict[Any, list[tuple[str, Operands]]] = {}
        for operands in self._operands:
            for name, slot in operands.bucket.program.slots.items():
                if slot.shared:
                    holders.setdefault(slot.identity or name, []).append((name, operands))
        for members in holders.values():
            leaves: dict[str, set[int]] = {}
            for name, operands in members:
                leaves.setdefault(name, set()).update(operands.bucket.indices)
            number = ModelNumber({name: sorted(indices) for name, indices in leaves.items()})
            for name, operands in members:
                operands.scalars.model[name] = number

    def _check_branches(self, inputs: Inputs) -> None:
        """A branch that no early step takes was passed over if it could not be traced."""
        taken = {index for operands in self._active for index in operands.indices}
        for index, grad in enumerate(inputs.tensors[GRAD]):
            if grad is not None and index not in taken and index not in self._empty:
                raise RuleError(
                    f"At step {inputs.state.columns['step'][index] + 1} of "
                    f"{self.leaves.names[index]!r}, the rule's tests of the step lead to code that "
                    "raises an error. To see it, make those tests come out so at the first step."
                )

    def unused(self) -> dict[str | Stream, str]:
        """What no program has a use for, with what to say of it."""
        each = [program.graph.unused for program in self.programs]
        return {
            k: v for own in each[:1] for k, v in own.items() if all(k in other for other in each)
        }

    def holds(self, hypers: Hyperparameters) -> bool:
        """Whether every leaf's rule would take the same branches with these numbers."""
        if hypers is not self._agreed:
            for bucket in self.buckets:
                sources = bucket.program.guards.sources
                if not bucket.program.agrees(settings(bucket, sources, hypers.readable, tuple)):
                    return False
            self._agreed = hypers
        return True

    def _open(self, inputs: Inputs) -> None:
        """Make what the first step needs and `explain` does not."""
        if self.mode == Mode.IN_PLACE:
            overlap.check_slices(self.leaves.items, inputs.tensors[PARAM])
        with torch.inference_mode(False):
            for arguments in self.arguments:
                arguments.allocate(self.mode != Mode.DIFFERENTIABLE)
            for operands in self._operands:
                operands.open()
            for total in self.totals.values() if self.mode != Mode.DIFFERENTIABLE else ():
                total.open()
        if self.mode in (Mode.IN_PLACE, Mode.REUSE_STATE):
            if all(arguments.device.type != "meta" for arguments in self.arguments):
                self._overlaps = overlap.Overlaps(self._operands)
        self._unbuilt = list(self.stages)

    def _build(self, chain: Chain) -> None:
        for entry in self._unbuilt or ():
            bucket = entry.operands.bucket
            if entry.operands.active and entry.launches is None:
                table = bucket.tables[entry.stage]
                if self.mode == Mode.DIFFERENTIABLE:
                    entry.launches = [per_leaf.differentiable(table)]
                else:
                    with torch.inference_mode(False):
                        entry.launches = chain.launches(table, bucket.arguments.tensor)
        self._unbuilt = [entry for entry in self._unbuilt or () if entry.launches is None]

    def read(self, inputs: Inputs, chain: Chain) -> None:
        """Refresh the addresses and scalars, and run all that changes nothing."""
        if self._on_a_gpu and torch.cuda.is_current_stream_capturing():
            raise ConfigurationError(
                "A step cannot be captured in a CUDA graph: its scalars, addresses and keys come "
                "from the host, and a replay would use this step's for ever. Step outside it."
            )
        if self.draws and _torch.in_vmap():
            raise ConfigurationError(NOISE_UNDER_VMAP)
        if self._unbuilt is None:
            self._open(inputs)
        for name in self.slots:
            inputs.state.column(name)
        everyone = sum([grad is not None for grad in inputs.tensors[GRAD]]) == self._everyone
        for operands in self._operands:
            operands.select(inputs, everyone)
        self._active = active = [operands for operands in self._operands if operands.active]
        if self._has_branches:
            self._check_branches(inputs)
        for operands in active:
            self._moved |= operands.load(inputs)
        if self._moved and self._overlaps and active and self._overlaps.separate(active, inputs):
            for operands in active:
                operands.load(inputs)
        self._moved = False
        if self._unbuilt:
            self._build(chain)

        counts: dict[str, int] = {}
        self.counts = counts
        for operands in active if self.totals else ():
            for name in operands.parts.values():
                counts[name] = counts.get(name, 0) + operands.elements
        for operands in active:
            own: dict[Source, Number] = {
                Elements(k): counts[name] for k, name in operands.sums.items()
            }
            operands.prepare(inputs, inputs.numbers | own)
        for arguments in self.arguments:
            arguments.upload()
        for operands in active:
            operands.scalars.join_on_device(operands.active)
        for total in self.totals.values():
            total.follow(empty=True) if self.mode == Mode.DIFFERENTIABLE else total.clear()
        for entry in self.reads:
            entry()
        for operands in active:
            if operands.bucket.program.late is not None:
                operands.scalars.finish(
                    {k: self.totals[n].tensor for k, n in operands.sums.items()}
                )

    def write(self, inputs: Inputs) -> list[Any]:
        """Finish the step, and give each leaf's update unless it is in place."""
        grads = inputs.tensors[GRAD]
        updates: list[Any] = [None] * len(grads)
        for entry in self.writes:
            entry()
        advanced: set[ModelNumber] = set()
        for operands in self._active:
            operands.commit(inputs, updates, advanced)
        for index in self._empty:
            if (grad := grads[index]) is not None and (leaf := self.leaves.items[index]):
                inputs.state.put("step", [index], [inputs.state.columns["step"][index] + 1])
                updates[index] = torch.zeros_like(
                    grad[0] if self._vmap_shape else grad, dtype=leaf.dtype
                )
        return updates

    def release(self) -> None:
        """Let go of the step's tensors."""
        for operands in self._operands:
            operands.release()
