"""Runs the GPU path with no GPU: its schedule, its tables and its Triton source, on CPU tensors.

`interpret` needs a process that was started with TRITON_INTERPRET=1, and `build` one that was not.
"""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from opake_compile.backends import gpu, inductor
from opake_compile.compiler import kernels

GPU = torch.device("cuda:0")
SIGNATURE = {"rows": "*i64", "blocks": "*i32", "addresses": "*i64", "scratch": "*i64"}


def build(source):
    """The sm_90 binary of each launch of a stage."""
    module = gpu.load(source)
    return [
        triton.compile(
            triton.compiler.ASTSource(module[name], SIGNATURE),
            GPUTarget("cuda", 90, 32),
            gpu.OPTIONS,
        )
        for name in re.findall(r"^def (table\d+)", source, re.MULTILINE)
    ]


def _span(*bounds):
    """`tl.range`, which the interpreter of Triton 3.6 cannot run beside NumPy 2.4."""
    return range(*(n.handle.data.item() if isinstance(n, tl.tensor) else n for n in bounds))


# CUDA's maths library does not exist in the interpreter.
_LIBDEVICE = SimpleNamespace(
    sqrt=lambda x: tl.sqrt(x),
    floor=lambda x: tl.floor(x),
    ceil=lambda x: tl.ceil(x),
    isnan=lambda x: x != x,
    copysign=lambda x, sign: tl.where(sign < 0, -tl.abs(x), tl.abs(x)),
)


@contextlib.contextmanager
def interpret():
    """Optimizers that start in here take the GPU path. Gives each source, and its launches."""
    from triton.runtime.interpreter import InterpretedFunction

    seen, load, run = SimpleNamespace(sources=[], launches=0), gpu.load, InterpretedFunction.run

    def loading(text):
        seen.sources.append(text)
        module = load(text.replace("tl.range(", "span("))
        module.update(libdevice=_LIBDEVICE, span=_span)
        return module

    def running(function, *args, warmup, **more):
        seen.launches += not warmup
        return run(function, *args, warmup=warmup, **more)

    with (
        mock.patch.object(inductor, "code_device", lambda _: GPU),
        mock.patch.object(gpu, "load", loading),
        mock.patch.object(InterpretedFunction, "run", running),
        mock.patch.object(kernels, "_CHUNK", 4096),  # the interpreter is too slow for large leaves
    ):
        yield seen
