"""Compiling a tensor function once, for every size that it may meet."""

from __future__ import annotations

import functools
import logging
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opake_compile import _torch
from opake_compile._torch import Lowered, Operand

Dims = tuple[str | None, ...]
"""A name for each dimension of an operand. Equal names mean equal sizes; `None` is a constant."""

BY_VALUE = "="
"""A dimension that is known to equal another only if their sizes happen to agree."""

LENGTH, BATCH = "n", "batch"

_LOCK = threading.RLock()
_log = logging.getLogger("opake_compile")
_SMALL_WINDOW = 8  # a convolution's window is compiled in, so that its loops unroll


@dataclass(frozen=True, slots=True)
class Bound:
    """Compiled code with its dynamic sizes filled in."""

    lowered: Lowered
    sizes: list[int]
    fold: Callable[[Sequence[Tensor]], Sequence[Tensor]]

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        call, _, _, by_address = self.lowered
        return call([*self.sizes, *(tensors if by_address else self.fold(tensors))])


@functools.cache
def can_compile(device_type: str) -> bool:
    """Whether there is a compiler for a device. If not, warns once."""
    if device_type == "cpu" and not _torch.has_cpp_compiler():
        warnings.warn(
            "opake_compile found no C++ compiler, so optimizers run uncompiled and several times "
            "slower. Install g++ or clang++, or pass backend='eager' to choose this.",
            stacklevel=2,
        )
        return False
    return device_type != "meta"


class Function:
    """A function of contiguous tensors, and the code that was compiled for it so far.

    An operand whose last dimension is `LENGTH` may come in any shape that has that many elements.
    """

    def __init__(
        self,
        name: str,
        body: Callable[..., Sequence[Tensor]],
        dims: Sequence[Dims],
        copies: int = 1,
    ) -> None:
        self.name = name
        self.body = body
        self.dims = dims
        self.copies = copies
        self._variants: dict[Any, Lowered | None] = {}
        self._bound: dict[Any, Bound] = {}
        self._multiples = {1: self}

    def times(self, copies: int) -> Function:
        """This function for several sets of operands at once, in one call or launch."""
        if copies not in self._multiples:
            width = len(self.dims)

            def body(*args: Tensor) -> list[Tensor]:
                sets = (args[at : at + width] for at in range(0, len(args), width))
                return [result for operands in sets for result in self.body(*operands)]

            dims = [
                tuple(name and f"{name}_{copy}" for name in names)
                for copy in range(copies)
                for names in self.dims
            ]
            self._multiples[copies] = Function(f"{self.name} ×{copies}", body, dims, copies)
        return self._multiples[copies]

    def _fold(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        def fold(names: Dims, tensor: Tensor) -> Tensor:
            if not names or not (names[-1] or "").startswith(LENGTH):
                return tensor
            lead = len(names) - 1
            return tensor.view(*tensor.shape[:lead], math.prod(tensor.shape[lead:]))

        return list(map(fold, self.dims, tensors))

    def uncompiled(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Run the function with torch's own kernels."""
        return self.body(*self._fold(tensors))

    def bind(self, tensors: Sequence[Tensor], device: Any, source_only: bool = False) -> Bound:
        """The code for operands like these on a device, compiled now if there is none yet."""
        key = (device, source_only, *[(t.shape, t.dtype) for t in tensors])
        bound = self._bound.get(key)
        if bound is None:
            with _LOCK:
                bound = self._bound[key] = self._bind(self._fold(tensors), device, source_only)
        return bound

    def _bind(self, tensors: Sequence[Tensor], device: Any, source_only: bool) -> Bound:
        sizes: dict[str, int] = {}
        by_value: dict[int, str] = {}

        def symbol(name: str | None, size: int) -> int | str:
            if name is None or (size == 1 and not name.startswith((LENGTH, BATCH))):
                return size
            if name.startswith("axis") and int(name[4:]) >= 2 and size <= _SMALL_WINDOW:
                return size
            if name == BY_VALUE:
                name = by_value.setdefault(size, f"size{len(by_value)}")
            sizes[name] = size
            return name

        dynamic = tuple(
            Operand(tuple(symbol(*dim) for dim in zip(names, t.shape, strict=True)), t.dtype)
            for names, t in zip(self.dims, tensors, strict=True)
        )
        hints = _hints(sizes, on_gpu=device.type != "cpu")
        lowered = self._variant(dynamic, hints, device, source_only)
        # Inductor takes a dynamic size to be at least 2, but a length or a batch only bounds loops.
        if lowered is not None and lowered.accepts([max(size, 2) for size in sizes.values()]):
            return Bound(lowered, list(sizes.values()), self._fold)
        # The sizes are tied to each other, as by a reshape, or too large for 32-bit indices.
        exact = tuple(Operand(tuple(t.shape), t.dtype) for t in tensors)
        lowered = self._variant(exact, {}, device, source_only)
        assert lowered is not None
        return Bound(lowered, [], self._fold)

    def _variant(
        self, operands: tuple[Operand, ...], hints: dict[str, int], device: Any, source_only: bool
    ) -> Lowered | None:
        key = (operands, tuple(hints.values()), device, source_only)
        if source_only and (*key[:-1], False) in self._variants:
            return self._variants[(*key[:-1], False)]
        if key not in self._variants:
            _log.info("Compiling %s", self.name)
            try:
                self._variants[key] = _torch.lower(
                    self.body,
                    operands,
                    hints,
                    device,
                    side_by_side=self.copies > 1,
                    source_only=source_only,
                )
            except _torch.SizesDoNotFit:
                self._variants[key] = None
        return self._variants[key]


def _hints(sizes: dict[str, int], on_gpu: bool) -> dict[str, int]:
    """Large examples that do not depend on which leaf came first, so neither does the code.

    Inductor picks its threads, and whether to sum in blocks, from them. A GPU loads several
    elements at once only where it knows that the length divides.
    """
    axes = [name for name in sizes if not name.startswith((LENGTH, BATCH))]
    base = {1: 65536, 2: 4096, 3: 128}.get(len(axes), 8)
    hints = {}
    for name, size in sizes.items():
        if name in axes:
            hints[name] = base + 2 * axes.index(name) + 1
        elif name.startswith(BATCH):
            hints[name] = 61
        else:
            hints[name] = 2**22 + (0 if on_gpu and size % 16 == 0 else 1)
    return hints
