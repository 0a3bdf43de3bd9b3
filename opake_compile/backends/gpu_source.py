"""Inductor's Triton kernels, each under a small one that loads a row and calls it."""

from __future__ import annotations

import ast
import re
from typing import Any

import torch

from opake_compile.backends import gpu_noise
from opake_compile.backends.lowering import Code
from opake_compile.backends.rows import RowLayout
from opake_compile.backends.wrapper import Buffer, Call
from opake_compile.compiler.kernels import LENGTH, WIDTH

_TYPES = {"fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_STREAM = ("leaf", "worker", "start", "count")


def _type(name: str) -> str:
    kind, bits = re.findall(r"([a-z]+)(\d+)", name)[0]
    return f"tl.{_TYPES[kind]}{bits}"


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class TritonKernel:
    """One of Inductor's kernels, and the shape of its launch.

    Attributes:
        head: The imports and helpers before it.
        parameters: Those that a call gives, with their types.
        blocks: Those that a launch chooses.
    """

    def __init__(self, name: str, text: str, draws: bool, has_blocks: bool) -> None:
        body = ast.parse(text).body
        function: Any = next(s for s in body if getattr(s, "name", None) == name)
        self.function, self.text = function, text
        self.head = [ast.unparse(s) for s in body if s is not function and type(s) is not ast.Expr]
        signature = ast.literal_eval(re.findall(r"'signature': (\{.*?\})", text)[0])
        names = [arg.arg for arg in function.args.args]
        self.parameters: dict[str, str] = {n: signature[n] for n in names if "BLOCK" not in n}
        self.static = dict(re.findall(r"^    (\w+numel) = (\d+)$", text, re.MULTILINE))
        if "R0_BLOCK" not in names:  # with noise, each thread makes one block of the cipher
            x, r = (2048 if draws else 1024) if "r0_numel" not in names else 1, 0
        elif "ReductionHint.OUTER" in text and self.static.get("xnumel") != "1":
            x, r = 64, 16
        elif has_blocks and self.static.get("xnumel") != "1":
            x, r = 8, 256
        else:
            x, r = 1, 2048 if self.static.get("xnumel") == "1" else 512
        self.blocks = {n: size for n, size in (("XBLOCK", x), ("R0_BLOCK", r)) if n in names}
        self.fits = "'Grid1D'" in text and set(names) == {*self.parameters, *self.blocks}


class _ForOneRow(ast.NodeTransformer):
    """Takes the block's number from the driver, and makes noise where it would be loaded.

    `run` makes that of a run of elements at once, for a block whose addresses are aligned.
    """

    def __init__(self, noise: dict[str, bool], run: str | None) -> None:
        self.noise, self.run = noise, run

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if ast.unparse(node.func) == "tl.program_id":
            return ast.Name("block")
        match ast.unparse(node.func), node.args:
            case "tl.load", [ast.BinOp(ast.Name(name), _, index), *mask] if name in self.noise:
                pass
            case _:
                return node
        stream = f"{name}, {name}_leaf, {name}_worker, {name}_start"
        value = f"normals_at({stream}, {name}_count, {name}_first + ({ast.unparse(index)}), "
        value += f"{self.noise[name]})"
        if self.run and not self.noise[name]:
            value = f"(({self.run.format(stream=stream, each=value)}) if ALIGNED else {value})"
        for keyword in node.keywords:
            if keyword.arg == "other" and mask:
                value = f"tl.where({ast.unparse(mask[0])}, {value}, {ast.unparse(keyword.value)})"
        return _expression(value)


def _has_blocks(code: Code) -> bool:
    return any(WIDTH in operand.dims for operand in code.kernel.operands)


def kernels_of(code: Code) -> list[TritonKernel]:
    """The kernel of each call."""
    draws = any(operand.drawn for operand in code.kernel.operands)
    texts, facts = code.wrapper.kernels, (draws, _has_blocks(code))
    return [TritonKernel(call.kernel, texts[call.kernel], *facts) for call in code.calls or ()]


def _pair(code: Code, number: int, call: Call, kernel: TritonKernel) -> str:
    """The kernel of a call, and its driver."""
    layout, operands = RowLayout(code), code.kernel.operands
    loads, plain, aligned, tests, more, noise = [], [], [], ["0"], [], {}
    places = layout.args[number]
    for (name, kind), arg, at in zip(kernel.parameters.items(), call.args, places, strict=True):
        value = f"tl.load(row + {at})"
        if not isinstance(arg, Buffer):
            is_static = name in kernel.static or kind == "constexpr"
            loads += [] if is_static else [f"{name} = {value}.to({_type(kind)})"]
            tests += [] if is_static else [name]
            plain.append(str(arg) if is_static else name)
            aligned.append(str(arg) if is_static else f"{name} // 16 * 16")
            continue
        base, is_long = f"scratch.to(tl.int64) + tl.load(row + {layout.scratch})", True
        if arg.operand is not None:
            (slot, offset), operand = layout.operands[arg.operand], operands[arg.operand]
            base = f"tl.load(addresses + tl.load(row + {slot})) + tl.load(row + {offset})"
            is_long = any(isinstance(n, str) for n in operand.dims) and not operand.drawn
            if operand.drawn:
                noise[name], kind = operand.dtype == torch.float64, "*u32"
                for part, place in zip(_STREAM, layout.noise[arg.operand][1:], strict=True):
                    loads.append(f"{name}_{part} = tl.load(row + {place})")
                loads.append(f"{name}_first = {value} // {operand.dtype.itemsize}")
                more += [f"{name}_{part}" for part in (*_STREAM, "first")]
                tests.append(f"({name}_start & 255 != 0).to(tl.int64)")
                value = "0"
        loads.append(f"{name} = {base} + {value}")
        plain.append(f"{name}.to(tl.pointer_type({_type(kind)}))")
        aligned.append(f"tl.multiple_of({plain[-1]}, 16)" if is_long else plain[-1])
        tests += [name] * is_long

    run = None
    if code.kernel.split == LENGTH:
        run = "normals_from({stream} + xoffset, XBLOCK)"
        if _has_blocks(code) and "R0_BLOCK" in kernel.blocks and kernel.static.get("xnumel") != "1":
            tile = "normals_from({stream} + xoffset * R0_BLOCK, XBLOCK * R0_BLOCK)"
            run = f"tl.reshape({tile}, [XBLOCK, R0_BLOCK]) if r0_numel == R0_BLOCK else {{each}}"
        elif "R0_BLOCK" in kernel.blocks:
            run = "normals_from({stream} + r0_offset, R0_BLOCK)[None, :]"
    body = [_ForOneRow(noise, run).visit(statement) for statement in kernel.function.body]
    lines = "\n".join(map(ast.unparse, body)).replace("\n", "\n    ")
    constants = [f"{name}: tl.constexpr" for name in (*kernel.blocks, "ALIGNED")]
    rest = ", ".join([*more, "block", *map(str, kernel.blocks.values())])
    indent = "\n        "
    return f"""
@triton.jit
def kernel{number}({", ".join([*kernel.parameters, *more, "block", *constants])}):
    {lines}


@triton.jit
def table{number}(rows, blocks, addresses, scratch):
    row = rows + tl.load(blocks + 2 * tl.program_id(0)).to(tl.int64) * {layout.width}
    block = tl.load(blocks + 2 * tl.program_id(0) + 1)
    if tl.load(addresses + tl.load(row)) != 0:
        {indent.join(loads)}
        if (tl.zeros([], tl.int64) | {" | ".join(tests)}) & 15 == 0:
            kernel{number}({", ".join(aligned)}, {rest}, True)
        else:
            kernel{number}({", ".join(plain)}, {rest}, False)
"""


def source(code: Code) -> str:
    """The Triton of a stage that is a table. `table0`, `table1` and so on run in turn."""
    kernels = kernels_of(code)
    head = dict.fromkeys(line for kernel in kernels for line in kernel.head)
    draws = any(operand.drawn for operand in code.kernel.operands)
    pairs = [
        _pair(code, at, *x) for at, x in enumerate(zip(code.calls or (), kernels, strict=True))
    ]
    return "\n".join([*head, "", *[gpu_noise.SOURCE] * draws, *pairs])
