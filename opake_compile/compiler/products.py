"""Matrix products in bfloat16, on a CPU that has no instructions for them.

There torch's own are many times slower than in float32. They add in float32 anyway, so widening
the factors and rounding the product gives the same result, up to the order of the sum.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Graph, GraphModule, Node

from opake_compile.compiler.stages import Stage
from opake_compile.graph import ops
from opake_compile.graph.spec import spec_of

_PRODUCTS = {"matmul", "linalg_matmul", "mm", "bmm", "mv", "einsum", "tensordot", "linear"}
_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")


def has_bfloat16(device: torch.device) -> bool:
    """Whether a device is known to multiply in bfloat16."""
    found: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type != "cpu" or any(map(found.get, _INSTRUCTIONS))


def for_device(stage: Stage, device: torch.device) -> Stage:
    """The stage, with its products widened if that is faster on the device."""
    narrow = {
        node
        for node in stage.module.graph.nodes
        if ops.op_name(node) in _PRODUCTS and spec_of(node).dtype == torch.bfloat16
    }
    if not narrow or has_bfloat16(device):
        return stage
    graph, copies = Graph(), dict[Node, Node]()
    for node in stage.module.graph.nodes:
        if node in narrow:
            wide = {arg: graph.call_method("float", (copies[arg],)) for arg in node.all_input_nodes}
            product = graph.node_copy(node, wide.__getitem__)
            copies[node] = graph.call_method("to", (product, torch.bfloat16))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return replace(stage, module=GraphModule({}, graph), signature=f"{stage.signature} widened")
