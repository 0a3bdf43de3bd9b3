"""Tensors that share memory. Rows run at the same time, so nothing written may be shared."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opake_compile.compiler.kernels import Mode
from opake_compile.errors import ConfigurationError
from opake_compile.graph.sources import PARAM, OldState, Source
from opake_compile.runtime.bucket import Bucket
from opake_compile.runtime.inputs import Inputs
from opake_compile.runtime.leaves import Leaf
from opake_compile.runtime.sharding import local
from opake_compile.runtime.state import shaped


class _Access(NamedTuple):
    source: Source
    place: int
    leaf: Leaf
    is_written: bool


class Overlaps:
    """Finds them among the operands of some buckets."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._bytes = {bucket: _bytes_given(bucket) for bucket in buckets}

    def separate(self, buckets: Sequence[Bucket], inputs: Inputs) -> bool:
        """Copy what shares memory with something written, and give whether anything was."""
        starts = np.concatenate([bucket.pointers for bucket in buckets])
        sizes = [self._bytes[b] if b.is_whole else self._bytes[b][:, b.active] for b in buckets]
        ends, order = starts + np.concatenate(sizes, axis=None), starts.argsort(kind="stable")
        starts, ends = starts[order], ends[order]
        reach = np.maximum.accumulate(ends)
        later = ((reach[:-1] > starts[1:]) & (ends[1:] > starts[1:])).nonzero()[0] + 1
        if not len(later):
            return False
        owners = [(b, i) for b in buckets for i in range(len(b.pointers))]
        copied: set[tuple[Source, int]] = set()
        for second in later.tolist():
            for first in (ends[:second] > starts[second]).nonzero()[0].tolist():
                a, b = (_use(*owners[order[i]]) for i in (first, second))
                if a.leaf.device != b.leaf.device or not (a.is_written or b.is_written):
                    continue
                if a.source == b.source == PARAM:
                    raise _shared(a.leaf, b.leaf)
                copied.add(min(a, b, key=lambda use: (use.source == PARAM, use.is_written))[:2])
        with torch.inference_mode(False):
            for source, index in copied:
                if isinstance(source, OldState):
                    copy = inputs.column(source)[index].detach().clone()
                    inputs.state.put(source.name, [index], [copy])
                else:
                    column = inputs.tensors[source] = list(inputs.tensors[source])
                    column[index] = column[index].detach().clone()
        return bool(copied)


def _bytes_given(bucket: Bucket) -> np.ndarray:
    """For each column that a step brings, the size of each leaf's tensor."""
    rows = []
    for source in bucket.given:
        spec, width = bucket.specs[source], bucket.operands[source].dtype.itemsize
        shapes = (shaped(leaf, spec, bucket.vmap_shape)[0] for leaf in bucket.leaves)
        rows.append([width * math.prod(shape) for shape in shapes])
    return np.array(rows)


def _use(bucket: Bucket, pointer: int) -> _Access:
    source, i = bucket.owner(pointer)
    is_written = isinstance(source, OldState) or (source == PARAM and bucket.mode == Mode.IN_PLACE)
    return _Access(source, bucket.indices[i], bucket.leaves[i], is_written)


def _shared(a: Leaf, b: Leaf) -> ConfigurationError:
    return ConfigurationError(
        f"The parameters {a.name!r} and {b.name!r} share memory, so one update would overwrite the "
        "other. Tie them by making them one tensor, or give each its own with .clone()."
    )


def _bytes_of(tensor: Tensor) -> np.ndarray:
    steps = [np.arange(n) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return np.ravel(tensor.data_ptr() + sum(np.ix_(*steps), np.zeros((), int)) * tensor.itemsize)


def check_slices(leaves: Sequence[Leaf | None], params: Sequence[Tensor]) -> None:
    """Refuse a parameter with gaps that overlaps itself or another. Its copy would hide that."""
    pairs = [(leaf, local(p)) for leaf, p in zip(leaves, params, strict=True) if leaf and p.numel()]
    for (a, first), (b, second) in itertools.product([p for p in pairs if not p[0].dense], pairs):
        storages = [t.untyped_storage().data_ptr() for t in (first, second)]
        if storages[0] == storages[1] and storages[0] and a.device == b.device:
            used = np.concatenate([_bytes_of(t) for t in ((first,) if a is b else (first, second))])
            if len(np.unique(used)) < len(used):
                if a is not b:
                    raise _shared(a, b)
                raise ConfigurationError(
                    f"Elements of the parameter {a.name!r} share memory, as after expand. Clone it."
                )
