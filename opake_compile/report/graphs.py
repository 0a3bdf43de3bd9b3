"""A rule's graph after each pass, and its stages."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch.fx
from torch.fx import Node

from opake_compile.compiler.program import build_graph
from opake_compile.compiler.stages import cut
from opake_compile.graph import marks
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.spec import Shape, Target
from opake_compile.graph.walk import copy_into
from opake_compile.report.equations import Equation, Printer
from opake_compile.tracing.recipe import Hypers, Recipe


@dataclass
class Pass:
    """The graph as one pass left it. The first is the trace.

    Attributes:
        graph_module: Takes the graph's inputs, each a tensor, and returns a dict of the new state
            and the result. An input's `node.meta["label"]` is its name in the equations.
    """

    name: str
    equations: list[Equation]
    added: list[Equation]
    removed: list[Equation]
    graph_module: torch.fx.GraphModule = field(repr=False)

    def __str__(self) -> str:
        return "\n".join(map(str, self.equations))


@dataclass
class StageInfo:
    """A sweep over the leaves. Only the last one writes."""

    reads: list[str]
    gives: list[str]
    writes: bool

    def __str__(self) -> str:
        verb = "writes" if self.writes else "gives"
        return f"reads {', '.join(self.reads)}; {verb} {', '.join(self.gives)}"


@dataclass
class Graph:
    """The rule for one class of leaves."""

    leaves: list[str]
    passes: list[Pass]
    stages: list[StageInfo]


def _module(graph: RuleGraph) -> torch.fx.GraphModule:
    fx, results = torch.fx.Graph(), [*graph.writes.values(), graph.update]
    copies = {node: fx.node_copy(node) for node in graph.live() if node.op == "placeholder"}
    copy_into(fx, results, copies)
    state = {name: copies[node] for name, node in graph.writes.items()}
    fx.output({"state": state, "result": copies[graph.update]})
    return torch.fx.GraphModule({}, fx)


def describe_graph(recipe: Recipe, hypers: Hypers, shape: Shape, target: Target) -> Graph:
    """Trace a rule again, and keep the graph after each pass."""
    printer = Printer()
    passes: list[Pass] = []

    def observe(name: str, graph: RuleGraph) -> None:
        now = printer.equations(graph)
        before = passes[-1].equations if passes else now
        old, new = set(map(str, before)), set(map(str, now))
        added, removed = (
            [e for e in now if str(e) not in old],
            [e for e in before if str(e) not in new],
        )
        passes.append(Pass(name, now, added, removed, _module(graph)))

    graph = build_graph(recipe, hypers, shape, target, observe)
    titles = [equation.name for equation in passes[-1].equations if equation.result]
    results = zip([*graph.writes.values(), graph.update], titles, strict=True)
    stored = {node: title for node, title in results if node.target is marks.store}

    def names(nodes: list[Node]) -> list[str]:
        return [stored.get(node) or printer.text(node) for node in nodes]

    stages = cut(graph, list(stored))
    return Graph(
        [], passes, [StageInfo(names(s.inputs), names(s.outputs), s.writes) for s in stages]
    )
