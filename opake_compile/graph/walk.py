"""Walking a graph, and copying parts of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch.fx
from torch.fx import Node

from opake_compile.errors import RuleError


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they need, inputs first. A `stop` node is listed but not entered."""
    done: dict[Node, None] = {}
    entered = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, leaving = stack.pop()
        if leaving or (stop is not None and stop(node)):
            done[node] = None
        elif node not in done:
            if node in entered:
                raise RuleError(f"The graph has a cycle through {node.name}.")
            entered.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.all_input_nodes))
    return list(done)


def copy_into(graph: torch.fx.Graph, roots: Sequence[Node], copies: dict[Node, Node]) -> None:
    """Copy what the roots need into another graph. `copies` holds the inputs, and is added to."""
    for node in ancestors(roots, stop=copies.__contains__):
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
