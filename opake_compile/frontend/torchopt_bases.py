"""Bases from other libraries. They run just before the kernels, which read their updates."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from opake_compile.compiler.program import Program
from opake_compile.frontend.trees import Tree
from opake_compile.graph.sources import GRAD, PARAM, BaseUpdate
from opake_compile.runtime.inputs import Inputs
from opake_compile.runtime.schedule import Schedule
from opake_compile.tracing.options import Options


class Base(Protocol):
    """A TorchOpt `GradientTransformation`. All that it takes and gives are pytrees."""

    def init(self, params: object, /) -> object: ...

    def update(
        self, updates: object, state: object, /, *, params: object, inplace: bool
    ) -> tuple[object, object]: ...


def bases_of(programs: Iterable[Program]) -> dict[str, tuple[Base, str | None]]:
    """By name, each base and the state that stands for its parameters, if any does."""
    return {name: base for program in programs for name, base in program.graph.foreign.items()}


def run_bases(
    schedule: Schedule, inputs: Inputs, inner: dict[str, object], tree: Tree, options: Options
) -> dict[str, object]:
    """Add each base's updates to the inputs, and give the bases' new states."""
    inner, params = dict(inner), inputs.tensors.get(PARAM)
    for name, (base, slot) in bases_of(schedule.programs).items():
        own = params
        if slot is not None and params is not None:
            pairs = zip(params, inputs.state.column(slot), strict=True)
            own = [p if state is None or p is None else state.to(p.dtype) for p, state in pairs]
        own_tree = tree.unflatten(own) if own else None
        if name not in inner:
            inner[name] = base.init(own_tree)
        grads = tree.unflatten(inputs.tensors[GRAD])
        updates, inner[name] = base.update(grads, inner[name], params=own_tree, inplace=False)
        flat = tree.flatten(updates, f"updates of {name!r}")
        source = BaseUpdate(name)
        inputs.tensors[source] = schedule.leaves.checked(source, "base's update", flat, options)
    return inner
