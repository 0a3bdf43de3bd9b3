"""The report, and its text and JSON."""

from __future__ import annotations

import html
import json
import os
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opake_compile.errors import ConfigurationError
from opake_compile.fronts.trees import listing
from opake_compile.report.contents import Contents, plural
from opake_compile.report.graphs import Pass


def _section(title: str, lines: Any) -> str:
    return f"{title}\n" + textwrap.indent("\n".join(map(str, lines)), "  ")


class Report(Contents):
    """What `oc.explain` gives. Printing it shows a summary."""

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
