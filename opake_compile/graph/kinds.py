"""What each piece of state holds, as far as a rule's graphs tell. Its name plays no part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from opake_compile.graph import marks, ops
from opake_compile.graph.divisors import Divisors
from opake_compile.graph.graph import Kind, RuleGraph
from opake_compile.graph.sources import GRAD, BaseUpdate, Normal, OldState, source_of
from opake_compile.graph.spec import spec_of
from opake_compile.graph.walk import ancestors

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "sign": 0.0, "sgn": 0.0, "zeros_like": 0.0, "ones_like": 0.0}
_ROUNDS = 3


def classify(graphs: Sequence[RuleGraph]) -> None:
    """Set the kind of each slot, alike in all of a rule's branches."""
    degrees = degrees_of(graphs)
    kinds: dict[str, Kind] = {}
    for graph in graphs:
        for name, kind in _kinds(graph, degrees).items():
            kinds[name] = max(kind, kinds.get(name, kind))
    factors = {name for graph in graphs for name in _factors(graph, degrees)}
    for graph in graphs:
        for name, slot in graph.slots.items():
            slot.kind, slot.is_factor = kinds[name], name in factors
            is_written = any(name in branch.writes for branch in graphs)
            # No later store would make up for the rounding of a copy that is never written.
            if slot.kind == Kind.PARAMETERS and not is_written:
                slot.dtype = torch.promote_types(slot.dtype, graph.target.param_dtype)
    fragile = {name: why for graph in graphs for name, why in Divisors(graph).fragile()}
    for graph in graphs:
        for name, slot in graph.slots.items():
            slot.fragile = fragile.get(name)


def degrees_of(graphs: Sequence[RuleGraph]) -> dict[str, float]:
    """For each state that is written, the power of the gradient that it grows with."""
    degrees: dict[str, float] = {}
    for graph in [*graphs] * _ROUNDS:
        for name, degree in _degrees(graph, degrees).items():
            degrees[name] = max(degree, degrees.get(name, 0.0))
    return degrees


def _operands(node: Node) -> list[Node]:
    return node.all_input_nodes[:1] if node.target in marks.HINTS else node.all_input_nodes


def _degrees(graph: RuleGraph, known: dict[str, float]) -> dict[str, float]:
    found: dict[Node, float] = {}
    for node in ancestors(graph.writes.values()):
        source = source_of(node)
        args = [found[arg] if isinstance(arg, Node) else 0.0 for arg in node.args]
        name = ops.op_name(node)
        if isinstance(source, OldState):
            found[node] = known.get(source.name, 0.0)
        elif source is not None:
            found[node] = float(source is GRAD or isinstance(source, Normal | BaseUpdate))
        elif not spec_of(node).dtype.is_floating_point or spec_of(node).host:
            found[node] = 0.0
        elif node.target is marks.square:
            found[node] = max(2 * args[0], 2.0)
        elif name in ("mul", "matmul", "truediv") and len(args) == 2:
            found[node] = args[0] - args[1] if name == "truediv" else args[0] + args[1]
        elif name == "pow" and isinstance(node.args[1], (int, float)):
            found[node] = args[0] * node.args[1]
        else:
            found[node] = _POWERS.get(name, 1.0) * max(map(found.get, _operands(node)), default=0.0)  # type: ignore[type-var,operator]
    return {name: found[node] for name, node in graph.writes.items()}


def _terms(value: Node) -> list[Node]:
    """What a value is a weighted sum of, and the sums and products on the way."""

    def is_opaque(node: Node) -> bool:
        if node.target in marks.HINTS:
            return False
        tensors = sum(bool(spec_of(arg).shape) for arg in node.all_input_nodes)
        name = ops.op_name(node)
        is_scaling = name in ("mul", "truediv") and tensors <= 1
        return not is_scaling and name not in ("add", "sub", "neg", "where", *ops.CASTS)

    return ancestors([value], stop=lambda n: is_opaque(n) or n.target is marks.second_moment)


def _copies_parameters(graph: RuleGraph, name: str) -> bool:
    """A momentum may take in `g + decay·p`. A copy takes in `p` alone, or `p` plus something."""
    slot, param = graph.slots[name], graph.param.node
    starts = [slot.init] if isinstance(slot.init, Node) else []
    if slot.published or param in ancestors(starts, stop=lambda n: ops.op_name(n) in ops.LIKES):
        return True
    terms = _terms(graph.writes[name]) if name in graph.writes else []
    is_added = any(ops.op_name(n) in ("add", "sub") and param in n.all_input_nodes for n in terms)
    return param in terms and (is_added or graph.grad.node not in terms)


def _kinds(graph: RuleGraph, degrees: dict[str, float]) -> dict[str, Kind]:
    moments = {m.detail("name"): m.detail("correct") for m in graph.find(marks.second_moment)}
    divisors, kinds = Divisors(graph).states, {}
    for name in graph.slots:
        if _copies_parameters(graph, name):
            kinds[name] = Kind.PARAMETERS
        elif moments.get(name):
            kinds[name] = Kind.CORRECTED
        elif name in moments or degrees.get(name, 0.0) > 1.5 or name in divisors:
            kinds[name] = Kind.SQUARE
        else:
            kinds[name] = Kind.SIGNED
    return kinds


def _factors(graph: RuleGraph, degrees: dict[str, float]) -> Iterator[str]:
    """The states that are no value for each element.

    Sizes cannot tell: a moment may be kept reshaped, and a square leaf's factor has its shape.
    """
    moments = {moment.detail("name") for moment in graph.find(marks.second_moment)}
    has_equal_sides = len(set(graph.shape)) < len(graph.shape)
    for name, slot in graph.slots.items():
        sources = ancestors([graph.writes[name]] if name in graph.writes else [])
        is_unsure = has_equal_sides and any(node.meta.get("opaque") for node in sources)
        if is_unsure or slot.spec.axes is None:
            is_moment = not isinstance(slot.init, Node) and (
                name in moments or degrees.get(name) == 1
            )
            if not is_moment or math.prod(slot.spec.shape) != math.prod(graph.shape):
                yield name
        elif not slot.spec.full:
            yield name
