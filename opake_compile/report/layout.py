"""Where the boxes and arrows of a graph go. Graphviz sees only their sizes, and never a name."""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import pygraphviz

from opake_compile.graph.equations import Equation

# In pixels, for the page's 12 px monospace.
_CHARACTER, _LINE, _PADDING = 7.3, 15, 7
_COLUMNS = 24
_POINTS_PER_INCH = 72


class Drawing(NamedTuple):
    """A drawing without its text, in pixels from the top left.

    Attributes:
        boxes: The left, top, width and height of each.
        arrows: The boxes that each joins, and its SVG path.
    """

    width: int
    height: int
    boxes: list[tuple[int, int, int, int]]
    arrows: list[tuple[int, int, str]]


def label(equation: Equation) -> list[str]:
    """The lines of an equation's box."""
    return textwrap.wrap(str(equation), _COLUMNS, break_long_words=False, break_on_hyphens=False)


def lay_out(equations: Sequence[Equation]) -> Drawing:
    """A box for each equation, and an arrow to it from each one that it needs."""
    named = {equation.name: i for i, equation in enumerate(equations) if not equation.result}
    edges = [(named[name], i) for i, e in enumerate(equations) for name in e.needs if name in named]
    # Widths go up in steps, so graphs that differ in a few digits share one run of Graphviz.
    sizes = [
        (2 * math.ceil(max(map(len, lines)) / 2), len(lines)) for lines in map(label, equations)
    ]
    return _arranged(tuple(sizes), tuple(edges))


@functools.lru_cache(maxsize=256)
def _arranged(sizes: tuple[tuple[int, int], ...], edges: tuple[tuple[int, int], ...]) -> Drawing:
    graph = pygraphviz.AGraph(directed=True, ranksep=0.3, nodesep=0.15)
    graph.node_attr.update(shape="box", fixedsize=True, label="")
    graph.edge_attr.update(dir="none")
    pixels = [(round(n * _CHARACTER) + 2 * _PADDING, rows * _LINE + _PADDING) for n, rows in sizes]
    for i, (wide, high) in enumerate(pixels):
        graph.add_node(i, width=wide / _POINTS_PER_INCH, height=high / _POINTS_PER_INCH)
    graph.add_edges_from(edges)
    graph.layout(prog="dot")
    _, _, width, height = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> tuple[int, int]:
        x, y = map(float, text.split(","))
        return round(x), round(height - y)

    boxes = []
    for i, (wide, high) in enumerate(pixels):
        x, y = point(graph.get_node(i).attr["pos"])
        boxes.append((x - wide // 2, y - high // 2, wide, high))
    arrows = []
    for edge in edges:
        start, *curve = (
            "{},{}".format(*point(p)) for p in graph.get_edge(*edge).attr["pos"].split()
        )
        arrows.append((*edge, f"M{start}C{' '.join(curve)}"))
    return Drawing(round(width), round(height), boxes, arrows)
