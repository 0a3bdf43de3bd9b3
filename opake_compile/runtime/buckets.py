"""Sets of leaves that step together, and how their tensors map to a kernel's operands."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opake_compile import _torch
from opake_compile.compiler.kernels import Mode, Packing, make_kernel
from opake_compile.compiler.program import Program
from opake_compile.graph.spec import Shape, Spec
from opake_compile.runtime.allocation import Pool
from opake_compile.runtime.leaves import Leaf

Pieces = list[Tensor]
"""One value for a whole bucket: a contiguous tensor for each call of its kernel."""


class Bucket:
    """Leaves that share a program, a group, a device and a layout. Each is used where it lies.

    The work in Python is done once for the bucket, so a leaf costs little more than its call.

    Attributes:
        indices: The places of its leaves in the model.
        pick: Takes a list with an entry for each leaf of the model, and gives those of its own.
        device: Where its tensors are, which in a dry run is not the leaves' device.
        calls: A cache of the compiled code for its operands.
    """

    packed = False

    def __init__(
        self,
        indices: list[int],
        leaves: list[Leaf],
        program: Program,
        mode: Mode,
        workers: int | None,
        device: torch.device,
    ) -> None:
        self.indices, self.leaves, self.program, self.device = indices, leaves, program, device
        self.leaf, self.workers = leaves[0], workers
        shaped = Packing.STACKED if self.packed else Packing.WHOLE
        self.packing = Packing.FLAT if program.flat else shaped
        self.kernels = [
            make_kernel(program, stage, self.packing, mode, workers is not None)
            for stage in program.stages
        ]
        single = slice(indices[0], indices[0] + 1)
        self.pick: Callable[[Sequence[Any]], Sequence[Any]] = (
            operator.itemgetter(*indices) if len(indices) > 1 else operator.itemgetter(single)
        )
        self.elements = [0, *itertools.accumulate(math.prod(leaf.shape) for leaf in leaves)]
        self.calls: dict[Any, Any] = {}
        self._order = self.leaf.order if program.flat and not self.packed else None
        self._pool = Pool(len(program.results) if mode != Mode.IN_PLACE else 0)
        self._templates: dict[Spec, Pieces] = {}
        self._scratch: dict[Any, tuple[Pieces, list[Tensor]]] = {}

    def lead(self, kind: Spec) -> Shape:
        """The axis of workers, if values of this form have one."""
        return (self.workers,) if kind.per_worker and self.workers is not None else ()

    def templates(self, kind: Spec) -> Pieces:
        """Meta tensors in the shapes of the pieces of a value of this form."""
        if kind not in self._templates:
            shapes = [(*self.lead(kind), *shape) for shape in self._shapes(kind)]
            self._templates[kind] = [torch.empty(shape, device="meta") for shape in shapes]
        return self._templates[kind]

    def _shapes(self, kind: Spec) -> list[Shape]:
        shapes = [kind.shape_for(leaf.local_shape) for leaf in self.leaves]
        return [tuple(s[a] for a in self._order) for s in shapes] if self._order else shapes

    def new(self, kind: Spec, dtype: torch.dtype) -> Pieces:
        """An uninitialized value. On a CPU its pieces share one allocation, for the huge pages."""
        templates = self.templates(kind)
        sizes = list(map(Tensor.numel, templates))
        if self.device.type != "cpu" or len(sizes) == 1 or not all(sizes):
            return [
                self._pool.allocate(template.shape, dtype, self.device) for template in templates
            ]
        return list(
            _torch.unflatten(self._pool.allocate([sum(sizes)], dtype, self.device), templates)
        )

    def section(self, pieces: Pieces, kind: Spec, start: int, stop: int) -> Pieces:
        """The part of a value that holds some consecutive leaves. It may not be contiguous."""
        return pieces[start:stop]

    def split(self, pieces: Pieces, kind: Spec) -> list[Tensor]:
        """A view of a value for each leaf, in the leaf's own shape."""
        if self._order is None:
            return pieces
        lead = len(self.lead(kind))
        axes = [lead + axis for axis in self._order]
        return [piece.movedim(sorted(axes), axes) for piece in pieces]

    def join(self, tensors: Sequence[Tensor], kind: Spec) -> Pieces:
        """The inverse of `split`. A piece is a copy if its tensor's layout allows no view."""
        if self._order is not None:
            lead = len(self.lead(kind))
            axes = [*range(lead), *(lead + axis for axis in self._order)]
            tensors = [tensor.permute(axes) for tensor in tensors]
        return list(map(Tensor.contiguous, tensors))

    def scratch(self, role: Any, kind: Spec, dtype: torch.dtype) -> tuple[Pieces, list[Tensor]]:
        """A value that is kept from step to step for packing, and its views."""
        if (role, dtype) not in self._scratch:
            pieces = self.new(kind, dtype)
            self._scratch[role, dtype] = pieces, self.split(pieces, kind)
        return self._scratch[role, dtype]


class PackedBucket(Bucket):
    """Small leaves that are copied into one piece: end to end, or stacked if shape matters."""

    packed = True

    def __init__(self, indices: list[int], leaves: list[Leaf], *rest: Any) -> None:
        super().__init__(indices, leaves, *rest)
        self._parts = [torch.empty(leaf.local_shape, device="meta") for leaf in leaves]
        self._offsets = [0, *itertools.accumulate(map(Tensor.numel, self._parts))]

    def _shapes(self, kind: Spec) -> list[Shape]:
        if self.packing == Packing.FLAT:
            return [(self._offsets[-1],)]
        return [(len(self.leaves), *kind.shape_for(self.leaf.local_shape))]

    def section(self, pieces: Pieces, kind: Spec, start: int, stop: int) -> Pieces:
        if stop - start == len(self.leaves):
            return pieces
        if self.packing == Packing.FLAT:
            start, stop = self._offsets[start], self._offsets[stop]
        return [pieces[0].narrow(len(self.lead(kind)), start, stop - start)]

    def split(self, pieces: Pieces, kind: Spec) -> list[Tensor]:
        lead = self.lead(kind)
        if self.packing == Packing.STACKED:
            return list(pieces[0].unbind(len(lead)))
        if not lead and all(map(Tensor.numel, self._parts)):
            return list(_torch.unflatten(pieces[0], self._parts))
        parts = pieces[0].tensor_split(self._offsets[1:-1], -1)
        return [p.view(lead + x.local_shape) for p, x in zip(parts, self.leaves, strict=True)]

    def join(self, tensors: Sequence[Tensor], kind: Spec) -> Pieces:
        pieces = self.new(kind, tensors[0].dtype)
        _torch.copy_all(self.split(pieces, kind), list(tensors))
        return pieces
