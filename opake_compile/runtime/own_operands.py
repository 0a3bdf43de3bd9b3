"""The operands that the runtime makes itself: packed results, places for rounding, and noise."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from opake_compile.backends import noise
from opake_compile.compiler.rounding import first_place
from opake_compile.graph import marks
from opake_compile.graph.sources import Kept, Source
from opake_compile.graph.spec import spec_of
from opake_compile.runtime.allocation import Pool
from opake_compile.runtime.bucket import Bucket
from opake_compile.runtime.state import shaped


class Packing:
    """How one value for each of a bucket's leaves lies in one allocation."""

    def __init__(self, bucket: Bucket, source: Source) -> None:
        self.dtype, self.device = bucket.operands[source].dtype, bucket.leaf.device
        pairs = [shaped(leaf, bucket.specs[source], bucket.vmap_shape) for leaf in bucket.leaves]
        self.shapes, self.strides = zip(*pairs, strict=True)
        # A GPU loads faster from aligned addresses. What is sent has no gaps, which would leak.
        is_sent = isinstance(source, Kept) and source.node.target in marks.EXCHANGES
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

    def __getitem__(self, at: int) -> Tensor:
        packing = self._packing
        return self.flat.as_strided(packing.shapes[at], packing.strides[at], packing.offsets[at])

    def views(self) -> list[Tensor]:
        """Every leaf's."""
        packing = self._packing
        return list(map(self.flat.as_strided, packing.shapes, packing.strides, packing.offsets))


def places(bucket: Bucket) -> tuple[np.ndarray, list[int]]:
    """The count of the first element of each row that writes, and each leaf's first row."""
    table, result, firsts = bucket.tables[-1], list[int](), []
    # Shards round as the whole leaf would, unless a result has replicas, which must round alike.
    follows = all(spec_of(n).full for n in bucket.program.results if n.kwargs["stochastic"])
    for index, sizes, own in zip(bucket.indices, table.sizes, bucket.starts, strict=True):
        unit = math.prod(size for name, size in sizes.items() if name != table.kernel.split)
        firsts.append(len(result))
        first = first_place(index) + own * follows
        result += [first + start * unit for start, _ in table.kernel.chunks(sizes)]
    return np.array(result, np.int64).astype(np.int32), firsts


class Noise:
    """A stream's noise for each leaf, for the back ends that take it as a tensor."""

    def __init__(self, bucket: Bucket, source: Source, key: bytes) -> None:
        self._bucket, self._spec, self._key = bucket, bucket.specs[source], key
        self._operand = bucket.operands[source]

    def __getitem__(self, at: int) -> Tensor:
        leaf, place, operand = self._bucket.leaves[at], self._bucket.noise[at], self._operand
        shape = shaped(leaf, self._spec, self._bucket.vmap_shape)[0]
        if leaf.device.type == "meta" or 0 in shape:
            return torch.empty(shape, dtype=operand.dtype, device=leaf.device)
        if operand.drawn or leaf.sharding is None:
            count = math.prod(shape) // operand.mapped
            places = [place._replace(substream=place.substream + n) for n in range(operand.mapped)]
            parts = [noise.draw(self._key, own, count, operand.dtype) for own in places]
            result = (torch.cat(parts) if len(parts) > 1 else parts[0]).view(shape)
        else:  # this process's elements are scattered over the leaf
            whole: Sequence[int] = self._spec.shape_for(leaf.shape)
            drawn = noise.draw(self._key, place._replace(start=0), math.prod(whole), operand.dtype)
            result = leaf.sharding.of(self._spec).part(drawn.view(whole)).contiguous()
        return result.to(leaf.device, non_blocking=True)
