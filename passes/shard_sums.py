"""Complete the reductions that run over an axis that is split among processes."""

from __future__ import annotations

import functools
import math

from opake_compile.graph import marks, ops
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.spec import spec_of
from opake_compile.graph.value import Value

_NORMS = ("norm", "linalg_vector_norm")


def shard_sums(graph: RuleGraph) -> None:
    """Turn sums, means and L2 norms over a sharded axis into a local sum and an all-reduce.

    Before:  col = q.mean(0)
    After:   col = shard_sum(q.sum(0)) / shape[0]

    If anything else in the rule reaches across shards, the graph is left as it is and marked as
    needing whole leaves, which the runtime then gathers.
    """
    sharded = graph.target.sharded_axes
    if not sharded:
        return
    rewrites = []
    for node in graph.live():
        name = ops.op_name(node)
        if node.meta.get("opaque") or spec_of(node).axes is None:
            graph.needs_whole_leaf = True
        elif node.op != "placeholder" and name in ops.REDUCTIONS:
            axes = spec_of(node.all_input_nodes[0]).axes or ()
            dims, keepdim, order = ops.reduction(name, len(axes), node.args, node.kwargs)
            if not sharded.isdisjoint(axes[dim] for dim in dims):
                is_sum = name in ("sum", "mean") or (name in _NORMS and order in (None, 2, "fro"))
                graph.needs_whole_leaf |= not is_sum
                rewrites.append((Value(graph, node), dims, keepdim))
    if not graph.needs_whole_leaf:
        for value, dims, keepdim in rewrites:
            graph.replace(value, functools.partial(_across_shards, graph, dims, keepdim))


def _across_shards(graph: RuleGraph, dims: list[int], keepdim: bool, reduced: Value) -> Value:
    name, x = ops.op_name(reduced.node), reduced.operand
    axes = tuple(a for dim, a in enumerate(x.spec.axes or ()) if dim in dims and a is not None)
    x = x.to(graph.target.dtype)
    local = (x * x if name in _NORMS else x).sum(dims, keepdim)
    total = graph.mark(marks.shard_sum, local, axes=axes)
    if name == "mean":
        total = total / math.prod(graph.size(axis) for axis in axes)
    return (total.sqrt() if name in _NORMS else total).to(reduced.dtype)
