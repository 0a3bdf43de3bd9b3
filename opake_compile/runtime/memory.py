"""An optimizer's state between steps."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from opake_compile import _torch
from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError
from opake_compile.graph.spec import Spec
from opake_compile.runtime.allocation import allocate
from opake_compile.runtime.buckets import Bucket, Pieces
from opake_compile.runtime.leaves import Leaf
from opake_compile.runtime.sharding import local
from opake_compile.tracing.recipe import Hypers


class Home(NamedTuple):
    """A bucket's value, and the views of it that stand in the state."""

    pieces: Pieces
    views: list[Tensor]
    addresses: list[int] | None

    def holds(self, tensors: Sequence[Any]) -> bool:
        """Whether these are still the views, which a user may have replaced or re-pointed."""
        if not all(map(operator.is_, tensors, self.views)):
            return False
        return self.addresses is None or self.addresses == list(map(Tensor.data_ptr, tensors))


class Memory:
    """The state as the runtime sees it.

    Attributes:
        columns: For "step" and each name of state, an entry for each leaf: a tensor, a number,
            or `None` where there is none yet. This is the truth.
        homes: A cache of where buckets find those tensors side by side.
    """

    def __init__(self, columns: dict[str, list[Any]], homes: dict[Any, Home] | None = None) -> None:
        self.columns = columns
        self.homes = homes or {}
        self.changed: set[str] = set()

    def column(self, name: str) -> list[Any]:
        """A column, made if it is new."""
        if name not in self.columns:
            self.columns[name] = [None] * len(self.columns["step"])
        return self.columns[name]

    def put(self, name: str, indices: Sequence[int], values: Sequence[Any]) -> None:
        """Set some entries of a column."""
        column = self.column(name)
        for index, value in zip(indices, values, strict=False):
            column[index] = value
        self.changed.add(name)

    def settle(self, bucket: Bucket, name: str, pieces: Pieces, cache: bool = True) -> Home:
        """Make views of a value the state of a bucket's leaves."""
        kind = bucket.program.slots[name].spec
        views = wrapped(bucket, bucket.split(pieces, kind), kind)
        self.put(name, bucket.indices, views)
        is_plain = cache and bucket.leaf.sharding is None
        home = Home(pieces, views, list(map(Tensor.data_ptr, views)) if is_plain else None)
        if cache:
            self.homes[bucket, name] = home
        return home


def wrapped(bucket: Bucket, parts: list[Tensor], kind: Spec) -> list[Tensor]:
    """Each leaf's part of a value, as a DTensor if the leaf is one."""
    if bucket.leaf.sharding is None:
        return parts
    sharding = bucket.leaf.sharding.of(kind)
    pairs = zip(parts, bucket.leaves, strict=True)
    return [sharding.wrap(part, kind.shape_for(leaf.shape)) for part, leaf in pairs]


def initial_state(
    program: Program, name: str, leaf: Leaf, param: Any, hypers: Hypers, workers: int | None
) -> Any:
    """A leaf's state before its first step, in memory of its own."""
    kind = program.slots[name].spec
    sharding = leaf.sharding and leaf.sharding.of(kind)
    whole = program.graph.needs_whole_leaf and sharding is not None

    def parameter() -> Any:
        if param is None:
            raise ConfigurationError(
                f"The state {name!r} starts from the parameters. Pass params=."
            )
        return param.full_tensor() if whole else local(param)

    value = program.initial(name, hypers, leaf.shape, parameter)
    if kind.host:
        return value if isinstance(value, Tensor) else float(value)
    lead = (workers,) if kind.per_worker and workers is not None else ()
    dtype = program.target.storage_dtype(kind)
    shape = (*lead, *kind.shape_for(leaf.local_shape))
    if whole and sharding and isinstance(value, Tensor):
        value = sharding.part(value.expand(kind.shape_for(leaf.shape)))
    if isinstance(value, Tensor) and (value.requires_grad or _torch.in_function_transform()):
        state = value.to(dtype).expand(shape).clone()
    else:
        device = leaf.device if param is None else local(param).device
        if leaf.order and program.flat and not lead:
            state = allocate([shape[axis] for axis in leaf.order], dtype, device)
            state = state.movedim(list(range(len(shape))), leaf.order)
        else:
            state = allocate(shape, dtype, device)
        state = state.copy_(value) if isinstance(value, Tensor) else state.fill_(value)
    return sharding.wrap(state, kind.shape_for(leaf.shape)) if sharding else state


def as_pieces(bucket: Bucket, name: str, tensors: Sequence[Any]) -> Pieces:
    """Bring state that was loaded, replaced or just made into the form that a kernel reads."""
    kind = bucket.program.slots[name].spec
    dtype = bucket.program.target.storage_dtype(kind)
    parts = [local(tensor) for tensor in tensors]
    for leaf, part in zip(bucket.leaves, parts, strict=True):
        shape = (*bucket.lead(kind), *kind.shape_for(leaf.local_shape))
        if not isinstance(part, Tensor) or part.shape != shape or _torch.is_wrapper(part):
            found = tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__
            raise ConfigurationError(
                f"The state {name!r} of {leaf.name!r} must be a tensor of shape {shape}; got "
                f"{found}. The parameter or the state has changed since the first step."
            )
    return bucket.join([part.to(bucket.device, dtype) for part in parts], kind)
