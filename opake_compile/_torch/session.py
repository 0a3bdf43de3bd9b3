"""Having Inductor to ourselves: its lock, its settings, and changes that no other thread sees."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._inductor import config, cpu_vec_isa
from torch.utils._python_dispatch import _disable_current_modes

_NEVER = 1 << 20
_SETTINGS: dict[str, object] = {
    # The runtime has checked every operand.
    "size_asserts": False,
    "alignment_asserts": False,
    # Recomputing elementwise work is always cheaper than a temporary the size of a leaf.
    "realize_reads_threshold": _NEVER,
    "realize_opcount_threshold": _NEVER,
    "realize_acc_reads_threshold": _NEVER,
    # Keeps the rule's own casts. Without fused multiply-add, a value that two stages compute is
    # bit-equal in both.
    "emulate_precision_casts": True,
    "cpp.enable_floating_point_contract_flag": "off",
    # A kernel is for one row. The driver has the threads, or the grid.
    "cpp.threads": 1,
    "cpp.dynamic_threads": False,
    "triton.max_tiles": 1,
    # Each of these guards on sizes, and the first gave NaN for a stage with two reductions.
    "triton.mix_order_reduction": False,
    "triton.persistent_reductions": False,
    # Timing several launch shapes would sync the device, and could differ between replicas.
    "triton.autotune_pointwise": False,
    "deterministic": True,
    "compile_threads": 1,
    # Inductor's trial builds take most of a cold start, and a damaged one means scalar code.
    "cpp.vec_isa_ok": True,
    # The environment can change the defaults of these.
    **dict.fromkeys(
        [
            "max_autotune",
            "max_autotune_gemm",
            "max_autotune_pointwise",
            "coordinate_descent_tuning",
            "cpp_wrapper",
            "fx_wrapper",
            "use_fast_math",
            "nan_asserts",
            "memory_planning",
            "benchmark_kernel",
            "benchmark_fusion",
            "trace.enabled",
            "triton.multi_kernel",
            "triton.cooperative_reductions",
            "cpp.enable_kernel_profile",
            "cpp.enable_unsafe_math_opt_flag",
        ],
        False,
    ),
}
_THE_USERS = ("cpp.cxx",)


@contextlib.contextmanager
def session(more: Mapping[str, object] | None = None) -> Iterator[None]:
    """Inductor with its defaults and our settings, whatever the user has set or is running."""
    with compile_lock:
        entries = vars(config)["_config"]
        settings = {
            name: entry.default
            for name, entry in entries.items()
            if entry.alias is None and name not in _THE_USERS
            if getattr(config, name) != entry.default
        }
        settings |= {k: v for k, v in {**_SETTINGS, **(more or {})}.items() if k in entries}
        with (
            config.patch(settings),
            _disable_current_modes(),
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
            torch.inference_mode(False),
            torch.no_grad(),
            _own_instruction_sets(),
        ):
            yield


@contextlib.contextmanager
def _own_instruction_sets() -> Iterator[None]:
    """Inductor keeps its list for the process, and ours is made without its trial builds."""
    found = cpu_vec_isa.x86_isa_checker()
    plain = [
        isa
        for isa in cpu_vec_isa.supported_vec_isa_list
        if str(isa) in ("avx512", "avx2") and str(isa) in found
    ]
    usual = cpu_vec_isa.valid_vec_isa_list.__wrapped__
    with replaced(cpu_vec_isa, "valid_vec_isa_list", lambda: plain or usual()):
        yield


@contextlib.contextmanager
def replaced(owner: object, name: str, new: Callable[..., object]) -> Iterator[None]:
    """Replace a function or method for this thread. Use it inside a `session`."""
    old, thread = getattr(owner, name), threading.get_ident()
    stored, is_own = inspect.getattr_static(owner, name), name in vars(owner)

    def either(*args: object, **kwargs: object) -> object:
        return (new if threading.get_ident() == thread else old)(*args, **kwargs)

    setattr(owner, name, staticmethod(either) if isinstance(stored, staticmethod) else either)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, stored)
        else:
            delattr(owner, name)
