"""A stage, turned into a function of a whole bucket."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opake_compile.compiler.lowering import BATCH, BY_VALUE, LENGTH, Dims, Function
from opake_compile.compiler.program import Program
from opake_compile.compiler.rounding import random_bits, round_stochastically
from opake_compile.compiler.stages import Stage, is_per_leaf, source_of
from opake_compile.graph import marks
from opake_compile.graph.spec import Spec, spec_of


class Mode(enum.Enum):
    """Where a step's results go."""

    IN_PLACE = "over the state and the parameters"
    REUSE_STATE = "over the state, and the update into new memory"
    PURE = "into new memory"
    DIFFERENTIABLE = "into tensors that autograd and vmap can follow"


class Packing(enum.Enum):
    """How a bucket's operands hold its leaves."""

    FLAT = "flat"  # end to end, in one dimension
    STACKED = "stacked"  # along a new first dimension
    WHOLE = "whole"  # one leaf, in its own shape


class Kernel(NamedTuple):
    """A stage for one kind of bucket.

    Its operands are the table of scalars, the stage's inputs, the destinations that are not among
    those, and, if it rounds stochastically, a seed.

    Attributes:
        destinations: For each output that it writes, the number of the operand that takes it.
    """

    stage: Stage
    function: Function
    destinations: tuple[int, ...]


_FUNCTIONS: dict[Any, Function] = {}
"""Shared by all optimizers, so that a second one with other numbers compiles nothing."""


def make_kernel(
    program: Program, stage: Stage, packing: Packing, mode: Mode, workers: bool
) -> Kernel:
    """The kernel of a stage. With `workers`, per-worker operands have a first axis for them."""

    def dims(kind: Spec, per_leaf: bool = True) -> Dims:
        names: Dims = tuple(None if a is None else f"axis{a}" for a in kind.axes or ())
        if program.opaque:
            names = (BY_VALUE,) * len(kind.shape)
        if per_leaf and packing != Packing.WHOLE:
            names = (LENGTH,) if packing == Packing.FLAT else (BATCH, *names)
        return (None, *names) if workers and kind.per_worker else names

    operands = [(None,), *(dims(spec_of(node), is_per_leaf(node)) for node in stage.inputs)]
    destinations = []
    if stage.writes and mode != Mode.DIFFERENTIABLE:
        overwritten = _overwritten(program, stage, mode)
        kinds = [program.slots[name].spec for name in program.tensor_writes]
        for at, kind in enumerate([*kinds, program.graph.leaf_spec]):
            destinations.append(overwritten.get(at, len(operands)))
            if at not in overwritten:
                operands.append(dims(kind))
    if stage.writes and program.rounds:
        operands.append(())

    plan = _Plan(
        leaf_dims=tuple(0 if is_per_leaf(node) else None for node in stage.inputs)
        if packing == Packing.STACKED
        else None,
        worker_dims=tuple(0 if workers and spec_of(n).per_worker else None for n in stage.inputs),
        outputs=tuple(_output(node, workers) for node in stage.outputs),
        destinations=tuple(destinations),
    )
    key = (stage.signature, tuple(operands), plan)
    if key not in _FUNCTIONS:
        name = f"a stage that {'writes' if stage.writes else 'reads'} ({packing.value})"
        _FUNCTIONS[key] = Function(name, functools.partial(_body, stage.module, plan), operands)
    return Kernel(stage, _FUNCTIONS[key], plan.destinations)


def _overwritten(program: Program, stage: Stage, mode: Mode) -> dict[int, int]:
    """For each output that replaces one of the stage's inputs, that operand's number."""
    if mode == Mode.PURE:
        return {}
    result = {}
    for operand, node in enumerate(stage.inputs, start=1):
        role, key = source_of(node)
        if role == "state" and program.stored_name[key] in program.tensor_writes:
            result[program.tensor_writes.index(program.stored_name[key])] = operand
        elif role == "param" and mode == Mode.IN_PLACE:
            result[len(program.tensor_writes)] = operand
    return result


class _Output(NamedTuple):
    mark: Any
    worker_dim: int | None
    dtype: torch.dtype
    stochastic: bool


class _Plan(NamedTuple):
    leaf_dims: tuple[int | None, ...] | None
    worker_dims: tuple[int | None, ...]
    outputs: tuple[_Output, ...]
    destinations: tuple[int, ...]


def _output(node: Node, workers: bool) -> _Output:
    is_mark = node.target in (*marks.EXCHANGES, marks.store)
    per_worker = spec_of(node.all_input_nodes[0] if is_mark else node).per_worker
    return _Output(
        node.target if is_mark else None,
        0 if workers and per_worker else None,
        spec_of(node).dtype,
        bool(node.kwargs.get("stochastic")),
    )


def _body(module: Callable[..., Any], plan: _Plan, *operands: Tensor) -> Sequence[Tensor]:
    function = module
    if plan.leaf_dims is not None:
        function = torch.vmap(function, (None, *plan.leaf_dims))
    has_workers = 0 in plan.worker_dims
    if has_workers:
        out_dims: Any = tuple(output.worker_dim for output in plan.outputs)
        function = torch.vmap(function, (None, *plan.worker_dims), out_dims)

    results = []
    values = function(*operands[: 1 + len(plan.worker_dims)])
    for at, (value, output) in enumerate(zip(values, plan.outputs, strict=True)):
        if output.mark is marks.global_sum and plan.leaf_dims is not None:
            value = value.sum(-1)
        elif output.mark is marks.worker_mean and has_workers:
            value = value.mean(0)
        if output.stochastic:
            rounded = round_stochastically(value.detach(), random_bits(value, operands[-1], at))
            value = rounded + (value - value.detach()) if value.requires_grad else rounded
        else:  # a result must not be a view of an operand that is about to be overwritten
            value = value & value if value.dtype == torch.bool else value * 1
        results.append(value.to(output.dtype))
    if not plan.destinations:
        return results
    for value, destination in zip(results, plan.destinations, strict=True):
        operands[destination].copy_(value)
    return []
