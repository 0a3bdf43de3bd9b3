"""A rule's graph after each pass, and its stages."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field

import torch.fx
from torch.fx import Node

from opake_compile.compiler.program import build_graph
from opake_compile.compiler.stages import cut
from opake_compile.graph import marks
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.spec import Shape, Target
from opake_compile.graph.walk import copy_into
from opake_compile.passes import PASSES
from opake_compile.report.equations import Equation, Printer
from opake_compile.report.symbols import Symbol, gist, symbols_of
from opake_compile.tracing.recipe import Hypers, Recipe


@dataclass
class Pass:
    """The graph as one pass left it. The first is the trace.

    Attributes:
        graph_module: Takes the graph's inputs, each a tensor, and returns a dict of the new state
            and the result. An input's `node.meta["label"]` is its name in the equations.
        purpose: The first line of its docstring, or of its module's if it is built in.
        symbols: The inputs and functions that the rule's own arguments do not explain.
    """

    name: str
    equations: list[Equation]
    added: list[Equation]
    removed: list[Equation]
    graph_module: torch.fx.GraphModule = field(repr=False)
    purpose: str = ""
    symbols: list[Symbol] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join(map(str, self.equations))

    def diff(self) -> list[tuple[str, Equation]]:
        """The equations, each "same", "added" or "changed", with the old ones among them.

        An old one is "replaced", right above what it became, or "removed", at the top.
        """
        # The update is paired by its place, the last, since a step in place renames it to `p`.
        update = self.equations[-1]
        updates = [update, *self.removed[-1:]] if update in self.added else []

        def identity(equation: Equation) -> tuple[str, bool] | None:
            return None if equation in updates else (equation.name, equation.result)

        old = {identity(equation): equation for equation in self.removed}
        rows = []
        for equation in self.equations:
            if equation not in self.added:
                rows.append(("same", equation))
            elif before := old.pop(identity(equation), None):
                rows += [("replaced", before), ("changed", equation)]
            else:
                rows.append(("added", equation))
        return [("removed", equation) for equation in old.values()] + rows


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
    """The rule for one class of leaves.

    Attributes:
        equations: What runs: the last pass's, less the marks for loads, stores and the host.
        condition: The steps that take it, such as `t % k == 0`, if the rule tests the step.
    """

    leaves: list[str]
    passes: list[Pass]
    stages: list[StageInfo]
    equations: list[Equation] = field(default_factory=list)
    condition: str = ""

    @property
    def when(self) -> str:
        """The condition, as the end of a title."""
        return f", when {self.condition}" if self.condition else ""


def _module(graph: RuleGraph) -> torch.fx.GraphModule:
    fx, results = torch.fx.Graph(), [*graph.writes.values(), graph.update]
    copies = {node: fx.node_copy(node) for node in graph.live() if node.op == "placeholder"}
    copy_into(fx, results, copies)
    state = {name: copies[node] for name, node in graph.writes.items()}
    fx.output({"state": state, "result": copies[graph.update]})
    return torch.fx.GraphModule({}, fx)


def describe_graph(
    recipe: Recipe, hypers: Hypers, shape: Shape, target: Target, branch: int = 0
) -> Graph:
    """Trace a rule again, and keep the graph after each pass."""
    printer = Printer()
    passes: list[Pass] = []
    purposes = {f.__name__: gist(inspect.getmodule(f)) for f in PASSES}
    purposes |= {getattr(f, "__name__", ""): gist(f) for f in recipe.options.passes}
    purposes["trace"] = "Record the rule as it was written."

    def observe(name: str, graph: RuleGraph) -> None:
        now = printer.equations(graph)
        before = passes[-1].equations if passes else now
        old, new = set(map(str, before)), set(map(str, now))
        added, removed = (
            [e for e in now if str(e) not in old],
            [e for e in before if str(e) not in new],
        )
        purpose, symbols = purposes.get(name, ""), symbols_of(graph, printer.names)
        passes.append(Pass(name, now, added, removed, _module(graph), purpose, symbols))

    graph = build_graph(recipe, hypers, shape, target, observe, branch)
    titles = [equation.name for equation in passes[-1].equations if equation.result]
    results = zip([*graph.writes.values(), graph.update], titles, strict=True)
    stored = {node: title for node, title in results if node.target is marks.store}

    def names(nodes: list[Node]) -> list[str]:
        return [stored.get(node) or printer.text(node) for node in nodes]

    stages = [
        StageInfo(names(stage.inputs), names(stage.outputs), stage.writes)
        for stage in cut(graph, list(stored))
    ]
    return Graph(
        [], passes, stages, printer.equations(graph, plain=True), Printer().condition(graph)
    )
