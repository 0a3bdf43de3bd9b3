"""Changes to the C++ that Inductor writes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch._inductor import config, cpu_vec_isa
from torch._inductor.codegen.cpp import CppKernel, CppVecKernel, CppVecOverrides, TilingSelect
from torch._inductor.codegen.cpp_utils import _get_dtype_from_loopbodies, _get_loop_body
from torch._inductor.dependencies import StarDep, WeakDep
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from opake_compile._torch.session import replaced

if TYPE_CHECKING:
    from torch._inductor.codegen.cpp_utils import CppCSEVariable


@contextlib.contextmanager
def tuned_for_cpu() -> Iterator[None]:
    """All of the changes, for this thread."""
    with (
        _whole_vectors(),
        _sums_of_any_length(),
        _short_loops_stay_scalar(),
        _stores_wait(),
        _bytes_fill_a_vector(),
    ):
        yield


def _stores_wait() -> contextlib.AbstractContextManager[None]:
    """Keep a store behind all that reads the old value.

    Torch 2.11 forgets that order when it reshapes the store's loops to fuse them.
    """
    usual = SchedulerNode.recompute_size_and_body

    def reshape_loops(node: SchedulerNode, *args: Any, **kwargs: Any) -> None:
        orders = [dep for dep in node.read_writes.reads if isinstance(dep, (WeakDep, StarDep))]
        usual(node, *args, **kwargs)
        for dep in orders:
            node.add_fake_dep(dep)

    return replaced(SchedulerNode, "recompute_size_and_body", reshape_loops)


@contextlib.contextmanager
def _whole_vectors() -> Iterator[None]:
    """Have C++ kernels reinterpret and number a vector at once, where Inductor goes by lanes."""
    bitcast_by_lanes, arange_by_lanes = CppVecOverrides.to_dtype_bitcast, CppVecKernel.arange

    def to_dtype_bitcast(x: CppCSEVariable, dtype: torch.dtype, src_dtype: torch.dtype) -> object:
        if {dtype, src_dtype} != {torch.float32, torch.int32}:
            return bitcast_by_lanes(x, dtype, src_dtype)
        lane = "float" if src_dtype == torch.float32 else "int32_t"
        memory = f"alignas(64) {lane} lanes[decltype({x})::size()]; {x}.store(lanes);"
        return f"[&]{{ {memory} return {V.kernel._get_vec_type(dtype)}::loadu(lanes); }}()"

    def arange(kernel: CppVecKernel, index: CppCSEVariable, stride: object) -> object:
        if index.dtype != torch.int32:
            return arange_by_lanes(kernel, index, stride)
        vector = kernel._get_vec_type(index.dtype)
        code = f"{vector}({index}) + {vector}::arange(0, {stride})"
        result: Any = kernel.cse.generate(kernel.compute, code)
        result.dtype, result.is_vec = index.dtype, True
        return result

    def copysign(size: CppCSEVariable, sign: CppCSEVariable) -> str:
        """Torch's own is a call into a library, which spills every register."""
        return f"({size}.abs() | ({sign} & decltype({sign})(-0.0)))"

    with (
        replaced(CppVecOverrides, "copysign", copysign),
        replaced(CppVecOverrides, "to_dtype_bitcast", to_dtype_bitcast),
        replaced(CppVecKernel, "arange", arange),
    ):
        yield


def _sums_of_any_length() -> contextlib.AbstractContextManager[None]:
    """Sum in blocks wherever the length is open. Inductor would choose, and guard its choice."""
    usual = CppKernel.need_use_acc_helper

    def in_blocks(kernel: Any, reduction: str, dtype: torch.dtype, *rest: object) -> bool:
        length: Any = math.prod(kernel.call_ranges[kernel.reduction_depth :])
        if reduction == "sum" and dtype == torch.float32 and not length.is_number:
            return True
        return bool(usual(kernel, reduction, dtype, *rest))

    return replaced(CppKernel, "need_use_acc_helper", in_blocks)


@contextlib.contextmanager
def _short_loops_stay_scalar() -> Iterator[None]:
    """Leave a loop over a convolution's window to the C++ compiler.

    Inductor would unroll it and gather lane by lane, which runs slower and takes minutes to build.
    """
    select = TilingSelect.select_tiling

    def select_tiling(selector: TilingSelect, bodies: object, sizes: Any) -> object:
        factors, loops, *_ = result = select(selector, bodies, sizes)
        lengths = [n for group in max(sizes, key=lambda size: len(size[1])) for n in group]
        if any(lengths[loop].is_number and lengths[loop] < 8 for loop in loops):
            factors.clear()
            loops.clear()
        return result

    with (
        config.patch({"unroll_reductions_threshold": 1}),
        replaced(TilingSelect, "select_tiling", select_tiling),
    ):
        yield


def _bytes_fill_a_vector() -> contextlib.AbstractContextManager[None]:
    """With AVX2, give a loop over 8-bit state 32 elements at a time. `bytes.hpp` converts them.

    One vector's roots and divisions wait for each other, and four keep the core busy meanwhile.
    """
    select = TilingSelect.select_tiling

    def select_tiling(selector: TilingSelect, bodies: object, sizes: Any) -> object:
        factors, *_ = result = select(selector, bodies, sizes)
        if len(factors) == 1 and isinstance(cpu_vec_isa.pick_vec_isa(), cpu_vec_isa.VecAVX2):
            dtypes = _get_dtype_from_loopbodies(_get_loop_body(bodies))
            if torch.int8 in dtypes and torch.float64 not in dtypes:
                factors[0] = 32
        return result

    return replaced(TilingSelect, "select_tiling", select_tiling)
