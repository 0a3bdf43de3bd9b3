"""Tracing a tensor function to the graph that Inductor takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

_MOST_ROUNDS = 4


def capture(
    compute: Callable[..., Sequence[Tensor]],
    destinations: Sequence[int],
    sizes: Sequence[int | torch.SymInt],
    operands: Sequence[Tensor],
) -> GraphModule:
    """The graph of `compute`, with the sizes as its first inputs, and its results stored.

    Inductor takes no mutation but those stores. Many operations mutate inside their
    decomposition, and so may what they decompose into, so this goes on until none is left.
    """

    def traced(function: Callable[..., object]) -> GraphModule:
        module: GraphModule = make_fx(function, select_decomp_table())(*sizes, *operands)
        return module

    with enable_python_dispatcher():
        module = traced(lambda *args: compute(*args[len(sizes) :]))
        for _ in range(_MOST_ROUNDS):
            if _mutates(module):
                module = traced(torch.func.functionalize(module))
    if _mutates(module):
        raise NotImplementedError("An operation of the rule mutates a tensor inside torch.")

    graph, output = module.graph, module.graph.output_node()
    inputs = graph.find_nodes(op="placeholder")[len(sizes) :]
    results: Any = output.args[0]
    with graph.inserting_before(output):
        for result, i in zip(results, destinations, strict=True):
            store = graph.call_function(torch.ops.aten.copy_.default, (inputs[i], result))
            store.meta["val"] = inputs[i].meta["val"]
    output.args = ((),)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default  # Inductor picks the layouts
    graph.eliminate_dead_code()
    module.recompile()
    return module


def _mutates(module: GraphModule) -> bool:
    schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
    return any(schema is not None and schema.is_mutable for schema in schemas)
