"""The report, and its text and JSON."""

from __future__ import annotations

import html
import json
import os
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from opake_compile.errors import ConfigurationError
from opake_compile.fronts.trees import listing
from opake_compile.report.dry_run import Kernel
from opake_compile.report.graphs import Graph, Pass


class Listing(NamedTuple):
    """The source of a function."""

    file: str
    first_line: int
    text: str


@dataclass
class Bucket:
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
        bytes_moved: What the kernels read and write, with each operand counted once a call.
        launches: Of those kernels. Packing, drawing noise and adding up sums come on top.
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


def _section(title: str, lines: Any) -> str:
    return f"{title}\n" + textwrap.indent("\n".join(map(str, lines)), "  ")


@dataclass(repr=False)
class Report:
    """What `oc.explain` gives. Printing it shows a summary.

    Attributes:
        graphs: One for each class of leaves that the rule treats in its own way.
    """

    rule: str
    arguments: dict[str, str]
    leaves: int
    elements: int
    listings: list[Listing]
    graphs: list[Graph]
    buckets: list[Bucket]
    kernels: list[Kernel]
    cost: Cost

    @property
    def source(self) -> str:
        """The rule as it was written."""
        return "\n".join(textwrap.dedent(part.text) for part in self.listings)

    @property
    def passes(self) -> list[Pass]:
        """The passes of the first graph."""
        return self.graphs[0].passes if self.graphs else []

    def __repr__(self) -> str:
        arguments = ", ".join(f"{k}={v}" for k, v in self.arguments.items() if v != "None")
        parts = [
            textwrap.fill(f"{self.rule}({arguments})", 100, subsequent_indent="    "),
            f"on {plural(self.leaves, 'leaf')}, {plural(self.elements, 'element')}",
        ]
        for graph in self.graphs[:1]:
            which = f", for {listing(graph.leaves, 1)}" if len(self.graphs) > 1 else ""
            changes = [
                f"{step.name:<16}+{len(step.added)} −{len(step.removed)} equations"
                for step in graph.passes
                if step.added or step.removed
            ]
            parts.append(_section(f"Rule{which}", _at_most(12, graph.passes[0].equations)))
            parts.append(_section("Passes", changes))
            stages = [textwrap.shorten(f"{n}. {s}", 96) for n, s in enumerate(graph.stages, 1)]
            parts.append(_section("Stages", stages))
        parts.append(_section("Buckets", _at_most(4, self.buckets)))
        return "\n".join([*parts, _section("Cost", [self.cost])])

    def text(self) -> str:
        """Everything: the source, the graph after each pass, stages, buckets and kernels."""
        parts = [str(self), _section("Source", [self.source])]
        for graph in self.graphs:
            parts.append(f"Graph for {listing(graph.leaves)}")
            for step in graph.passes:
                lines = [f"{'+' if e in step.added else ' '} {e}" for e in step.equations]
                lines = [f"- {e}" for e in step.removed] + lines
                changed = step.added or step.removed or step is graph.passes[0]
                parts.append(_section(f"After {step.name}", lines if changed else ["no change"]))
            parts.append(_section("Stages", graph.stages))
        parts += [
            _section(f"Bucket: {b}", [*b.kernels, *map(repr, b.leaves)]) for b in self.buckets
        ]
        parts += [_section(f"{k.name} ({k.language})", [k.source]) for k in self.kernels]
        return "\n\n".join(parts)

    def to_json(self) -> str:
        """Everything, as JSON."""

        def step(done: Pass) -> dict[str, Any]:
            lists = {
                key: list(map(str, getattr(done, key))) for key in ("equations", "added", "removed")
            }
            return {"name": done.name, **lists, "code": done.graph_module.code.strip()}

        graphs = [
            {
                "leaves": g.leaves,
                "passes": list(map(step, g.passes)),
                "stages": list(map(asdict, g.stages)),
            }
            for g in self.graphs
        ]
        head = {
            key: getattr(self, key) for key in ("rule", "arguments", "leaves", "elements", "source")
        }
        tables = {key: list(map(asdict, getattr(self, key))) for key in ("buckets", "kernels")}
        return json.dumps({**head, "graphs": graphs, **tables, "cost": asdict(self.cost)}, indent=1)

    def to_html(self) -> str:
        """One page that needs no network. It takes the `html` extra."""
        try:
            from opake_compile.report.page import render
        except ModuleNotFoundError as error:
            raise ConfigurationError(
                f"The page needs {error.name}. Install the `html` extra."
            ) from None
        return render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as .html, .json or .txt, by the suffix of the path."""
        writers = {".html": self.to_html, ".json": self.to_json, ".txt": self.text}
        if Path(path).suffix not in writers:
            raise ConfigurationError(
                f"The path must end in {', '.join(writers)}; got {str(path)!r}."
            )
        Path(path).write_text(writers[Path(path).suffix](), encoding="utf-8")

    def _repr_html_(self) -> str:
        page = html.escape(self.to_html())
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{page}" width="100%" height="800"></iframe>'
        )


def _at_most(most: int, items: list[Any]) -> list[Any]:
    return (
        items if len(items) <= most else [*items[: most - 1], f"… and {len(items) - most + 1} more"]
    )
