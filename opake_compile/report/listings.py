"""The source that a report shows."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
from collections.abc import Iterable, Iterator

from opake_compile.graph.source import Line
from opake_compile.report.contents import Listing
from opake_compile.report.graphs import Graph
from opake_compile.tracing.config import RuleConfig


def listings_of(configs: Iterable[RuleConfig], graphs: list[Graph]) -> list[Listing]:
    """The rules, and each helper of theirs that computes a value or tests the step."""
    found = list({part: None for config in dict.fromkeys(configs) for part in _own(config)})
    lines = {e.line for graph in graphs for step in graph.passes for e in step.equations}
    for line in sorted(filter(None, lines.union(*(graph.tests for graph in graphs)))):
        if line.text and not any(part.has(line) for part in found):
            found.append(_around(line))
    return found


def _own(config: RuleConfig) -> Iterator[Listing]:
    """The source of a rule, of its bases and of the user's passes."""
    for function in filter(inspect.isfunction, (config.function, *config.options.passes)):
        try:
            lines, first = inspect.getsourcelines(function)
        except OSError:  # typed at a prompt
            continue
        yield Listing(function.__code__.co_filename, first, "".join(lines))
    for base in config.bases.values():
        yield from _own(base)


def _around(line: Line) -> Listing:
    """The innermost function that has a line, or else the line alone."""
    lines, spans = linecache.getlines(line.file), []
    with contextlib.suppress(SyntaxError):  # the file has changed, or is a notebook's cell
        spans = [
            (node.lineno, node.end_lineno)
            for node in ast.walk(ast.parse("".join(lines)))
            if isinstance(node, ast.FunctionDef)
            and node.lineno <= line.number <= (node.end_lineno or 0)
        ]
    first, last = max(spans, default=(line.number, line.number))
    return Listing(line.file, first, "".join(lines[first - 1 : last]))
