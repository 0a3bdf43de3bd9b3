"""Writing Triton on a machine that has no GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import scheduler
from torch.utils import _triton

from opake_compile._torch.session import replaced


def _always(answer: object) -> Callable[..., object]:
    return lambda *_, **__: answer


@contextlib.contextmanager
def imagined_gpu() -> Iterator[None]:
    """Where there is no GPU, answer Inductor's questions about the device as an H100 would."""
    h100 = SimpleNamespace(
        name="NVIDIA H100",
        gcnArchName="NVIDIA H100",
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
        if not torch.cuda.is_available():
            for owner, name, answer in answers:
                stack.enter_context(replaced(owner, name, _always(answer)))
        yield
