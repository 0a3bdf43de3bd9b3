"""What the symbols in a graph's equations mean."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import NamedTuple

from torch.fx import Node

from opake_compile.graph import marks
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.sources import (
    SIGMA,
    BaseUpdate,
    Constant,
    Elements,
    Fixed,
    IsNew,
    Normal,
    OldState,
    Scalar,
    Size,
    source_of,
)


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
    if node.meta["meaning"]:
        return Symbol(name, node.meta["meaning"], True)
    match source := source_of(node):
        case OldState(own) if graph.slots[own].meaning:
            return Symbol(name, graph.slots[own].meaning, True)
        case OldState(own):  # It has another name if its own is taken, as `g` is.
            which = "state" if name == own else f"the state {own!r}"
            return Symbol(name, f"{which} as the last step left it", name != own)
        case Fixed():
            return Symbol(name, source.value, source is SIGMA)
        case IsNew():
            return Symbol(name, "whether this step starts the state")
        case Size():
            return Symbol(name, "the length of this axis of the parameter")
        case Constant():
            return Symbol(name, "a tensor that the rule holds")
        case BaseUpdate():
            return Symbol(name, "the update from another library's transformation")
        case Elements():
            return Symbol(name, "the number of elements in the sum over the model", True)
        case Normal():
            return Symbol(name, "fresh Gaussian noise with standard deviation 1", True)
        case Scalar():
            return Symbol(name, "a number for the whole optimizer, from the host")
    return None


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
