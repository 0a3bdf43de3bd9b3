"""Launching a table on a GPU: one launch for each of the stage's kernels."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import sys
import types
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opake_compile.backends import cache
from opake_compile.backends.gpu_source import kernels_of, source
from opake_compile.backends.lowering import Code
from opake_compile.backends.rows import Chunk, RowLayout, make_rows
from opake_compile.backends.table import Launch, Table, upload

LANGUAGE = "Triton"
# Under TRITON_DEBUG, `sanitize_overflow` would take the wrap-around of a hash for a fault.
OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False, "num_warps": 4, "num_stages": 1}

__all__ = ["LANGUAGE", "launches", "library_call", "source", "table_launch"]


def require_triton() -> None:
    """Raise unless Triton is installed."""
    if find_spec("triton") is None:
        raise ImportError("Triton is not installed")


def load(text: str, file: str | None = None) -> dict[str, Any]:
    """Run a generated module. Triton reads a function's source, so that has to be found."""
    module = types.ModuleType(f"opake_compile_{hashlib.sha256(text.encode()).hexdigest()[:20]}")
    module.__file__ = file = file or f"/{module.__name__}.py"
    linecache.cache[file] = (len(text), None, text.splitlines(True), file)
    sys.modules[module.__name__] = module
    exec(compile(text, file, "exec"), vars(module))
    return vars(module)


def launches(code: Code) -> int:
    """How many launches a table takes."""
    return len(code.calls or ())


def _on_device(array: np.ndarray, device: torch.device) -> Tensor:
    host = torch.from_numpy(np.ascontiguousarray(array))
    return upload(host, torch.empty_like(host, device=device))


def table_launch(table: Table, code: Code, chunks: list[Chunk], addresses: Tensor) -> Launch:
    """The launches for these chunks. Each block of threads looks up its row and its place in it."""
    if code.built is None:
        code.built = load(source(code))
    device, layout = addresses.device, RowLayout(code)
    rows, scratch = make_rows(table, code, chunks)
    ends = np.cumsum(scratch[:, 0])
    rows[:, layout.scratch] = ends - scratch[:, 0]
    planned = []
    for number, kernel in enumerate(kernels_of(code)):
        extent = rows[:, layout.args[number][list(kernel.parameters).index("xnumel")]]
        counts = -(-extent // kernel.blocks.get("XBLOCK", 1))
        row = np.repeat(np.arange(len(rows)), counts)
        block = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
        blocks = _on_device(np.stack([row, block], 1).astype(np.int32), device)
        planned.append((code.built[f"table{number}"], len(row), blocks))
    on_device, size = _on_device(rows, device), int(ends[-1])

    def launch(_: Sequence[int], only_build: bool = False) -> None:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            memory = torch.empty(size // 8, dtype=torch.int64, device=device) if size else addresses
            for function, grid, blocks in planned:
                args = on_device, blocks, addresses, memory
                function.run(*args, grid=(grid,), warmup=only_build, **OPTIONS)

    launch((), only_build=True)  # so that a failure comes before anything is written
    return launch


def library_call(code: Code) -> Callable[[list[int | Tensor]], object]:
    """Inductor's own `call`, which launches its kernels itself."""
    text = code.wrapper.source
    module = load(text, str(cache.path_for(text, ".py")))
    call: Callable[[list[int | Tensor]], object] = module["call"]
    return call
