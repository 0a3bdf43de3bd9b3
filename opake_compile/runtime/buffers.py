"""The operands that the runtime makes itself: packed results, and noise."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from opake_compile.backends import noise
from opake_compile.backends.table import NoisePlace
from opake_compile.compiler.kernels import Operand
from opake_compile.graph.spec import Shape, Spec
from opake_compile.runtime.allocation import Pool
from opake_compile.runtime.leaves import Leaf
from opake_compile.runtime.state import shaped


class Packing:
    """How one value for each of a bucket's leaves lies in one allocation."""

    def __init__(
        self,
        layouts: Sequence[tuple[Shape, Shape]],
        dtype: torch.dtype,
        device: torch.device,
        is_sent: bool,
    ) -> None:
        self.dtype, self.device = dtype, device
        self.shapes, self.strides = zip(*layouts, strict=True)
        # A GPU loads faster from aligned addresses. What is sent has no gaps, which would leak.
        unit = 1 if is_sent or self.device.type == "cpu" else 16
        sizes = [-(-math.prod(shape) // unit) * unit for shape in self.shapes]
        *self.offsets, self._total = [0, *itertools.accumulate(sizes)]
        self._bytes = np.array(self.offsets) * self.dtype.itemsize
        self._pool = Pool(2)

    def allocate(self, addresses: np.ndarray) -> Packed:
        """Uninitialized memory. Each leaf's address goes into `addresses`."""
        flat = self._pool.allocate((self._total,), self.dtype, self.device)
        np.add(self._bytes, flat.data_ptr(), out=addresses)
        return Packed(self, flat)


class Packed:
    """Such an allocation. A leaf's view is made only if someone asks for it."""

    def __init__(self, packing: Packing, flat: Tensor) -> None:
        self._packing, self.flat = packing, flat

    def __getitem__(self, i: int) -> Tensor:
        packing = self._packing
        return self.flat.as_strided(packing.shapes[i], packing.strides[i], packing.offsets[i])

    def views(self) -> list[Tensor]:
        """Every leaf's."""
        packing = self._packing
        return list(map(self.flat.as_strided, packing.shapes, packing.strides, packing.offsets))


@dataclass
class NoiseTensors:
    """A stream's noise for each leaf, for the back ends that take it as a tensor."""

    leaves: Sequence[Leaf]
    places: Sequence[NoisePlace]
    spec: Spec
    operand: Operand
    vmap_shape: Shape
    key: bytes

    def __getitem__(self, i: int) -> Tensor:
        leaf, place, operand = self.leaves[i], self.places[i], self.operand
        shape = shaped(leaf, self.spec, self.vmap_shape)[0]
        if leaf.device.type == "meta" or 0 in shape:
            return torch.empty(shape, dtype=operand.dtype, device=leaf.device)
        if operand.drawn or leaf.sharding is None:
            count = math.prod(shape) // operand.mapped
            places = [place._replace(substream=place.substream + n) for n in range(operand.mapped)]
            parts = [noise.draw(self.key, own, count, operand.dtype) for own in places]
            result = (torch.cat(parts) if len(parts) > 1 else parts[0]).view(shape)
        else:  # this process's elements are scattered over the leaf
            whole: Sequence[int] = self.spec.shape_for(leaf.shape)
            drawn = noise.draw(self.key, place._replace(start=0), math.prod(whole), operand.dtype)
            result = leaf.sharding.of(self.spec).part(drawn.view(whole)).contiguous()
        return result.to(leaf.device, non_blocking=True)
