"""Runs the GPU path with no GPU: its schedule, its tables and its Triton source, on CPU tensors.

`interpret` needs a process that was started with TRITON_INTERPRET=1, and `build` one that was not.
"""

import ast
import contextlib
import dataclasses
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from opake_compile.backends import gpu, gpu_source, inductor
from opake_compile.backends.wrapper import Wrapper
from opake_compile.compiler import kernels

GPU = torch.device("cuda:0")
SIGNATURE = {"rows": "*i64", "blocks": "*i32", "addresses": "*i64", "scratch": "*i64"}

_H100 = GPUTarget("cuda", 90, 32)


def build(source):
    """The sm_90 binary of each launch of a stage."""
    if kernels := "async_compile" in source and Wrapper(source).kernels:
        return [binary for name, text in kernels.items() for binary in _inductors(name, text)]
    module = gpu.load(source)
    return [
        triton.compile(ASTSource(module[name], SIGNATURE), _H100, gpu.OPTIONS)
        for name in re.findall(r"^def (table\d+)", source, re.MULTILINE)
    ]


def _tuner(name, text):
    """A kernel of a stage that calls a library, with the launch shapes that Inductor gives it."""
    return gpu.load(text.replace("triton_helpers.set_driver_to_gpu()", ""))[name]


def _inductors(name, text):
    tuner = _tuner(name, text)
    meta = tuner.triton_meta
    for config in tuner.configs:
        constants = meta["constants"] | config.kwargs
        source = ASTSource(tuner.fn, meta["signature"], constants, meta["configs"][0])
        yield triton.compile(source, _H100, gpu.OPTIONS | {"num_warps": config.num_warps})


def stack_bytes(binary):
    """What each thread keeps in memory, for lack of registers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return max(
            map(int, re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True)))
        )


def _library_call(code):
    """Inductor's own `call` for CUDA, with the host's memory and the interpreter's launches."""

    def launcher(name, text):
        text = re.sub(
            r"(?s)triton_helpers.set_driver_to_gpu\(\)|@triton_heur.*?(?=@triton.jit)", "", text
        )
        function = gpu.load(text)[name]

        def run(*args, stream):
            blocks = {"XBLOCK": 16, "R0_BLOCK": 16}
            count = triton.cdiv(args[function.arg_names.index("xnumel")], 16)
            function[count,](*args, **{k: n for k, n in blocks.items() if k in function.arg_names})

        return SimpleNamespace(run=run)

    scope = {name: launcher(name, text) for name, text in code.wrapper.kernels.items()}
    text = ast.unparse(code.wrapper.rest).replace("_empty_strided_cuda", "_empty_strided_cpu")
    text = re.sub(r"(?m)^.*_cuda_getCurrentRawStream.*$", "get_raw_stream = int", text)
    text = re.sub(r"torch.cuda.(_DeviceGuard|set_device)", "nothing", text)
    scope |= {"__name__": "stage", "nothing": contextlib.nullcontext}
    exec(text, scope)
    return scope["call"]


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
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    seen, load, run = SimpleNamespace(sources=[], launches=0), gpu.load, InterpretedFunction.run

    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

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
        mock.patch.object(gpu, "library_call", _library_call),
        mock.patch.object(InterpretedFunction, "run", running),
        mock.patch.object(kernels, "_CHUNK", 4096),  # the interpreter is too slow for large leaves
        mock.patch.object(gpu_source, "_PART", 1024),  # and for many small parts
        mock.patch.object(interpreter_builder, "options", options),
    ):
        yield seen
