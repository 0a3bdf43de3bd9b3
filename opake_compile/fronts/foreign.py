"""Bases from other libraries. They run just before the kernels, which read their updates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from opake_compile.compiler.program import Program
from opake_compile.fronts.trees import Tree
from opake_compile.runtime.memory import Memory
from opake_compile.runtime.plan import Plan
from opake_compile.runtime.step import GRAD, PARAM, Inputs


def bases_of(programs: Iterable[Program]) -> dict[str, tuple[Any, str | None]]:
    """By name, each base and the state that stands for its parameters, if any does."""
    return {name: base for program in programs for name, base in program.graph.foreign.items()}


def run_bases(
    plan: Plan,
    inputs: Inputs,
    memory: Memory,
    inner: dict[str, Any],
    tree: Tree,
    params: Sequence[Any] | None,
    workers: int | None,
) -> dict[str, Any]:
    """Add each base's updates to the inputs, and give the bases' new states."""
    inner = dict(inner)
    for name, (base, slot) in bases_of(plan.programs).items():
        own = params
        if slot is not None and params is not None:
            pairs = zip(params, memory.column(slot), strict=True)
            own = [p if state is None else state.to(p.dtype) for p, state in pairs]
        own_tree = tree.unflatten(own) if own and PARAM in inputs.tensors else None
        if name not in inner:
            inner[name] = base.init(own_tree)
        grads = tree.unflatten(inputs.tensors[GRAD])
        updates, inner[name] = base.update(grads, inner[name], params=own_tree, inplace=False)
        flat = tree.flatten(updates, f"updates of {name!r}")
        inputs.tensors["foreign", name] = plan.leaves.checked("base's update", flat, workers)
    return inner
