"""Having Inductor write a function's code, for sizes that are left open.

This enters `torch.compile`'s stack below Dynamo and AOTAutograd. The graph is known and needs no
gradient, their checks cost more than a small kernel, and Dynamo gives up after 8 variants.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import fake_tensor_prop
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from opake_compile._torch.capture import capture
from opake_compile._torch.cpp_tuning import tuned_for_cpu
from opake_compile._torch.imagined_gpu import imagined_gpu
from opake_compile._torch.session import session


class _Lowering(GraphLowering):
    def run_node(self, n: Node) -> object:
        result: Any = super().run_node(n)
        if n.meta.get("compute_once"):
            result.realize()
        return result


def _mark_broadcasts(module: torch.fx.GraphModule) -> None:
    """Compute a small value once, where Inductor would redo it for each element that it meets."""

    def dims(node: Node) -> int:
        return sum(not isinstance(n, int) or n != 1 for n in node.meta["val"].shape)

    def is_elementwise(node: Node) -> bool:
        return torch.Tag.pointwise in getattr(node.target, "tags", ())

    for node in filter(is_elementwise, module.graph.nodes):
        for arg in node.all_input_nodes if isinstance(node.meta["val"], Tensor) else ():
            while getattr(arg.target, "is_view", False):
                arg = arg.all_input_nodes[0]
            value = arg.meta.get("val")
            if is_elementwise(arg) and isinstance(value, Tensor) and value.is_floating_point():
                if dims(arg) < dims(node):
                    arg.meta["compute_once"] = True


def write_code(
    compute: Callable[..., Sequence[Tensor]],
    destinations: Sequence[int],
    operands: Sequence[tuple[Sequence[int | str], torch.dtype]],
    hints: Mapping[str, int],
    device: torch.device,
    short_rows: bool,
    costly_loads: bool = False,
) -> tuple[str, list[str]]:
    """Inductor's Python module, and the conditions on the sizes under which it is right.

    The module's `call` takes one list: the open sizes, and then the operands. Nothing is built,
    so the device need not exist.

    Args:
        operands: The sizes and dtype of each. All are contiguous; a name is a size left open.
        hints: An example of each open size, from which Inductor plans its loops.
        short_rows: One block of threads can sum a whole operand.
        costly_loads: A load may become a long piece of code, so no sum is to be unrolled.
    """
    settings: dict[str, object] = {"split_reductions": not short_rows}
    if costly_loads:
        settings["unroll_reductions_threshold"] = 1
    with session(settings), contextlib.ExitStack() as stack:
        shapes = ShapeEnv(duck_shape=False)
        fake = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
        sizes: dict[int | str, Any] = {}
        for name, hint in hints.items():
            source = ConstantSource(name)
            symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            sizes[name] = shapes.create_symintnode(symbol, hint=hint, source=source)
        symbols = {name: size.node.expr for name, size in sizes.items()}

        def examples(device: torch.device | str) -> list[Tensor]:
            return [
                torch.empty([sizes.get(n, n) for n in dims], dtype=dtype, device=device)
                for dims, dtype in operands
            ]

        with fake:  # a build of torch without CUDA cannot trace for it, but can write for it
            module = capture(compute, destinations, list(sizes.values()), examples("cpu"))
        if device.type == "cpu":
            _mark_broadcasts(module)
            stack.enter_context(tuned_for_cpu())
        else:
            stack.enter_context(imagined_gpu())
            for node in module.graph.nodes:
                if "device" in node.kwargs:
                    node.update_kwarg("device", device)
            module.recompile()
        with fake:
            inputs = [*sizes.values(), *examples(device)]
        with tracing(TracingContext(fake)), V.set_fake_mode(fake), DebugContext():
            fake_tensor_prop(module, inputs)
            lowering = _Lowering(module, inputs, shapes, is_inference=True)
            with V.set_graph_handler(lowering):
                lowering.run(*inputs)
                text = lowering.codegen()[0].value
    for name, tensor in lowering.constants.items():
        kind = f"dtype={tensor.dtype}, device={str(tensor.device)!r}"
        empty = f"torch.empty_strided({tuple(tensor.shape)}, {tensor.stride()}, {kind})"
        values = f"torch.tensor({tensor.flatten().tolist()}, {kind}).view({tuple(tensor.shape)})"
        text += f"\n{name} = {empty}.copy_({values})\n"
    names = {symbol: type(symbol)(name, **symbol.assumptions0) for name, symbol in symbols.items()}
    return text, [PythonPrinter().doprint(guard.expr.xreplace(names)) for guard in shapes.guards]
