"""Sets of leaves that one kernel call steps, and how their tensors map to its operands."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opake_compile import _torch
from opake_compile.compiler.kernels import Mode, Packing, make_kernel
from opake_compile.compiler.program import Program
from opake_compile.graph.form import Form, Shape
from opake_compile.runtime.leaves import Leaf

_HUGE_PAGES_FROM = 4 << 20


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialized memory.

    A large CPU tensor comes from NumPy, which asks for huge pages. Touching fresh small pages
    costs several times a whole step: see the `functional` suite of the benchmark.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGES_FROM:
        return torch.empty(shape, dtype=dtype, device=device)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    storage = torch.from_numpy(raw[start : start + size]).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, tuple(shape))


class Bucket:
    """One large leaf, used where it lies, or small leaves that are copied into one buffer.

    Attributes:
        indices: The places of its leaves in the model.
        pick: Takes a list with an entry for each leaf of the model, and gives those of its own.
        device: Where its tensors are, which in a dry run is not the leaves' device.
    """

    def __init__(
        self,
        indices: list[int],
        leaves: list[Leaf],
        program: Program,
        mode: Mode,
        workers: int | None,
        device: torch.device,
        packed: bool,
    ) -> None:
        self.indices, self.leaves, self.program, self.device = indices, leaves, program, device
        self.leaf, self.packed, self.workers = leaves[0], packed, workers
        self.packing = (
            Packing.FLAT if program.flat else Packing.STACKED if packed else Packing.WHOLE
        )
        self.kernels = [
            make_kernel(program, stage, self.packing, mode, workers is not None)
            for stage in program.stages
        ]
        single = slice(indices[0], indices[0] + 1)
        self.pick: Callable[[Sequence[Any]], Sequence[Any]] = (
            operator.itemgetter(*indices) if len(indices) > 1 else operator.itemgetter(single)
        )
        self.elements = [0, *itertools.accumulate(math.prod(leaf.shape) for leaf in leaves)]
        self._offsets = [0, *itertools.accumulate(math.prod(leaf.local_shape) for leaf in leaves)]
        self._order = self.leaf.order if program.flat and not packed else None
        self._scratch: dict[Any, tuple[Tensor, list[Tensor]]] = {}
        self._templates: list[Tensor] = []

    def lead(self, kind: Form) -> Shape:
        """The axis of workers, if values of this form have one."""
        return (self.workers,) if kind.per_worker and self.workers is not None else ()

    def shape(self, kind: Form) -> Shape:
        """The shape of the operand that holds a value of this form for all the leaves."""
        if self.packing == Packing.FLAT:
            return (*self.lead(kind), self._offsets[-1])
        batch = (len(self.leaves),) if self.packed else ()
        return (*self.lead(kind), *batch, *kind.shape_for(self.leaf.local_shape))

    def new(self, kind: Form, dtype: torch.dtype) -> Tensor:
        """An uninitialized operand."""
        return allocate(self.shape(kind), dtype, self.device)

    def section(self, operand: Tensor, kind: Form, start: int, stop: int) -> Tensor:
        """The part of an operand that holds some consecutive leaves."""
        if stop - start == len(self.leaves):
            return operand
        if self.packing == Packing.FLAT:
            start, stop = self._offsets[start], self._offsets[stop]
        return operand.narrow(len(self.lead(kind)), start, stop - start)

    def split(self, operand: Tensor, kind: Form) -> list[Tensor]:
        """A view of an operand for each leaf, in the leaf's own shape."""
        lead = self.lead(kind)
        if self.packing != Packing.FLAT:
            return list(operand.unbind(len(lead))) if self.packed else [operand]
        if self._order is not None:
            laid_out = operand.view((*lead, *(self.leaf.local_shape[a] for a in self._order)))
            axes = [len(lead) + axis for axis in self._order]
            return [laid_out.movedim(list(range(len(lead), laid_out.ndim)), axes)]
        if lead or not self.packed or not all(0 not in leaf.local_shape for leaf in self.leaves):
            parts = operand.tensor_split(self._offsets[1:-1], -1)
            return [p.view(lead + x.local_shape) for p, x in zip(parts, self.leaves, strict=True)]
        if not self._templates:
            self._templates = [torch.empty(x.local_shape, device="meta") for x in self.leaves]
        return list(_torch.unflatten(operand, self._templates))

    def view(self, tensor: Tensor, kind: Form) -> Tensor:
        """The operand of a bucket of one leaf. It is a copy if the layout allows no view."""
        if self.packing == Packing.WHOLE:
            return tensor.contiguous()
        lead = self.lead(kind)
        if self._order is not None:
            tensor = tensor.permute([*range(len(lead)), *(len(lead) + a for a in self._order)])
        return tensor.contiguous().view(*lead, self._offsets[-1])

    def scratch(self, role: Any, kind: Form, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """A buffer that is kept from step to step for packing, and its views."""
        if (role, dtype) not in self._scratch:
            operand = self.new(kind, dtype)
            self._scratch[role, dtype] = operand, self.split(operand, kind)
        return self._scratch[role, dtype]
