"""Remove the marks that only informed earlier passes."""

from __future__ import annotations

from opake_compile.graph import marks
from opake_compile.graph.graph import RuleGraph


def drop_hints(graph: RuleGraph) -> None:
    """Replace each hint with its operand.

    Before:  u = direction(m / sqrt(second_moment(nu′)))
    After:   u = m / sqrt(nu′)
    """
    for hint in marks.HINTS:
        for marked in graph.find(hint):
            graph.replace(marked, lambda value: value.operand.to(value.dtype))
