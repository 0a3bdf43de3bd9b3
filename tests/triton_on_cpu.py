"""Runs the GPU path with no GPU: its plan, its launches and its Triton source, on CPU tensors.

Only Inductor's launcher and the device's memory are stood in for. `interpret` needs a process
that was started with TRITON_INTERPRET=1, and `build` one that was not.
"""

import ast
import contextlib
import copy
import dataclasses
import hashlib
import linecache
import re
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics

from opake_compile.runtime import engine, machine, plan

GPU = torch.device("cuda:0")


def kernels_in(source):
    """Each Triton kernel of a generated module, by name."""
    return dict(re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", source, re.DOTALL))


def _load(name, source, **stand_ins):
    file = f"/{hashlib.sha256(source.encode()).hexdigest()}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Triton reads it
    scope = {"__file__": None, "__name__": name}
    with mock.patch.object(triton_helpers, "set_driver_to_gpu"):
        exec(compile(source, file, "exec"), scope)
    scope.update(stand_ins)
    return scope[name]


def build(name, source):
    """The launch shapes that Inductor picks for a kernel, and the sm_90 binary of the first."""
    tuner = _load(name, source)
    with (
        mock.patch.object(triton_helpers, "set_driver_to_gpu"),
        mock.patch.object(triton, "compile", wraps=triton.compile) as spy,
        mock.patch.object(tuner, "inductor_meta", tuner.inductor_meta | {"store_cubin": True}),
    ):
        result = tuner._precompile_config(tuner.configs[0])
    assert spy.call_args.kwargs["target"].arch == 90
    return tuner.configs, result.kernel


class _Launcher:
    def __init__(self, name, source, **_):
        def decorator(*_, inductor_meta, **__):
            self.meta = inductor_meta
            return lambda function: function

        kinds = ("pointwise", "reduction", "persistent_reduction", "foreach")
        with mock.patch.multiple(triton_heuristics, **dict.fromkeys(kinds, decorator)):
            self.function = _load(
                name, source.replace("tl.range(", "span("), libdevice=_LIBDEVICE, span=_span
            )

    def run(self, *args, stream):
        names = self.function.arg_names
        # The result must not depend on the blocks, and large ones are quickest here.
        blocks = {name: 512 if name == "XBLOCK" else 16 for name in names[len(args) :]}
        grid = triton_heuristics.GridExpr.from_meta(self.meta, blocks)
        self.function[grid.eval_slow(dict(zip(names, args, strict=False)))](*args, **blocks)


def _span(*bounds):
    """`tl.range`, which the interpreter of Triton 3.6 cannot run beside NumPy 2.4."""
    return range(*(n.handle.data.item() if isinstance(n, tl.tensor) else n for n in bounds))


# CUDA's maths library does not exist in the interpreter.
_LIBDEVICE = SimpleNamespace(sqrt=lambda x: tl.sqrt(x), isnan=lambda x: x != x)


def _host_function(source):
    """The generated function that allocates and launches."""
    call = next(n for n in ast.walk(ast.parse(source)) if getattr(n, "name", "") == "call")
    call.args.args = call.args.args[-1:]
    scope = {name: _Launcher(name, text) for name, text in kernels_in(source).items()}
    cuda = SimpleNamespace(_DeviceGuard=contextlib.nullcontext, set_device=lambda _: None)
    scope |= {
        "torch": SimpleNamespace(**vars(torch) | {"cuda": cuda}),
        "get_raw_stream": lambda _: 0,
        "copy_if_misaligned": lambda tensor: tensor,
        "empty_strided_cuda": lambda size, stride, dtype: torch.empty_strided(
            size, stride, dtype=dtype
        ),
        "reinterpret_tensor": torch._C._dynamo.guards._reinterpret_tensor,
    }
    exec(compile(ast.Module([call], []), "<call>", "exec"), scope)
    return scope["call"]


@contextlib.contextmanager
def interpret():
    """Optimizers that start in here take the GPU path. Gives the sources that they ran."""
    calls = {}

    class Interpreter(machine.Machine):
        def place(self, device):
            return torch.device("cpu")

        def prepare(self, function, operands, run, rows):
            bound = function.bind(operands, GPU, source_only=True)
            source = bound.lowered.source
            calls[source] = calls.get(source) or _host_function(source)
            return dataclasses.replace(bound, lowered=bound.lowered._replace(call=calls[source]))

    def plan_for_a_gpu(recipe, leaves, *rest):
        leaves = copy.copy(leaves)
        leaves.items = [leaf._replace(device=GPU) for leaf in leaves.items]
        return plan.Plan(recipe, leaves, *rest)

    with (
        mock.patch.multiple(engine, Machine=Interpreter, Plan=plan_for_a_gpu),
        mock.patch.dict(plan.PACK_BELOW, gpu=256),  # the interpreter is too slow for large leaves
    ):
        yield calls
