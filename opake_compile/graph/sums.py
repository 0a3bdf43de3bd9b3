"""What tells one of a rule's global sums from another rule's."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from opake_compile.graph import marks, state_names
from opake_compile.graph.ops import op_name
from opake_compile.graph.source import Line
from opake_compile.graph.sources import Constant, Elements, OldState, Source, source_of
from opake_compile.graph.walk import ancestors


class RuleCall(NamedTuple):
    """A rule's function, and which of its runs in one trace this is: a base may be used twice."""

    function: Callable[..., object]
    number: int


class OwnSum(NamedTuple):
    """A global sum that a rule asked for.

    Attributes:
        use: The innermost rule that was running.
        order: Its place among that one's sums.
        expression: A digest of what it adds up.
        site: The call's place in the code, which is finer than its line.
    """

    use: RuleCall
    order: int
    expression: str
    site: Hashable
    line: Line


def _spelling(source: Source | None, constants: Sequence[Tensor]) -> object:
    match source:
        case OldState(name):
            return OldState(state_names.parse(name).innermost)
        case Constant(index):
            return constants[index].tolist()
        case Elements():
            return Elements
    return source


def expression_of(result: Node, constants: Sequence[Tensor]) -> str:
    """A digest that is the same for the same maths, whichever rule or wrapper it stands in."""
    spelt: dict[Node, str] = {}
    for node in ancestors([result]):
        if node.op == "placeholder":
            words = _spelling(source_of(node), constants)
        else:
            name, args = op_name(node), tuple(map_arg(node.args, spelt.__getitem__))
            if node.target in marks.HINTS or name == "to":
                spelt[node] = spelt[node.all_input_nodes[0]]
                continue
            if name == "square" or (name == "pow" and args[1:] == (2,)):
                name, args = "mul", args[:1] * 2
            details = {} if node.target is marks.global_sum else dict(node.kwargs)
            operands = sorted(map(repr, args)) if name in ("add", "mul") else args
            words = name, operands, map_arg(details, spelt.__getitem__)
        spelt[node] = hashlib.sha256(repr(words).encode()).hexdigest()
    return spelt[result]
