"""Stepping sharded leaves whose rule needs them whole, as a matmul does."""

from __future__ import annotations

from typing import Any

from opake_compile.compiler.kernels import Mode
from opake_compile.runtime.memory import initial_state
from opake_compile.runtime.sharding import local, sharding_of
from opake_compile.runtime.step import GRAD, PARAM, Step


def run_on_whole_leaves(step: Step) -> list[Any]:
    """Gather those leaves and their state in one batch, step, and keep this process's parts."""
    plan, tensors, memory = step.plan, step.inputs.tensors, step.memory
    params = list(tensors.get(PARAM, ()))
    places: list[tuple[list[Any], int]] = []
    for index, program in plan.whole.items():
        leaf = plan.leaves.items[index]
        assert leaf is not None
        for name in program.slots:
            if memory.column(name)[index] is None:
                param, hypers = params[index] if params else None, step.inputs.hypers[leaf.group]
                memory.put(name, [index], [initial_state(program, name, leaf, param, hypers, None)])
        columns = [*tensors.values(), *(memory.columns[name] for name in program.slots)]
        places += [(column, index) for column in columns if sharding_of(column[index])]

    parts = []
    for column, index in places:
        tensor, sharding = column[index], sharding_of(column[index])
        assert sharding is not None
        whole = local(tensor).new_zeros(tensor.shape)
        whole[sharding.index(tuple(tensor.shape))] = local(tensor)
        parts.append((whole, sharding.groups()))
    for (column, index), whole in zip(places, step.machine.add_up(parts), strict=True):
        column[index] = whole

    updates = step.run()
    for index, program in plan.whole.items():
        leaf = plan.leaves.items[index]
        assert leaf is not None and leaf.sharding is not None
        for name, slot in program.slots.items():
            if not slot.spec.host:
                whole, sharding = memory.columns[name][index], leaf.sharding.of(slot.spec)
                memory.put(name, [index], [sharding.wrap(sharding.part(whole), whole.shape)])
        if plan.mode == Mode.IN_PLACE and tensors[GRAD][index] is not None:
            local(params[index]).copy_(leaf.sharding.part(tensors[PARAM][index]))
        elif updates[index] is not None:
            updates[index] = leaf.sharding.wrap(leaf.sharding.part(updates[index]), leaf.shape)
    memory.homes = {k: v for k, v in memory.homes.items() if k[0].indices[0] not in plan.whole}
    return updates
