"""The report as one HTML page.

Users' text reaches it only through an escaping library, or as JSON that the script shows as text.
"""

from __future__ import annotations

import json
import re
import textwrap
from pathlib import Path

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import CppLexer, PythonLexer
from pygments.token import Comment, Keyword, Number, String, Text

from opake_compile.graph.source import Line
from opake_compile.report.contents import (
    Contents,
    KernelInfo,
    Listing,
    clipping_facts,
    clipping_kinds,
    plural,
    size,
)
from opake_compile.report.equations import Equation
from opake_compile.report.graphs import Pass
from opake_compile.report.layout import label, lay_out

_COLOURED = (Keyword, String, Number, Comment)


class _Sources:
    """The listings, and an anchor for each line that an equation stems from."""

    def __init__(self, report: Contents) -> None:
        self.listings = list(report.listings)
        equations = [e for g in report.graphs for step in g.passes for e in step.equations]
        for line in sorted({equation.line for equation in equations if equation.line}):
            if not self.anchor(line) and line.text:  # in a helper of the rule
                self.listings.append(Listing(line.file, line.number, line.text + "\n"))

    def anchor(self, line: Line | None) -> str:
        for at, (file, first, text) in enumerate(self.listings):
            if line and line.file == file and 0 <= line.number - first < text.count("\n"):
                return f"source{at}-{line.number}"
        return ""

    def blocks(self) -> list[tuple[str, Markup]]:
        return [
            (
                Path(file).name,
                _highlight(
                    textwrap.dedent(text),
                    "Python",
                    linespans=f"source{at}",
                    linenos="inline",
                    linenostart=first,
                ),
            )
            for at, (file, first, text) in enumerate(self.listings)
        ]


def _highlight(code: str, language: str, **options: object) -> Markup:
    """Tokens that get no colour get no tag either, since kernels are most of the page's bytes."""
    lexer = CppLexer() if language == "C++" else PythonLexer()
    tokens = [
        (next((kind for kind in _COLOURED if token in kind), Text), text)
        for token, text in lexer.get_tokens(code)
    ]
    return Markup(pygments.format(tokens, HtmlFormatter(**options)))


def _kernel_code(kernel: KernelInfo) -> list[Markup]:
    """The source. Of a module of Inductor's, the kernels and the function that calls them."""
    call = re.search(r"^ *def call\(.*?\n\n", kernel.source, re.DOTALL | re.MULTILINE)
    if not (call and re.search(r"^async_compile = ", kernel.source, re.MULTILINE)):
        return [_highlight(kernel.source, kernel.language)]
    bodies = re.findall(r"'''\n(.*?)'''", kernel.source, re.DOTALL)
    host = _highlight(textwrap.dedent(call[0]), "Python")
    return [*(_highlight(body, kernel.language) for body in bodies), host]


def _legend(step: Pass) -> list[tuple[str, str]]:
    names: dict[str, list[str]] = {}
    for symbol in step.symbols:
        names.setdefault(symbol.meaning, []).append(symbol.name)
    return [(", ".join(alike), meaning) for meaning, alike in names.items()]


class _Data:
    """What the script shows. Passes and graphs have most parts in common, so each stands once."""

    def __init__(self, sources: _Sources) -> None:
        self._sources = sources
        self._index: dict[str, int] = {}
        self._parts: list[object] = []

    def of(self, report: Contents) -> dict[str, object]:
        graphs = [
            {
                "passes": list(map(self._pass, graph.passes)),
                "stages": self._shared(list(map(str, graph.stages))),
            }
            for graph in report.graphs
        ]
        numbered = reversed(list(enumerate(report.graphs)))  # a leaf leads to its first branch
        graph_of = {name: at for at, graph in numbered for name in graph.leaves}
        leaves = [
            (name, report.shapes.get(name), graph_of[name], at)
            for at, bucket in enumerate(report.buckets)
            for name in bucket.leaves
        ]
        kinds = clipping_kinds(report.clipping) if report.clipping else {}
        clipped = [(name, self._shared(kind)) for kind, names in kinds.items() for name in names]
        return {"parts": self._parts, "graphs": graphs, "leaves": leaves, "clipped": clipped}

    def _shared(self, part: object) -> int:
        at = self._index.setdefault(json.dumps(part), len(self._parts))
        if at == len(self._parts):
            self._parts.append(part)
        return at

    def _pass(self, step: Pass) -> int:
        rows = step.diff()
        drawn = [equation for status, equation in rows if status != "replaced"]
        return self._shared(
            {
                "name": step.name,
                "purpose": step.purpose,
                "changes": bool(step.added or step.removed),
                "rows": [self._row(status, equation) for status, equation in rows],
                "symbols": self._shared(_legend(step)),
                "layout": self._shared(lay_out(drawn)._asdict()),
            }
        )

    def _row(self, status: str, equation: Equation) -> int:
        return self._shared(
            {
                "status": status,
                "kinds": " host" * equation.host + " result" * equation.result,
                "text": str(equation),
                "label": label(equation),
                "line": self._sources.anchor(equation.line),
            }
        )


def render(report: Contents) -> str:
    """The page."""
    sources = _Sources(report)

    def by_shape(names: list[str]) -> dict[tuple[int, ...] | None, list[str]]:
        groups: dict[tuple[int, ...] | None, list[str]] = {}
        for name in names:
            groups.setdefault(report.shapes.get(name), []).append(name)
        return groups

    loader = jinja2.PackageLoader("opake_compile.report", ".")
    return (
        jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        .get_template("page.html")
        .render(
            report=report,
            data=_Data(sources).of(report),
            sources=sources,
            kernel_at={kernel.name: at for at, kernel in enumerate(report.kernels)},
            kernel_code=_kernel_code,
            by_shape=by_shape,
            clipping_facts=clipping_facts,
            plural=plural,
            size=size,
        )
    )
