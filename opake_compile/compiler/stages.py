"""Cutting a graph into stages, of which only the last writes."""

from __future__ import annotations

import math
import operator
import uuid
from dataclasses import dataclass

import torch.fx
from torch.fx import Node
from torch.fx.node import Target as FxTarget
from torch.fx.node import map_arg

from opake_compile.graph import marks, ops
from opake_compile.graph.blocks import is_window
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.sources import Constant, Kept, Source, Total, source_of
from opake_compile.graph.spec import spec_of
from opake_compile.graph.walk import ancestors, copy_into

_PROCESS = uuid.uuid4()


@dataclass(eq=False)
class Stage:
    """A piece of a graph that runs without waiting for other leaves or processes.

    Attributes:
        inputs: Nodes of the whole graph: its inputs, and results of earlier stages.
        outputs: Nodes of the whole graph. For an exchange, the stage gives this leaf's part of
            it; for a store, the value before rounding.
        module: Takes the host's scalars, its integers and the inputs, and returns the outputs.
        signature: Equal for stages that compute the same, whichever rule they came from.
        splits: Slices of a leaf along its first axis can each be run on their own.
    """

    inputs: list[Node]
    outputs: list[Node]
    module: torch.fx.GraphModule
    writes: bool
    signature: str
    splits: bool


def input_source(node: Node) -> Source:
    """Where a stage's input comes from."""
    if node.target is marks.global_sum:
        return Total(str(node.kwargs["name"]))
    return source_of(node) or Kept(node)


def is_per_leaf(node: Node) -> bool:
    """Whether each leaf has its own value of a stage's input."""
    return node.target is not marks.global_sum and not isinstance(source_of(node), Constant)


def is_cheap(node: Node) -> bool:
    """Whether a node is elementwise, or only adds or drops dimensions of size one."""
    name = ops.op_name(node)
    if node.op == "placeholder" or node.target is marks.extent or ops.is_elementwise(name):
        return True
    if node.meta.get("opaque") or name in ("transpose", "block_scales"):
        return False
    before, after = spec_of(node.all_input_nodes[0]).shape, spec_of(node).shape
    return [n for n in before if n != 1] == [n for n in after if n != 1]


def _is_nearly_a_leaf(graph: RuleGraph, node: Node) -> bool:
    """Whether a value lacks only short axes of its leaf, so that to keep it would take much."""
    axes = spec_of(node).axes
    if axes is None or node.meta.get("opaque") or len(graph.shape) < 3 or spec_of(node).blocks_of:
        return False
    return all(a in axes or size == 1 or is_window(a, size) for a, size in enumerate(graph.shape))


def _is_scalar(node: Node) -> bool:
    return node.target is marks.scalar


def cut(graph: RuleGraph, results: list[Node]) -> list[Stage]:
    """The stages that compute the results, which are stores.

    A node's level is the number of exchanges before it. Matmuls, and values that are much smaller
    than the leaf, are computed at their level and kept. The rest is recomputed by each
    stage that needs it, so nothing the size of the model is stored on the way. The writes get a
    stage with nothing to keep, because Inductor makes temporaries when writes meet reductions.
    """
    sums = [value.node for value in graph.find(marks.global_sum)]
    nodes = ancestors([*results, *sums], stop=_is_scalar)
    level: dict[Node, int] = {}
    from_leaf: set[Node] = set()
    for node in nodes:
        args = [] if _is_scalar(node) else node.all_input_nodes
        level[node] = max((level[arg] for arg in args), default=0)
        level[node] += node.target in marks.EXCHANGES
        if is_per_leaf(node) and (node.op == "placeholder" or not from_leaf.isdisjoint(args)):
            from_leaf.add(node)

    large = {node for node in nodes if _is_nearly_a_leaf(graph, node)}
    heavy = {n for n in nodes if n.target not in marks.EXCHANGES and not is_cheap(n)} - large
    last = max([*level.values(), *(level[node] + 1 for node in heavy)])
    small = {
        node
        for node in from_leaf - large
        if math.prod(spec_of(node).shape) < math.prod(graph.shape)
        and node.target not in (marks.store, marks.extent)
    }
    outputs: list[dict[Node, None]] = [{} for _ in range(last)] + [dict.fromkeys(results)]
    for node in nodes:
        if node.target in marks.EXCHANGES:
            outputs[level[node] - 1][node] = None

    stages = []
    for index in range(last, -1, -1):

        def is_input(node: Node, index: int = index) -> bool:
            if node.target in marks.EXCHANGES:
                return level[node] <= index
            is_kept = (node in heavy or node in small) and level[node] < index
            return is_kept or node.op == "placeholder" or _is_scalar(node)

        needed = [n for n in ancestors(outputs[index], stop=is_input) if is_input(n)]
        inputs = [node for node in needed if not _is_scalar(node)]
        for node in inputs:
            if node.op != "placeholder" and node.target not in marks.EXCHANGES:
                outputs[level[node]][node] = None
        if not any(map(is_per_leaf, inputs)):  # something has to say how many leaves there are
            inputs.append(graph.grad.node)
        scalars = list(filter(_is_scalar, needed))
        stages.append(_stage(inputs, scalars, list(outputs[index]), writes=index == last))
    return stages[::-1]


def after_the_sums(results: list[Node]) -> Stage:
    """A stage for numbers that need only global sums and the host's scalars."""
    nodes = ancestors(results, stop=lambda n: _is_scalar(n) or n.target is marks.global_sum)
    sums = [node for node in nodes if node.target is marks.global_sum]
    return _stage(sums, list(filter(_is_scalar, nodes)), results, writes=False)


def _keeps_first_axis(node: Node) -> bool:
    """Whether a node gives for a slice of the leaf what it gives for the whole, or a part of it."""
    if node.target is marks.extent or node.kwargs.get("stochastic") and not spec_of(node).full:
        return False
    if any(spec_of(n).blocks_of and spec_of(n).axes != (0, None) for n in node.all_input_nodes):
        return False
    has_it = any(0 in (spec_of(arg).axes or ()) for arg in node.all_input_nodes)
    if node.target is marks.global_sum:
        return has_it
    # An outer product has the axis twice, and pairs each slice with every other.
    return not has_it or (spec_of(node).axes or ()).count(0) == 1


def _spelling(target: FxTarget) -> str:
    """A function's name, which is the same in every process unless its code could differ."""
    if isinstance(target, str):
        return target
    module = str(getattr(target, "__module__", None) or "torch")
    name = f"{module}.{getattr(target, '__qualname__', '')}.{ops.op_name(target)}"
    is_known = module.partition(".")[0] in ("torch", "_operator", "opake_compile")
    return name if is_known else f"{name} {id(target)} {_PROCESS}"


def _stage(inputs: list[Node], scalars: list[Node], outputs: list[Node], writes: bool) -> Stage:
    graph = torch.fx.Graph()
    floats, integers = graph.placeholder("scalars"), graph.placeholder("integers")
    copies = {node: graph.placeholder(f"input{i}") for i, node in enumerate(inputs)}
    for node in scalars:
        table = integers if spec_of(node).dtype == torch.int64 else floats
        copies[node] = graph.call_function(operator.getitem, (table, node.kwargs["index"]))
        if spec_of(node).dtype == torch.bool:
            copies[node] = graph.call_function(operator.ne, (copies[node], 0))
    results = [node.all_input_nodes[0] if writes else node for node in outputs]
    copy_into(graph, results, copies)
    graph.output(tuple(copies[node] for node in results))

    splits = all(map(_keeps_first_axis, (copies.keys() - {*inputs, *scalars}) | {*outputs}))
    place = {node: f"%{i}" for i, node in enumerate(graph.nodes)}
    calls = [
        (_spelling(node.target), map_arg((node.args, dict(node.kwargs)), place.__getitem__))
        for node in graph.nodes
    ]
    return Stage(inputs, outputs, torch.fx.GraphModule({}, graph), writes, repr(calls), splits)
