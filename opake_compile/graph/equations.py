"""A graph as equations that a person can read, in the names of the user's own rule."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from opake_compile.graph import marks, ops
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.source import Line
from opake_compile.graph.spec import spec_of
from opake_compile.graph.walk import ancestors

_ATOM = 9
_INFIX = {
    "or_": (" | ", 0), "and_": (" & ", 0),
    "lt": (" < ", 1), "le": (" ≤ ", 1), "gt": (" > ", 1), "ge": (" ≥ ", 1),
    "eq": (" == ", 1), "ne": (" ≠ ", 1),
    "add": (" + ", 2), "sub": (" − ", 2),
    "mul": ("·", 3), "truediv": (" / ", 3), "floordiv": (" // ", 3), "mod": (" % ", 3),
    "matmul": (" @ ", 3), "pow": ("^", 5),
}  # fmt: skip
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_NAMES = {"clamp_min": "max", "clamp_max": "min", "linalg_vector_norm": "norm"}
_TRANSPORT = (marks.load, marks.scalar, marks.store)
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


class Equation(NamedTuple):
    """One named value.

    Attributes:
        needs: The names in its expression.
        host: It is one number, which the host computes.
        result: It is stored, or is the update.
    """

    name: str
    expression: str
    needs: tuple[str, ...]
    line: Line | None
    host: bool
    result: bool = False

    def __str__(self) -> str:
        return f"{self.name} {'←' if self.result else '='} {self.expression}"


def _operands(node: Node) -> list[Node]:
    """A hint's other arguments are notes for passes, and compute nothing."""
    if node.target in marks.HINTS:
        return node.all_input_nodes[:1]
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)  # type: ignore[arg-type]
    return found


class Printer:
    """Writes the equations of one graph after each pass. A value keeps its name between them."""

    def __init__(self) -> None:
        self.names: dict[Node, str] = {}
        self._plain = False
        self._needs: list[str] = []
        self.shown: set[Node] = set()
        self._results: dict[str | None, tuple[Node, Line | None]] = {}

    def equations(self, graph: RuleGraph, plain: bool = False) -> list[Equation]:
        """The equations as they stand, inputs first.

        `plain` leaves out where numbers are loaded, stored and computed, but not their rounding.
        """
        self._plain = plain
        is_stored = graph.update.target is marks.store
        results = [*graph.writes.items()]
        results.append(("p" if is_stored and graph.target.in_place else "update", graph.update))
        uses = collections.Counter(node for _, node in results)
        nodes = graph.live()
        for node in reversed(nodes):
            if uses[node] or node.target is marks.global_sum:
                uses.update(_operands(node))
        nodes = [node for node in nodes if uses[node] or node.target is marks.global_sum]
        self._name([node for node in nodes if _wants_a_name(node, uses[node])])
        named = [n for n in nodes if n in self.shown and n.op != "placeholder"]
        lines = [self._line(graph, name) for name in (*graph.writes, None)]
        return [self._equation(self.names[n], n, n.meta["line"], False) for n in named] + [
            self._equation(name, node, line, True)
            for (name, node), line in zip(results, lines, strict=True)
        ]

    def text(self, node: Node) -> str:
        """A value of the last graph, by its name or else as an expression."""
        return self._term(node)[0]

    def condition(self, graph: RuleGraph) -> str:
        """The steps that take a graph, in its inputs' names. It is empty if all do."""
        self._plain = True
        self._name([node for node in ancestors(graph.tests) if node.op == "placeholder"])
        parts = []
        for test, answer in graph.tests.items():
            if answer:
                parts.append(self._inside(test, 1))
            elif opposite := _OPPOSITES.get(ops.op_name(test)):
                parts.append(_INFIX[opposite][0].join(self._inside(arg, 2) for arg in test.args))
            else:
                parts.append(f"not {self._inside(test, _ATOM)}")
        return " and ".join(parts)

    def _line(self, graph: RuleGraph, state: str | None) -> Line | None:
        """The line that computed a state, or the update. Only a user's pass can move it."""
        node = graph.update if state is None else graph.writes[state]
        old, line = self._results.get(state, (None, None))
        if old is None or (graph.in_users_pass and node is not old):
            declared = graph.line if state is None else graph.slots[state].line
            line = node.meta["line"] or line or declared
        self._results[state] = node, line
        return line

    def _name(self, nodes: list[Node]) -> None:
        self.shown = set(nodes)
        taken: dict[str, Node] = {}
        for node in sorted(nodes, key=lambda n: (n.op != "placeholder", n not in self.names)):
            label = node.meta.get("label")
            numbered = (
                f"{label or 'e'}{str(n).translate(_SUBSCRIPTS)}"
                for n in itertools.count(1 + bool(label))
            )
            wishes = itertools.chain([self.names.get(node), label], numbered)
            self.names[node] = name = next(w for w in wishes if w and w not in taken)
            taken[name] = node

    def _equation(self, name: str, node: Node, line: Line | None, result: bool) -> Equation:
        self._needs = []
        text = (self._term(node) if result else self._call(node))[0]
        needs = tuple(dict.fromkeys(self._needs))
        return Equation(name, text, needs, line, spec_of(node).host, result)

    def _term(self, arg: object) -> tuple[str, int]:
        """The text of an argument, and how tightly it binds."""
        if isinstance(arg, Node):
            if arg not in self.shown:
                return self._call(arg)
            self._needs.append(self.names[arg])
            return self.names[arg], _ATOM
        if isinstance(arg, (tuple, list)):
            return f"({', '.join(self._term(item)[0] for item in arg)})", _ATOM
        if isinstance(arg, slice):
            parts = (arg.start, arg.stop, *([] if arg.step is None else [arg.step]))
            return ":".join("" if p is None else self._term(p)[0] for p in parts), _ATOM
        text = "…" if arg is ... else f"{arg:g}" if type(arg) is float else str(arg)
        return text.removeprefix("torch."), 4 if text.startswith("-") else _ATOM

    def _inside(self, arg: object, strength: int) -> str:
        text, own = self._term(arg)
        return text if own >= strength else f"({text})"

    def _call(self, node: Node) -> tuple[str, int]:
        name, args = ops.op_name(node), node.args
        is_transport = node.target in _TRANSPORT and not node.kwargs.get("stochastic")
        if (name == "add" and not node.all_input_nodes) or (self._plain and is_transport):
            return self._term(args[0])
        if name in _INFIX and len(args) == 2:
            sign, strength = _INFIX[name]
            left = self._inside(args[0], strength + (name == "pow"))
            return left + sign + self._inside(args[1], strength + 1), strength
        if name == "neg":
            return "−" + self._inside(args[0], 5), 4
        if name == "getitem":
            index = self._term(args[1])[0]
            index = index[1:-1] if isinstance(args[1], tuple) else index
            return f"{self._inside(args[0], _ATOM)}[{index}]", _ATOM
        if node.target is marks.scalar:
            return f"⟨{self._term(args[0])[0]}⟩", _ATOM
        details: Iterable[tuple[str, object]] = node.kwargs.items()
        if node.target is marks.store:
            name = "round_stochastically" if node.kwargs["stochastic"] else name
        elif getattr(node.target, "__module__", "") == marks.__name__:
            details = ()
        words = [self._term(arg)[0] for arg in args]
        if node.target is marks.store:
            words, details = [*words, self._term(node.kwargs["dtype"])[0]], ()
        words += [f"{key}={self._term(value)[0]}" for key, value in details]
        return f"{_NAMES.get(name, name)}({', '.join(words)})", _ATOM


def _wants_a_name(node: Node, uses: int) -> bool:
    if node.op == "placeholder":
        return True
    if node.target in _TRANSPORT:
        return False
    is_short = all(arg.op == "placeholder" for arg in node.all_input_nodes) and spec_of(node).host
    return "label" in node.meta or (uses != 1 and not is_short) or node.target in marks.EXCHANGES
