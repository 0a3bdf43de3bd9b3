"""Move what depends on numbers alone out of the kernels."""

from __future__ import annotations

import itertools
import operator
from dataclasses import replace

from torch.fx import Node
from torch.fx.node import Argument, map_arg

from opake_compile.graph import marks, ops
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.spec import NUMBER, spec_of
from opake_compile.graph.value import Value

_TAKE_A_TENSOR = ("add", "sub", "mul", "truediv", "clamp_min", "clamp_max", "lt", "le", "gt", "ge")


def scalar_hoisting(graph: RuleGraph) -> None:
    """Have the kernels read each number from a table that the host fills once a step, in float64.

    Before:  m = mu′ · (1 / (1 − βᵗ))
    After:   m = mu′ · scalar[0]          with scalar[0] = 1 / (1 − βᵗ) on the host

    If the rule took a number out of the graph, as `float(lr)` does, its literals go into the
    table too. The next value then costs a trace, and no compile.
    """
    entries: dict[Node, Node] = {}
    integers = itertools.count()

    def entry(node: Node) -> Node:
        if spec_of(node).host and node not in entries:
            entries[node] = graph.mark(marks.scalar, Value(graph, node), index=len(entries)).node
        return entries.get(node, node)

    def as_node(arg: Argument) -> Argument:
        is_literal = type(arg) in (int, float)
        return graph.add(operator.add, (arg, 0), {}, NUMBER).node if is_literal else arg

    for node in graph.live():
        if spec_of(node).host or node.op == "placeholder":
            continue
        graph.line = node.meta["line"]
        if node.target is marks.integer:
            node.target, node.kwargs = marks.scalar, {"index": next(integers)}
            continue
        if graph.baked and ops.op_name(node) in _TAKE_A_TENSOR:
            dtypes = {spec_of(a).dtype for a in node.all_input_nodes if not spec_of(a).host}
            if dtypes == {graph.target.dtype}:
                node.args = tuple(map(as_node, node.args))
        operands = [spec_of(arg) for arg in node.all_input_nodes]
        node.args, node.kwargs = map_arg(node.args, entry), map_arg(node.kwargs, entry)
        if ops.is_narrow_scaling(ops.op_name(node), operands):
            _scale_before_rounding(graph, node)


def _scale_before_rounding(graph: RuleGraph, node: Node) -> None:
    """torch would round a table's entry to the value's dtype, which it does to no Python number."""
    kind, wide = spec_of(node), graph.target.dtype
    args = [Value(graph, arg).to(wide) for arg in node.args if isinstance(arg, Node)]
    exact = graph.add(node.target, args, {}, replace(kind, dtype=wide), opaque=kind.axes is None)
    node.op, node.target, node.args = "call_method", "to", (exact.node, kind.dtype)
