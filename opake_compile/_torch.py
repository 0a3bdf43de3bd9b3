"""Every use of a private part of torch. A new torch release should touch this file alone."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.fx
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

copy_all = torch._foreach_copy_
unflatten = torch._utils._unflatten_dense_tensors
register_pytree_node = _pytree.register_pytree_node
outside_torch_compile = torch._disable_dynamo
without_autocast = torch._C._DisableAutocast
in_function_transform = torch._C._are_functorch_transforms_active


def in_vmap() -> bool:
    """Whether a `torch.func.vmap` is running."""
    stack = torch._C._functorch.get_interpreter_stack() or []
    return any(level.key() == torch._C._functorch.TransformType.Vmap for level in stack)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a tensor is of a subclass that runs its own operations, and may have no memory."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def likeness(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test, in C++, that as many tensors have these types, sizes, strides, dtypes and devices."""
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check


class _RandomnessMode(TorchDispatchMode):
    def __init__(self, on_draw: Callable[[str], None]) -> None:
        super().__init__()
        self.on_draw = on_draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.on_draw(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def intercept_randomness(on_draw: Callable[[str], None]) -> Iterator[None]:
    """Call `on_draw` before each torch operation that uses a random generator."""
    with _disable_current_modes(), without_autocast(), _RandomnessMode(on_draw):
        yield


@functools.cache
def has_cpp_compiler() -> bool:
    """Whether Inductor can build kernels for the CPU."""
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


class Operand(NamedTuple):
    """A contiguous tensor. A size that is a string is an input of the kernel."""

    sizes: tuple[int | str, ...]
    dtype: torch.dtype


class Lowered(NamedTuple):
    """What Inductor made of a function.

    Attributes:
        call: Takes one list, of the dynamic sizes and then the tensors, and empties it.
        accepts: Whether the code is right for these dynamic sizes.
        by_address: It hands its operands to generated kernels alone, which ignore their shapes.
    """

    call: Callable[[list[Any]], Sequence[Tensor]]
    source: str
    accepts: Callable[[Sequence[int]], bool]
    by_address: bool


class SizesDoNotFit(Exception):
    """A function cannot be traced with its sizes free of each other."""


_NEVER = 1 << 20
_SETTINGS: dict[str, Any] = {
    # The runtime has checked every operand, and these cost more than a small kernel.
    "size_asserts": False,
    "alignment_asserts": False,
    # Recomputing elementwise work is always cheaper than a temporary the size of a leaf.
    "realize_reads_threshold": _NEVER,
    "realize_opcount_threshold": _NEVER,
    "realize_acc_reads_threshold": _NEVER,
    # Keeps the rule's own casts, and turns off fused multiply-add on a GPU, so that a value that
    # two stages compute is bit-equal in both.
    "emulate_precision_casts": True,
    "cpp.dynamic_threads": True,
    # Timing several launch shapes would sync the device, and could differ between replicas.
    "triton.autotune_pointwise": False,
    "deterministic": True,
    "compile_threads": 1,
}
_SIDE_BY_SIDE = {
    "combo_kernels": True,
    # At 0, a joined reduction gets one block of 1024 × 256 elements, whatever its sizes.
    "combo_kernels_autotune": 1,
    # Its estimate counts results that are written in place as new memory, and refuses to join.
    "combo_kernel_peak_memory_pct_threshold": None,
}


def _materialize_broadcasts(module: torch.fx.GraphModule) -> None:
    """Compute a small value once, where Inductor would redo it for each element that it meets."""
    from torch._inductor import test_operators  # noqa: F401 (defines `realize`)

    def dims(node: torch.fx.Node) -> int:
        return sum(not isinstance(n, int) or n != 1 for n in node.meta["val"].shape)

    def is_elementwise(node: torch.fx.Node) -> bool:
        return torch.Tag.pointwise in getattr(node.target, "tags", ())

    stored: dict[torch.fx.Node, torch.fx.Node] = {}
    for node in list(filter(is_elementwise, module.graph.nodes)):
        for arg in node.all_input_nodes:
            while getattr(arg.target, "is_view", False):
                arg = arg.all_input_nodes[0]
            value = arg.meta.get("val")
            if not is_elementwise(arg) or arg in stored or dims(arg) >= dims(node):
                continue
            if isinstance(value, Tensor) and value.is_floating_point():
                with module.graph.inserting_after(arg):
                    copy = module.graph.call_function(
                        torch.ops._inductor_test.realize.default, (arg,)
                    )
                copy.meta["val"] = value
                arg.replace_all_uses_with(copy, delete_user_cb=lambda user: user is not copy)  # noqa: B023
                stored[arg] = copy
    module.recompile()


@contextlib.contextmanager
def _whole_vectors() -> Iterator[None]:
    """Have C++ kernels reinterpret and number a vector at once, where Inductor goes by lanes."""
    from torch._inductor.codegen.cpp import CppVecKernel, CppVecOverrides
    from torch._inductor.virtualized import V

    bitcast_by_lanes, arange_by_lanes = CppVecOverrides.to_dtype_bitcast, CppVecKernel.arange

    def to_dtype_bitcast(x: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> Any:
        if {dtype, src_dtype} != {torch.float32, torch.int32}:
            return bitcast_by_lanes(x, dtype, src_dtype)
        lane = "float" if src_dtype == torch.float32 else "int32_t"
        memory = f"alignas(64) {lane} lanes[decltype({x})::size()]; {x}.store(lanes);"
        return f"[&]{{ {memory} return {V.kernel._get_vec_type(dtype)}::loadu(lanes); }}()"

    def arange(kernel: Any, index: Any, stride: Any) -> Any:
        if index.dtype != torch.int32:
            return arange_by_lanes(kernel, index, stride)
        vector = kernel._get_vec_type(index.dtype)
        code = f"{vector}({index}) + {vector}::arange(0, {stride})"
        result = kernel.cse.generate(kernel.compute, code)
        result.dtype, result.is_vec = index.dtype, True
        return result

    with (
        mock.patch.object(CppVecOverrides, "to_dtype_bitcast", staticmethod(to_dtype_bitcast)),
        mock.patch.object(CppVecKernel, "arange", arange),
    ):
        yield


_BLOCK_SUM = """
template <typename T, uint64_t kBlock> struct BlockSum {
    T block{0}, total{0};
    uint64_t count{0};
    BlockSum(uint64_t) {}
};
template <typename T, uint64_t kBlock> inline T cascade_sum_combine(T x, BlockSum<T, kBlock>* s) {
    s->block = s->block + x;
    if (C10_UNLIKELY(++s->count == kBlock)) {
        s->total = s->total + s->block, s->block = T(0), s->count = 0;
    }
    return s->block;
}
template <typename T, uint64_t kBlock>
inline T cascade_sum_combine(T x, int64_t lanes, BlockSum<T, kBlock>* s) {
    return cascade_sum_combine(T::set(T(0), x, lanes), s);
}
template <typename T, uint64_t kBlock> inline T cascade_sum_final(BlockSum<T, kBlock>* s) {
    return s->total + s->block;
}
"""


def _sums_in_registers() -> contextlib.AbstractContextManager[Any]:
    """Sum in two levels of blocks. Inductor's own helper allocates three times for each row."""
    from torch._inductor.codegen.cpp import CppScheduling

    define = CppScheduling.define_kernel

    def define_kernel(scheduling: Any, code: str, *rest: Any, **more: Any) -> Any:
        if "CascadeSumHelper<" in code:
            head, start, body = code.partition('extern "C"')
            code = head + _BLOCK_SUM + start + body.replace("CascadeSumHelper<", "BlockSum<")
        return define(scheduling, code, *rest, **more)

    return mock.patch.object(CppScheduling, "define_kernel", define_kernel)


@contextlib.contextmanager
def _short_loops_stay_scalar() -> Iterator[None]:
    """Leave a loop over a convolution's window to the C++ compiler.

    Inductor would unroll it and gather lane by lane, which runs slower and takes minutes to build.
    """
    from torch._inductor import config
    from torch._inductor.codegen.cpp import TilingSelect

    select = TilingSelect.select_tiling

    def select_tiling(selector: Any, bodies: Any, sizes: Any) -> Any:
        factors, loops, *_ = result = select(selector, bodies, sizes)
        lengths = [n for group in max(sizes, key=lambda size: len(size[1])) for n in group]
        if any(lengths[loop].is_number and lengths[loop] < 8 for loop in loops):
            factors.clear()
            loops.clear()
        return result

    with (
        config.patch({"unroll_reductions_threshold": 1}),
        mock.patch.object(TilingSelect, "select_tiling", select_tiling),
    ):
        yield


class _SourceOnly(BaseException):
    """Stops Inductor once it has written its code."""


def _stop_before_building(lowering: Any) -> None:
    raise _SourceOnly(lowering.codegen()[0].value)


@contextlib.contextmanager
def _imagined_gpu() -> Iterator[None]:
    """Answer Inductor's questions about the device as an H100 would."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config, scheduler
    from torch.utils import _triton

    h100 = SimpleNamespace(
        name="NVIDIA H100",
        major=9,
        minor=0,
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=32,
        total_memory=80 << 30,
    )
    answers = [
        (torch.cuda, "get_device_properties", h100),
        (torch.cuda, "get_device_capability", (9, 0)),
        (torch.cuda, "current_device", 0),
        (CudaInterface, "get_device_properties", h100),
        (CudaInterface, "get_compute_capability", 90),
        (CudaInterface, "is_bf16_supported", True),
        (_triton, "has_triton", True),
        (scheduler, "has_triton", True),
        (_triton, "triton_hash_with_backend", "none"),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, mock.Mock(return_value=answer)))
        stack.enter_context(config.patch({"fx_graph_cache": False}))
        yield


def _move(module: torch.fx.GraphModule, device: torch.device) -> None:
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    module.recompile()


def _not_built(args: list[Any]) -> Sequence[Tensor]:
    raise RuntimeError("This kernel was only written out, and never built.")


def lower(
    function: Callable[..., Sequence[Tensor]],
    operands: Sequence[Operand],
    hints: Mapping[str, int],
    device: torch.device,
    *,
    side_by_side: bool = False,
    source_only: bool = False,
) -> Lowered:
    """Compile a function whose only side effect is to end with `copy_` into its operands.

    This enters `torch.compile`'s stack below Dynamo and AOTAutograd. The graph is known and needs
    no gradient, their checks cost more than a small kernel, and Dynamo gives up after 8 variants.

    Args:
        hints: An example of each dynamic size, from which Inductor plans its loops. A hint that
            is a multiple of 16 promises that the size is one too.
        side_by_side: Launch independent Triton kernels as one.
        source_only: Write the code and build nothing. The device need not exist.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.graph import GraphLowering
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(without_autocast())
        stack.enter_context(torch.no_grad())
        joining = {k: v for k, v in _SIDE_BY_SIDE.items() if side_by_side and hasattr(config, k)}
        stack.enter_context(config.patch(_SETTINGS | joining))
        shapes = ShapeEnv(duck_shape=False)
        fake = FakeTensorMode(shape_env=shapes)
        sizes: dict[int | str, Any] = {}
        for name, hint in hints.items():
            source = ConstantSource(name)
            symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            sizes[name] = shapes.create_symintnode(symbol, hint=hint, source=source)
            if hint % 16 == 0:
                bool(sizes[name] % 16 == 0)  # records a guard
        symbols = [size.node.expr for size in sizes.values()]

        def examples(device: torch.device) -> list[Any]:
            return [*sizes.values()] + [
                torch.empty([sizes.get(n, n) for n in o.sizes], dtype=o.dtype, device=device)
                for o in operands
            ]

        with fake, enable_python_dispatcher():
            inputs = examples(torch.device("cpu") if source_only else device)
            trace = make_fx(lambda *args: function(*args[len(sizes) :]), select_decomp_table())
            try:
                module = trace(*inputs)
            except (RuntimeError, ValueError, IndexError) as error:
                if not sizes:
                    raise
                raise SizesDoNotFit from error
        _detach_from_mutations(module)
        if device.type == "cpu":
            _materialize_broadcasts(module)
            for tuning in (_whole_vectors, _sums_in_registers, _short_loops_stay_scalar):
                stack.enter_context(tuning())
        elif source_only:  # a build without CUDA cannot trace for it, but Inductor can write for it
            if not torch.cuda.is_available():
                stack.enter_context(_imagined_gpu())
            _move(module, device)
            with fake:
                inputs = examples(device)
        if source_only:
            stop = mock.patch.object(GraphLowering, "compile_to_module", _stop_before_building)
            stack.enter_context(stop)
        stack.enter_context(tracing(TracingContext(fake)))
        try:
            compiled: Any = compile_fx_inner(module, inputs, is_inference=True)
            call, text = compiled.current_callable, compiled.source_code
        except _SourceOnly as stopped:
            call, text = _not_built, stopped.args[0]
    guards = [guard.expr for guard in shapes.guards if not _is_about_sums(guard.expr)]

    def accepts(actual: Sequence[int]) -> bool:
        values = list(zip(symbols, actual, strict=True))
        return all(bool(guard.subs(values)) for guard in guards)

    return Lowered(
        call,
        text,
        accepts,
        not re.search(
            r"= torch\.ops\.|extern_kernels\.|\n +aten\.", text[text.index("def call(") :]
        ),
    )


def _is_about_sums(guard: Any) -> bool:
    """Inductor guards its choice to sum in blocks of 4096, but either code suits any length."""
    is_bound = getattr(guard, "rel_op", "") in ("<", "<=", ">", ">=")
    return is_bound and any(side in (4096, 4097) for side in guard.args)


def _detach_from_mutations(module: torch.fx.GraphModule) -> None:
    """Give the graph the shape that AOTAutograd would: nothing dead, and every write at the end."""
    graph = module.graph
    output = graph.output_node()
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        output.prepend(node)
    graph.eliminate_dead_code()
    module.recompile()
