"""What the symbols in a graph's equations mean."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import NamedTuple

from torch.fx import Node

from opake_compile.graph import marks
from opake_compile.graph.graph import RuleGraph

_OF_THE_RULE = {
    "grad": "the gradient",
    "param": "the parameter",
    "step": "the parameter's step, counted from 1",
    "new": "whether this step starts the state",
    "size": "the length of this axis of the parameter",
    "constant": "a tensor that the rule holds",
    "foreign": "the update from another library's transformation",
}
_DERIVED = {
    "sigma": "the standard deviation of the gradient's noise",
    "elements": "the number of elements in the sum over the model",
    "squares": "the private estimate of the gradient's square",
    "noise": "fresh Gaussian noise with standard deviation 1",
}


class Symbol(NamedTuple):
    """A name in the equations.

    Attributes:
        derived: It is an input that the compiler brought in or named, so the source lacks it.
    """

    name: str
    meaning: str
    derived: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.meaning}"


def gist(documented: object) -> str:
    """The first line of a docstring."""
    return (inspect.getdoc(documented) or "").partition("\n")[0]


def symbols_of(graph: RuleGraph, names: Mapping[Node, str]) -> list[Symbol]:
    """A graph's inputs, less the hyper-parameters, and then the operations that torch lacks."""
    nodes = graph.live()
    inputs = [_input(graph, n, names[n]) for n in nodes if n.op == "placeholder" and n in names]
    found = [*inputs, *map(_operation, nodes)]
    return sorted(dict.fromkeys(filter(None, found)), key=lambda symbol: not symbol.derived)


def _input(graph: RuleGraph, node: Node, name: str) -> Symbol | None:
    role, key = node.meta["source"]
    if role == "hyper":
        return None
    if role == "state" and (slot := graph.slots[key]).encodes:
        what = "the scale of each block" if slot.spec.blocks_of else "the 8-bit codes"
        less = ", less its φ" if f"{slot.encodes}:excess" in graph.slots else ""
        return Symbol(name, f"{what} of {slot.encodes}{less}", True)
    if role == "state" and (moment := graph.slots[key].variance_of):
        return Symbol(name, f"φ, the noise's variance in {moment}", True)
    if role == "state":  # It has another name if its own is taken, as `g` is.
        which = "state" if name == key else f"the state {key!r}"
        return Symbol(name, f"{which} as the last step left it", name != key)
    if role in _DERIVED:
        return Symbol(name, _DERIVED[role], True)
    return Symbol(name, _OF_THE_RULE.get(role, f"an input of the kind {role!r}"))


def _operation(node: Node) -> Symbol | None:
    if not inspect.isfunction(node.target) or node.target.__module__ != marks.__name__:
        return None
    if node.kwargs.get("stochastic"):
        return Symbol("round_stochastically(…)", "rounded up or down at random, so without bias")
    if node.target is marks.global_sum:
        return Symbol("global_sum(…)", "the sum over every element of every leaf")
    sentence = gist(node.target).partition(". ")[0].removesuffix(".").replace("`", "")
    name = "⟨…⟩" if node.target is marks.scalar else f"{node.target.__name__}(…)"
    return Symbol(name, sentence[:1].lower() + sentence[1:])
