"""Keeping a bucket's columns up to date from step to step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opake_compile import _torch
from opake_compile.compiler.kernels import Mode
from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError
from opake_compile.graph.host import Number
from opake_compile.graph.sources import (
    GRAD,
    PARAM,
    PLACE,
    STEP,
    UPDATE,
    Constant,
    Kept,
    NewState,
    Normal,
    OldState,
    Source,
)
from opake_compile.runtime import given, own_operands
from opake_compile.runtime.bucket import Bucket, picker
from opake_compile.runtime.inputs import Inputs
from opake_compile.runtime.scalars import Scalars, gather, settings
from opake_compile.runtime.sharding import local
from opake_compile.runtime.state import ModelNumber, as_held, shaped


def counts_on_a_device(program: Program) -> ConfigurationError:
    """The refusal of a rule that tests the step, with skip_nonfinite on a GPU."""
    return ConfigurationError(
        f"{program.recipe.name} tests the step, and the step counts are on a device, where "
        "skip_nonfinite keeps them. Reading them would stall it. Use torch.where for the "
        "test, or leave skip_nonfinite off."
    )


class Operands:
    """The addresses and tensors of one bucket.

    Attributes:
        sums: From its program's names for the global sums to the schedule's.
        parts: The same, for the sums that it adds to. A part of a repeated sum is put aside.
        active: The places in the bucket of the leaves that take part in this step.
        indices: Their places in the model.
        pointers: The address of each tensor that the step brought for them, column by column.
    """

    def __init__(self, bucket: Bucket, sums: dict[str, str]) -> None:
        self.bucket, self.scalars, self.sums = bucket, Scalars(bucket), sums
        firsts = {shared: name for name, shared in reversed(sums.items())}
        self.parts = {k: s if firsts[s] == k else f"{s} again" for k, s in sums.items()}
        self._is_followed = bucket.mode == Mode.DIFFERENTIABLE
        self._everyone = list(range(len(bucket.leaves)))
        self._from_model = picker(bucket.indices)
        self._made = [s for s in bucket.columns if s is UPDATE or isinstance(s, Kept | NewState)]
        self._keys = {s: bucket.arguments.reserve(4) for s in bucket.columns if type(s) is Normal}
        self._packings: dict[Source, own_operands.Packing] = {}
        self._guard: Callable[..., bool] | None = None
        self.active: list[int] = []
        self._chosen: list[int] = []
        self.pointers: list[int] = []

    def addresses(self, source: Source) -> np.ndarray:
        """The part of the vector of addresses that is a column's."""
        slot = self.bucket.columns[source].slot
        return self.bucket.arguments.host[slot : slot + len(self._everyone)]

    def open(self) -> None:
        """Make what stays the same from step to step."""
        bucket, count = self.bucket, len(self._everyone)
        self.scalars.open()
        first, host = bucket.columns[bucket.given[0]].slot, bucket.arguments.host
        self._given = host[first : first + count * len(bucket.given)].reshape(-1, count)
        self._flags = host[bucket.flags.slot : bucket.flags.slot + count]
        for source, word in self._keys.items():
            self.addresses(source)[:] = 0 if self._is_followed else bucket.arguments.address(word)
        if not self._is_followed:
            self._packings = {s: own_operands.Packing(bucket, s) for s in self._made}
            self._place_constants()

    def _place_constants(self) -> None:
        bucket, device = self.bucket, self.bucket.leaf.device
        for source, column in bucket.columns.items():
            if isinstance(source, Constant):
                constant = bucket.program.graph.constants[source.index]
                constant = constant.to(device, bucket.operands[source].dtype).contiguous()
                column.tensors = [constant] * len(self._everyone)
                self.addresses(source)[:] = 0 if self._is_followed else constant.data_ptr()
        places, firsts = own_operands.places(bucket) if bucket.program.rounds else ([0], [0])
        table = torch.tensor(places, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
        firsts = firsts * (len(self._everyone) // len(firsts))
        bucket.columns[PLACE].tensors = list(map({at: table[at] for at in firsts}.get, firsts))
        if not self._is_followed:
            self.addresses(PLACE)[:] = table.data_ptr() + 4 * np.array(firsts)

    def select(self, inputs: Inputs, everyone: bool) -> None:
        """Find the leaves that take part."""
        active = self._everyone
        if not everyone:
            grads = self._from_model(inputs.tensors[GRAD])
            active = [at for at, grad in enumerate(grads) if grad is not None]
        if active and self.bucket.program.answers:
            active = self._in_this_branch(inputs, active)
        if not active or active is self._chosen or active == self._chosen:
            self.active = self._chosen if active else []
        else:
            self.is_whole = len(active) == len(self._everyone)
            self.active = self._chosen = active = self._everyone if self.is_whole else active
            self._own, self._rows = picker(active), slice(None) if self.is_whole else active
            self.indices = self._own(self.bucket.indices)
            self._pick, self.elements = picker(self.indices), sum(self._own(self.bucket.elements))
            self._flags[:] = 0
            self._flags[self._rows] = 1
            self._guard, self.pointers = None, []

    def _in_this_branch(self, inputs: Inputs, places: list[int]) -> list[int]:
        program, own = self.bucket.program, picker(places)
        numbers = settings(self.bucket, program.tests.sources, inputs.hypers.readable, own)
        numbers[STEP] = gather(own(self._from_model(inputs.state.columns["step"]))) + 1
        if torch.is_tensor(numbers[STEP]):
            raise counts_on_a_device(program)
        fits = np.ones(len(places), bool)
        for found, answer in zip(program.tests(numbers), program.answers, strict=True):
            fits &= found == answer
        return list(itertools.compress(places, fits.tolist()))

    def load(self, inputs: Inputs) -> bool:
        """Take the step's tensors, and give whether any lies elsewhere than at the last step."""
        bucket, pick, state = self.bucket, self._pick, inputs.state.columns
        columns = [pick(inputs.column(source)) for source in bucket.given]
        if bucket.leaf.sharding is not None and not self._is_followed:
            columns = [[local(tensor, quickly=True) for tensor in column] for column in columns]
        tensors = list(itertools.chain.from_iterable(columns))
        is_started = True
        for name in bucket.program.host_state:
            is_started = is_started and type(None) not in set(map(type, pick(state[name])))
        if not (is_started and self._guard is not None and self._guard(*tensors)):
            columns = self._conform(inputs)
            tensors = list(itertools.chain.from_iterable(columns))
        for source, column in zip(bucket.given, columns, strict=True):
            by_place = column if self.is_whole else dict(zip(self.active, column, strict=True))
            bucket.columns[source].tensors = by_place
        if self._is_followed:
            return False
        pointers = list(map(Tensor.data_ptr, tensors))
        if pointers == self.pointers:
            return False
        if 0 in pointers and bucket.leaf.device.type != "meta":
            self._refuse_without_memory(tensors, pointers)
        self._given[:, self._rows] = np.array(pointers, np.int64).reshape(len(columns), -1)
        self.pointers = pointers
        return True

    def _conform(self, inputs: Inputs) -> list[Sequence[Any]]:
        bucket = self.bucket
        with torch.inference_mode(False), torch.set_grad_enabled(self._is_followed):
            given.start_state(bucket, inputs, self.active)
            columns = [given.conformed(bucket, inputs, s, self.active) for s in bucket.given]
        if not self._is_followed:
            self._guard = _torch.layout_guard(list(itertools.chain.from_iterable(columns)))
        return list(columns)

    def _refuse_without_memory(self, tensors: list[Tensor], pointers: list[int]) -> None:
        for at, (tensor, pointer) in enumerate(zip(tensors, pointers, strict=True)):
            if not pointer and tensor.numel():
                source, leaf = self.owner(at)
                what = "gradient" if source is GRAD else "tensor"
                what = f"state {source.name!r}" if isinstance(source, OldState) else what
                raise ConfigurationError(
                    f"The {what} of {self.bucket.leaves[leaf].name!r} has no memory. Its storage "
                    "was freed or offloaded; bring it back before the step."
                )

    def owner(self, at: int) -> tuple[Source, int]:
        """The column and the leaf that one of the `pointers` belongs to."""
        column, row = divmod(at, len(self.active))
        return self.bucket.given[column], self.active[row]

    def prepare(self, inputs: Inputs, shared: dict[Source, Number]) -> None:
        """Compute the scalars, and find memory for what the stages make."""
        bucket = self.bucket
        self.scalars.compute(inputs, shared, self._rows, self._own, self._pick)
        if self._is_followed:
            self._place_constants()
        for made in self._made:
            if self._is_followed:
                bucket.columns[made].tensors = {}
                continue
            packed = self._packings[made].allocate(self.addresses(made))
            bucket.columns[made].tensors = packed
            if isinstance(made, Kept) and not self.is_whole:
                packed.flat.zero_()
        for source, word in self._keys.items():
            key, column = inputs.keys[source.stream], bucket.columns[source]
            bucket.arguments.host[word : word + 4] = np.frombuffer(key, np.int64)
            column.tensors = own_operands.Noise(bucket, source, key)
            if not bucket.operands[source].drawn and not self._is_followed:
                column.tensors = {at: column.tensors[at] for at in self.active}
                self.addresses(source)[self._rows] = [t.data_ptr() for t in column.tensors.values()]

    def commit(self, inputs: Inputs, updates: list[Any], advanced: set[ModelNumber]) -> None:
        """After the stage that writes, hand its results to the state and the caller."""
        bucket, state = self.bucket, inputs.state
        self.scalars.commit(inputs, self.indices, advanced)
        if bucket.mode == Mode.IN_PLACE and not bucket.leaf.dense:
            with torch.no_grad():
                for at, param in zip(self.active, self._pick(inputs.tensors[PARAM]), strict=True):
                    local(param, quickly=True).copy_(bucket.columns[PARAM].tensors[at])
        for source in self._made:
            if source is UPDATE:
                for index, update in zip(
                    self.indices, self._own(self._made_for(source)), strict=True
                ):
                    updates[index] = update
            elif isinstance(source, NewState):
                self._replace_state(inputs, source.name, self._made_for(source))
        for ring in bucket.program.rings:
            aged = [self._pick(state.columns[name]) for name in (ring[-1], *ring[:-1])]
            for name, values in zip(ring, aged, strict=True):
                state.put(name, self.indices, values)

    def _made_for(self, source: Source) -> list[Any]:
        bucket, spec, made = self.bucket, self.bucket.specs[source], self.bucket.columns[source]
        if self._is_followed:
            shapes = [shaped(leaf, spec, bucket.vmap_shape)[0] for leaf in bucket.leaves]
            return [
                made.tensors[at].reshape(s) if at in made.tensors else None
                for at, s in enumerate(shapes)
            ]
        views: list[Tensor] = made.tensors.views()
        if bucket.leaf.sharding is None:
            return views
        return [as_held(leaf, spec, view) for leaf, view in zip(bucket.leaves, views, strict=True)]

    def _replace_state(self, inputs: Inputs, name: str, new: list[Any]) -> None:
        if not self.is_whole:  # the others move too, or each would keep an old allocation alive
            old = self._from_model(inputs.state.columns[name])
            for at in set(self._everyone).difference(self.active):
                is_moved = new[at] is not None and torch.is_tensor(old[at])
                is_moved = is_moved and old[at].shape == new[at].shape and not old[at].requires_grad
                new[at] = new[at].copy_(old[at]) if is_moved else old[at]
        inputs.state.put(name, self.bucket.indices, new)

    def release(self) -> None:
        """Let go of the step's tensors."""
        for source in (*self.bucket.given, *self._made, *self._keys):
            self.bucket.columns[source].tensors = None
