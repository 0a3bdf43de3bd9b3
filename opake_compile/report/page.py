"""The report as one HTML page. Users' text reaches it only through an escaping library."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

import jinja2
import pygments
import pygraphviz
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import CppLexer, PythonLexer

from opake_compile.graph.source import Line
from opake_compile.report.contents import Contents, KernelInfo, Listing, plural, size
from opake_compile.report.equations import Equation
from opake_compile.report.graphs import Pass

_MOST_DRAWN = 12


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
                return f"#source{at}-{line.number}"
        return ""

    def blocks(self) -> list[tuple[str, Markup]]:
        return [
            (
                Path(file).name,
                _highlight(
                    textwrap.dedent(text),
                    PythonLexer(),
                    linespans=f"source{at}",
                    linenos="inline",
                    linenostart=first,
                ),
            )
            for at, (file, first, text) in enumerate(self.listings)
        ]


def _highlight(code: str, lexer: object, **options: object) -> Markup:
    return Markup(pygments.highlight(code, lexer, HtmlFormatter(**options)))


def _kernel_code(kernel: KernelInfo) -> list[Markup]:
    """The kernels and the function that calls them, without Inductor's preamble."""
    lexer = CppLexer() if kernel.language == "C++" else PythonLexer()
    bodies = re.findall(r"'''\n(.*?)'''", kernel.source, re.DOTALL)
    call = re.search(r" *def call\(.*?\n\n", kernel.source, re.DOTALL)
    host = textwrap.dedent(call[0]) if call else kernel.source
    return [*(_highlight(body, lexer) for body in bodies), _highlight(host, PythonLexer())]


def _label(text: str) -> str:
    """Graphviz reads backslashes and entities in a label, and a label in <> as markup."""
    lines = textwrap.wrap(text, 26, subsequent_indent=" ", break_long_words=False) or [""]
    return "".join(line.replace("\\", "\\\\").replace("&", "&amp;") + "\\l" for line in lines)


def _status(equation: Equation, step: Pass) -> str:
    def among(equations: list[Equation]) -> bool:
        return any((e.name, e.result) == (equation.name, equation.result) for e in equations)

    if equation not in step.equations:
        return "" if among(step.equations) else "removed"
    return "same" if equation not in step.added else "changed" if among(step.removed) else "added"


def _drawing(step: Pass, sources: _Sources) -> Markup:
    graph = pygraphviz.AGraph(name="rule", directed=True, ranksep=0.28, nodesep=0.2, bgcolor="none")
    graph.node_attr.update(
        shape="box",
        style="rounded,filled",
        fontname="Courier",
        fontsize=11,
        height=0.3,
        margin="0.12,0.05",
    )
    graph.edge_attr.update(arrowsize=0.6, color="#8a94a3")
    shown = [e for e in (*step.equations, *step.removed) if _status(e, step)]
    nodes = {e.name: f"n{at}" for at, e in enumerate(shown) if not e.result}
    for at, equation in enumerate(shown):
        kinds = [_status(equation, step), *["host"] * equation.host, *["result"] * equation.result]
        link = {"URL": sources.anchor(equation.line), "class": " ".join(kinds)}
        graph.add_node(f"n{at}", label=_label(str(equation)), tooltip="show its line", **link)
    for at, equation in enumerate(shown):
        for name in equation.needs:
            if name in nodes:
                graph.add_edge(nodes[name], f"n{at}")
    svg = graph.draw(format="svg", prog="dot").decode()
    return Markup(svg[svg.index("<svg") :])


def render(report: Contents) -> str:
    """The page."""
    sources = _Sources(report)
    loader = jinja2.PackageLoader("opake_compile.report", ".")
    return (
        jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        .get_template("page.html")
        .render(
            report=report,
            graphs=report.graphs[:_MOST_DRAWN],
            sources=sources,
            drawing=lambda step: _drawing(step, sources),
            kernel_code=_kernel_code,
            code_style=Markup(HtmlFormatter(style="friendly").get_style_defs(".highlight")),
            plural=plural,
            size=size,
        )
    )
