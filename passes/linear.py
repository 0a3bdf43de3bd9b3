"""An analysis for passes: write a value as `Σ aᵢ·xᵢ + b`, with `aᵢ` and `b` free of noise.

Each `xᵢ` is a source of noise: the gradient, or one call of `oc.gaussian`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from opake_compile.graph import marks, ops
from opake_compile.graph.sources import GRAD, BaseUpdate, Normal, source_of
from opake_compile.graph.spec import spec_of
from opake_compile.graph.value import Value
from opake_compile.graph.walk import ancestors


class NotLinear(Exception):
    """The value is not `Σ aᵢ·xᵢ + b`, because of `node`."""

    def __init__(self, node: Node) -> None:
        self.node = node


class _Summand(NamedTuple):
    """`a·x`, with the elements of `x` moved about by the nodes in `moves`."""

    a: Any
    moves: tuple[Node, ...] = ()


def is_noise_free(node: Node) -> bool:
    """Whether a node counts as free of this step's noise, whatever its arguments."""
    hints = (marks.second_moment, marks.previous, marks.noise_free, marks.extent)
    return node.target in hints or ops.op_name(node) in ops.LIKES


def is_gradient(node: Node) -> bool:
    """Whether a node is the gradient as the rule sees it."""
    return node.target is marks.noised or source_of(node) is GRAD


def coefficients(x: Value) -> dict[Node, Value | float]:
    """The `a` of each source in a value: a Python number or a graph value. Raises `NotLinear`."""
    terms: dict[Node, dict[Node, _Summand]] = {}
    for node in ancestors([x.node], stop=lambda node: is_noise_free(node) or is_gradient(node)):
        if is_gradient(node) or isinstance(source_of(node), Normal):
            terms[node] = {node: _Summand(1)}
        elif isinstance(source_of(node), BaseUpdate):
            raise NotLinear(node)
        elif not is_noise_free(node) and any(arg in terms for arg in node.all_input_nodes):
            found = [terms.get(arg, {}) if isinstance(arg, Node) else {} for arg in node.args]
            args = [Value(x.graph, arg) if isinstance(arg, Node) else arg for arg in node.args]
            if not any(found):
                raise NotLinear(node)
            terms[node] = {}
            for source in dict.fromkeys(source for operand in found for source in operand):
                own = [operand.get(source) for operand in found]
                terms[node][source] = _combine(node, args, own, [bool(t) for t in found])
    return {source: term.a for source, term in terms.get(x.node, {}).items()}


def _times(a: Value | float, factor: Value | float) -> Value | float:
    return factor if type(a) is int and a == 1 else a * factor


def _combine(
    node: Node, args: list[Any], terms: list[_Summand | None], noised: list[bool]
) -> _Summand:
    """One source's term in a node. `noised` says which operands hold any source at all."""
    name = ops.op_name(node)
    noisy = [term for term in terms if term is not None]
    if any(term.moves != noisy[0].moves for term in noisy):
        raise NotLinear(node)
    a, moves = [0 if term is None else term.a for term in terms], noisy[0].moves
    if name == "add":
        return _Summand(a[0] + a[1] if len(noisy) == 2 else noisy[0].a, moves)
    if name == "sub":
        return _Summand(a[0] if terms[1] is None else a[0] - a[1], moves)
    if name == "neg":
        return _Summand(-a[0], moves)
    if name == "mul" and sum(noised) == 1:
        return _Summand(_times(noisy[0].a, args[terms.index(None)]), moves)
    if name == "truediv" and not noised[1]:
        return _Summand(a[0] / args[1], moves)
    if name == "where" and len(args) == 3 and not noised[0]:
        return _Summand(torch.where(args[0], 1.0 * a[1], 1.0 * a[2]), moves)
    if name == "detach" or (name in ops.CASTS and spec_of(node).dtype.is_floating_point):
        return noisy[0]
    if node.target is marks.direction and node.kwargs["clip"] is None:
        return noisy[0]
    if name in ops.REARRANGEMENTS and (not isinstance(a[0], Value) or a[0].spec.host):
        return _Summand(a[0], (*moves, node))
    raise NotLinear(node)
