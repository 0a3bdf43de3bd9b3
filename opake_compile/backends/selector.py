"""Choosing a back end: the one that was asked for or, with one warning, the next that can run."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from opake_compile.backends import per_leaf
from opake_compile.backends.inductor import Assignment
from opake_compile.backends.table import KernelListing, Launch, Table

BACKENDS = ("inductor", "torch.compile", "eager")

_Result = TypeVar("_Result")
_warned: set[str] = set()


@functools.cache
def _torch_compile_works(device: torch.device) -> bool:
    try:
        with torch.inference_mode(False):
            torch.compile(lambda x: x + 1, fullgraph=True)(torch.zeros(2, device=device))
    except Exception:
        return False
    return True


class BackendSelector:
    """The back ends of one optimizer.

    Attributes:
        backend: The least of those that have run its stages.
        notes: Why that is not the one asked for, and what else makes a step slow.
    """

    def __init__(self, backend: str) -> None:
        self.asked = self.backend = backend
        self.notes: dict[str, None] = {}

    def launches(self, table: Table, addresses: Tensor) -> list[Launch]:
        """What a step calls for a table. What can fail to build has been built."""
        backend, launches = self._first(table, lambda ours: ours.launches(addresses))
        if launches is not None:
            return launches
        body = per_leaf.eager(table.kernel)
        if backend == "torch.compile":
            on_failure = functools.partial(self._give_up, backend, "eager")
            body = per_leaf.through_torch_compile(table.kernel, on_failure)
        return [per_leaf.launch(table, dict.fromkeys(range(len(table.sizes)), body))]

    def listings(self, table: Table) -> list[KernelListing]:
        """The code that a step would run for a table."""
        listings = self._first(table, Assignment.listings)[1]
        count = len(table.sizes)
        return (
            [KernelListing("Python", table.kernel.text, count, count)]
            if listings is None
            else listings
        )

    def _first(
        self, table: Table, use: Callable[[Assignment], _Result]
    ) -> tuple[str, _Result | None]:
        if table.device.type == "meta":
            return "eager", None
        if self.asked != "inductor":
            return self.asked, None
        try:
            assignment = Assignment(table)
            result = use(assignment)
        except Exception as error:
            following = "torch.compile" if _torch_compile_works(table.device) else "eager"
            self._give_up("inductor", following, error)
            return following, None
        self.notes |= assignment.notes
        return "inductor", result

    def _give_up(self, backend: str, following: str, error: Exception) -> None:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        if type(error).__name__ == "InvalidCxxCompiler":
            cause = "There is no C++ compiler: install g++ or clang++"
        note = f"The {backend} back end cannot run, so the slower {following} one does. {cause}."
        before, self.backend = self.backend, max(self.backend, following, key=BACKENDS.index)
        self.notes[note] = None
        if self.backend != before and note not in _warned:
            _warned.add(note)
            warnings.warn(
                f"opake_compile: {note} Pass backend={following!r} to choose it.", stacklevel=2
            )
