"""Widen what is loaded, and round once, at the store."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Node

from opake_compile.graph import marks
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.source import Line
from opake_compile.graph.value import Value


def precision(graph: RuleGraph) -> None:
    """Make loads and stores explicit. In place, the result becomes the new parameter.

    Before:  mu′ = β·mu + (1 − β)·g;                    update = −lr·mu′
    After:   m = β·load(mu) + (1 − β)·load(g);  mu′ = store(m);  p′ = store(load(p) − lr·m)

    Stores to bfloat16 of state and of parameters round stochastically. An update that is handed
    to the caller rounds to nearest.
    """
    target = graph.target
    # Taken first: a result that is an input has no line, and its load would lend it another's.
    lines = {name: n.meta["line"] or graph.slots[name].line for name, n in graph.writes.items()}
    graph.line = update_line = graph.update.meta["line"] or graph.line
    if target.in_place:
        graph.update = (graph.param + Value(graph, graph.update)).node

    for node in graph.live():
        value, (role, _) = Value(graph, node), node.meta.get("source", ("", None))
        stored = {"param": target.param_dtype, "state": target.storage_dtype(value.spec)}
        may_differ = role in ("grad", "squares", "foreign")  # their dtype is the caller's choice
        if may_differ or (not value.spec.host and stored.get(role, value.dtype) != value.dtype):
            graph.replace(value, lambda x: graph.mark(marks.load, x, dtype=x.dtype))

    def store(node: Node, dtype: torch.dtype, persists: bool, line: Line | None) -> Node:
        graph.line = line
        value = Value(graph, node)
        stochastic = persists and target.stochastic_rounding and dtype == torch.bfloat16
        kind = replace(value.spec, dtype=dtype)
        return graph.mark(marks.store, value, kind, dtype=dtype, stochastic=stochastic).node

    for name, node in graph.writes.items():
        if not graph.slots[name].spec.host:
            dtype = target.storage_dtype(graph.slots[name].spec)
            graph.writes[name] = store(node, dtype, True, lines[name])
    graph.update = store(graph.update, target.param_dtype, target.in_place, update_line)
