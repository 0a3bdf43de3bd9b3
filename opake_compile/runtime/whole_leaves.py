"""Stepping sharded leaves whose rule needs them whole, as a matmul does."""

from __future__ import annotations

import torch
from torch import Tensor

from opake_compile.compiler.program import Program
from opake_compile.graph.sources import GRAD, PARAM
from opake_compile.runtime.exchanges import all_reduce, count_collectives
from opake_compile.runtime.inputs import Inputs
from opake_compile.runtime.leaves import Leaf, Leaves
from opake_compile.runtime.sharding import Sharding, local, sharding_of
from opake_compile.runtime.state import initial_state


def _sharded(leaves: Leaves, index: int) -> tuple[Leaf, Sharding]:
    leaf = leaves.items[index]
    assert leaf is not None and leaf.sharding is not None
    return leaf, leaf.sharding


@torch.no_grad()
def gather(programs: dict[int, Program], leaves: Leaves, inputs: Inputs) -> list[Tensor]:
    """Put whole tensors in the place of those leaves and their state, and give the parameters."""
    state, params = inputs.state, inputs.tensors.get(PARAM, [])
    inputs.tensors = {source: list(column) for source, column in inputs.tensors.items()}
    parts = []
    for index, program in programs.items():
        leaf, _ = _sharded(leaves, index)
        for name in program.slots:
            if state.column(name)[index] is None:
                param, hypers = params[index] if params else None, inputs.hypers[leaf.group]
                state.put(name, [index], [initial_state(program, name, leaf, param, hypers)])
        for column in (*inputs.tensors.values(), *(state.columns[name] for name in program.slots)):
            if sharding := sharding_of(tensor := column[index]):
                column[index] = whole = local(tensor).new_zeros(tensor.shape)
                whole[sharding.index(tuple(tensor.shape))] = local(tensor)
                parts.append((whole, sharding.groups()))
    all_reduce(parts)
    return params


@torch.no_grad()
def scatter(
    programs: dict[int, Program],
    leaves: Leaves,
    inputs: Inputs,
    params: list[Tensor] | None,
    updates: list[Tensor | None],
) -> None:
    """Keep this process's parts of the results. `params` are given if the step is in place."""
    for index, program in programs.items():
        leaf, sharding = _sharded(leaves, index)
        for name, slot in program.slots.items():
            if not slot.spec.host:
                whole, own = inputs.state.columns[name][index], sharding.of(slot.spec)
                inputs.state.put(name, [index], [own.wrap(own.part(whole), whole.shape)])
        if params is not None and inputs.tensors[GRAD][index] is not None:
            local(params[index]).copy_(sharding.part(inputs.tensors[PARAM][index]))
        elif (update := updates[index]) is not None:
            updates[index] = sharding.wrap(sharding.part(update), leaf.shape)


def collectives(programs: dict[int, Program], leaves: Leaves) -> int:
    """How many `gather` makes."""
    kinds = []
    for index, program in programs.items():
        leaf, sharding = _sharded(leaves, index)
        kinds.append((sharding.groups(), leaf.dtype, leaf.device))
        for slot in (slot for slot in program.slots.values() if not slot.spec.host):
            kinds.append((sharding.of(slot.spec).groups(), slot.dtype, leaf.device))
    return count_collectives(kinds)
