"""What a report holds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from opake_compile.clipping.summary import ClippingSummary
from opake_compile.report.graphs import Graph


@dataclass
class KernelInfo:
    """A piece of generated code.

    Attributes:
        language: "C++", "Triton", or "Python" for the eager backend.
        calls: How often a step calls it.
        launches: On a GPU, how many device kernels those calls start; elsewhere, the calls.
    """

    name: str
    language: str
    source: str
    calls: int = 0
    launches: int = 0


class Listing(NamedTuple):
    """The source of a function."""

    file: str
    first_line: int
    text: str


@dataclass
class BucketInfo:
    """Leaves that step together."""

    leaves: list[str]
    elements: int
    dtype: str
    device: str
    layout: str
    kernels: list[str]

    def __str__(self) -> str:
        size = f"{plural(len(self.leaves), 'leaf')}, {self.elements:,} × {self.dtype}"
        return f"{size} on {self.device}, {self.layout}"


@dataclass
class Cost:
    """What one step takes in this process, when every leaf has a gradient.

    Attributes:
        bytes_moved: What the kernels read and write, with each operand counted once a stage.
        launches: On a CPU the calls of those kernels. On a GPU their launches, and those that add
            up the parts of global sums.
    """

    state_bytes: int
    bytes_moved: int
    kernels: int
    launches: int
    collectives: int
    uploads: int

    def __str__(self) -> str:
        counts = {"kernel": self.kernels, "launch": self.launches, "collective": self.collectives}
        return (
            f"{size(self.state_bytes)} of state; a step moves {size(self.bytes_moved)} with "
            + ", ".join(plural(count, noun) for noun, count in counts.items())
        )


def plural(count: int, noun: str) -> str:
    """A count with its noun."""
    many = {"leaf": "leaves", "launch": "launches"}.get(noun, noun + "s")
    return f"{count:,} {noun if count == 1 else many}"


def size(count: float) -> str:
    """A number of bytes."""
    power = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def clipping_facts(clipping: ClippingSummary) -> dict[str, str]:
    """What holds for the whole model, by its title."""
    facts = {
        "Route": clipping.route,
        "Reason": clipping.reason,
        "Bound": clipping.bound,
        "Physical batch": clipping.physical_batch,
        "Memory": clipping.memory,
    }
    return {title: text for title, text in facts.items() if text}


def clipping_kinds(clipping: ClippingSummary) -> dict[str, list[str]]:
    """For each way to find a norm, in words, the parameters that take it."""
    kinds: dict[str, list[str]] = {}
    for parameter in clipping.parameters:
        terms = " + ".join(parameter.terms)
        kinds.setdefault(f"{terms}; " * bool(terms) + f"norm: {parameter.norm}", []).append(
            parameter.name
        )
    return kinds


@dataclass(repr=False)
class Contents:
    """The facts of a report, apart from how they are shown.

    Attributes:
        graphs: One for each class of leaves that the rule treats in its own way.
        shapes: Each leaf's, by name.
        backend: The one in use, which is not the one asked for if that cannot run.
        notes: What makes the step slower, or its state larger, than it could be.
        privacy: The guarantee in words, if there is one.
        clipping: How each record's gradient is clipped, if the optimizer does that itself.
    """

    rule: str
    arguments: dict[str, str]
    leaves: int
    elements: int
    listings: list[Listing]
    graphs: list[Graph]
    buckets: list[BucketInfo]
    kernels: list[KernelInfo]
    cost: Cost
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    backend: str = "inductor"
    notes: list[str] = field(default_factory=list)
    privacy: str | None = None
    clipping: ClippingSummary | None = None
