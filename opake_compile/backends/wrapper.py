"""Reading the Python module that Inductor writes around its kernels."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

_ALIGNMENT = 64


class Buffer(NamedTuple):
    """A place in one of the operands or, if `operand` is `None`, in a row's scratch memory."""

    operand: int | None
    offset: int
    itemsize: int


class Call(NamedTuple):
    """A call of a generated kernel."""

    kernel: str
    args: tuple[Buffer | int, ...]


class Wrapper:
    """The kernels of a module, and what its `call` function does with them.

    Attributes:
        kernels: The source of each, by name.
        rest: The module without them.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.kernels: dict[str, str] = {}
        module = ast.parse(source)
        self.rest = ast.Module([], [])
        for statement in module.body:
            match statement:
                case ast.Assign(
                    [ast.Name(name)],
                    ast.Call(ast.Attribute(ast.Name("async_compile")), [_, ast.Constant(text)]),
                ):
                    self.kernels[name] = str(text)
                case _:
                    self.rest.body.append(statement)
        functions = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef))
        call = next(function for function in functions if function.name == "call")
        call.args.args = call.args.args[-1:]  # it may be a method
        self._call = compile(ast.Module([call], []), "<Inductor's call>", "exec")

    def replay(
        self, sizes: Sequence[int], dtypes: Sequence[torch.dtype]
    ) -> tuple[list[Call], int] | None:
        """The calls that it makes for these sizes, and the bytes of scratch memory that it takes.

        `None` if it does anything but allocate and call its own kernels, as for a matmul.
        """
        calls: list[Call] = []
        used = 0

        def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Buffer:
            nonlocal used
            last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            start, size = used, max(last + 1, 0) * dtype.itemsize
            used += size + -size % _ALIGNMENT
            return Buffer(None, start, dtype.itemsize)

        def reinterpret(
            buffer: Buffer, shape: Sequence[int], strides: Sequence[int], offset: int
        ) -> Buffer:
            return buffer._replace(offset=buffer.offset + offset * buffer.itemsize)

        def record(name: str, *args: Buffer | int, stream: object = None) -> None:
            if not all(isinstance(arg, (Buffer, int)) for arg in args):
                raise TypeError
            calls.append(Call(name, args))

        scope: dict[str, Any] = {name: functools.partial(record, name) for name in self.kernels}
        for kernel in scope.values():
            kernel.run = functools.partial(record, *kernel.args)
        cuda = SimpleNamespace(_DeviceGuard=contextlib.nullcontext, set_device=lambda _: None)
        kinds = {name: kind for name, kind in vars(torch).items() if type(kind) is torch.dtype}
        scope.update(
            torch=SimpleNamespace(cuda=cuda, **kinds),
            math=math,
            empty_strided_cpu=allocate,
            empty_strided_cuda=allocate,
            reinterpret_tensor=reinterpret,
            copy_if_misaligned=lambda buffer: buffer,
            get_raw_stream=lambda _: None,
        )
        exec(self._call, scope)
        try:
            scope["call"]([*sizes, *(Buffer(i, 0, d.itemsize) for i, d in enumerate(dtypes))])
        except (NameError, AttributeError, TypeError):
            return None
        return calls, used
