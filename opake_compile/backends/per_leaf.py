"""Running a kernel on one leaf after another, with tensors as its operands."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from opake_compile.backends.table import Launch, Table
from opake_compile.compiler.kernels import Kernel, Sizes

Body = Callable[[list[Tensor], Sizes], None]
"""Computes a kernel's results from its operands, and stores them."""


def _operands(table: Table, leaf: int, count: int | None = None) -> list[Tensor]:
    sizes, order = table.sizes[leaf], table.orders.get(leaf)
    pairs = zip(table.kernel.operands[:count], table.columns, strict=False)
    return [operand.view(column.tensors[leaf], sizes, order) for operand, column in pairs]


def launch(table: Table, bodies: dict[int, Body]) -> Launch:
    """Run each of these leaves' bodies, if the leaf takes part in the step."""
    kind = table.device.type if table.device.type != "meta" else "cpu"

    def run(leaves: Sequence[int]) -> None:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(kind, enabled=False):
            for leaf in leaves:
                if leaf in bodies:
                    bodies[leaf](_operands(table, leaf), table.sizes[leaf])

    return run


def differentiable(table: Table) -> Launch:
    """Put each result in the place of its destination, so that autograd and vmap can follow it."""
    kernel = table.kernel

    def run(leaves: Sequence[int]) -> None:
        with torch.autocast(table.device.type.replace("meta", "cpu"), enabled=False):
            for leaf in leaves:
                values = kernel.compute(*_operands(table, leaf, kernel.inputs))
                for value, i in zip(values, kernel.destinations, strict=True):
                    table.columns[i].tensors[leaf] = value

    return run


def eager(kernel: Kernel) -> Body:
    """The kernel, with torch's own operations."""

    def body(operands: list[Tensor], _: Sizes | None = None) -> None:
        for value, i in zip(kernel.compute(*operands), kernel.destinations, strict=True):
            operands[i].copy_(value)

    return body


_COMPILED: dict[Hashable, Callable[..., Sequence[Tensor] | None]] = {}
# An older Inductor can move a store ahead of a read of the old value, so it is given no stores.
_COMPILES_STORES = torch.__version__ >= "2.13"


def through_torch_compile(kernel: Kernel, on_failure: Callable[[Exception], None]) -> Body:
    """The kernel under the public `torch.compile`. It runs eagerly once that has failed."""
    plain = eager(kernel)
    failed: list[Exception] = []
    is_number = [not operand.dims for operand in kernel.operands]

    # Dynamo takes a 0-d float64 tensor for a Python float, and drops what is stored into it.
    def store(values: Sequence[Tensor], vectors: Sequence[Tensor]) -> None:
        for value, i in zip(values, kernel.destinations, strict=True):
            vectors[i].copy_(value)

    def stage(*vectors: Tensor) -> Sequence[Tensor] | None:
        operands = [t[0] if number else t for t, number in zip(vectors, is_number, strict=True)]
        values = kernel.compute(*operands)
        if not _COMPILES_STORES:
            return values
        store(values, vectors)
        return None

    def body(operands: list[Tensor], sizes: Sizes) -> None:
        if failed or 0 in sizes.values():
            plain(operands, sizes)
            return
        # Dynamo stops after 8 variants of one piece of code. It makes one for each pattern of
        # equal sizes and of ones, so each such pattern gets a copy of the code.
        shapes = [1, *(size for operand in operands for size in operand.shape)]
        key = (kernel.key, operands[0].device, *map(shapes.index, shapes))
        try:
            if key not in _COMPILED:
                code = stage.__code__.replace(co_name=f"stage{len(_COMPILED)}")
                copy = types.FunctionType(code, globals(), closure=stage.__closure__)
                _COMPILED[key] = torch.compile(copy, dynamic=True, fullgraph=True)
            vectors = [torch.atleast_1d(operand).detach() for operand in operands]
            if values := _COMPILED[key](*vectors):
                # Inductor may drop a copy, and hand back an operand that a store will overwrite.
                held = {vector.untyped_storage().data_ptr() for vector in vectors}
                values = [
                    v.clone() if v.untyped_storage().data_ptr() in held else v for v in values
                ]
                store(values, vectors)
        except Exception as error:
            if type(error) is RuntimeError and key in _COMPILED:  # it ran, and may have written
                raise
            failed.append(error)
            on_failure(error)
            plain(operands, sizes)

    return body
