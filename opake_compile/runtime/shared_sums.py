"""Which global sums of a schedule's programs are one sum."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence

from opake_compile.compiler.program import Program
from opake_compile.graph.source import rule_error
from opake_compile.graph.sums import OwnSum, RuleCall

_Sum = dict[Program, str]
"""One sum, with the name that each program has for it."""


def shared_names(programs: Sequence[Program]) -> dict[Program, dict[str, str]]:
    """For each program, from its names for its sums to the schedule's."""
    names = {program: {name: name for name in program.sums} for program in programs}

    def rename(program: Program, name: str, shared: str) -> None:
        for suffix in ("", " count"):  # an RMS may count its elements with a second sum
            if name + suffix in names[program]:
                names[program][name + suffix] = shared + suffix

    sums = _own_sums(programs)
    for i, members in enumerate(sums):
        place = next((n for n, wider in enumerate(sums) if _repeats(members, wider)), i)
        for program, name in members.items():
            rename(program, name, f"sum {place + 1}")
    if len({program.config for program in programs}) > 1:  # only some may be wrapped
        for program in programs:
            for i, (name, _) in enumerate(program.graph.clipped):
                rename(program, name, f"direction {i + 1}")
    return names


def _own_sums(programs: Sequence[Program]) -> list[_Sum]:
    """Those of one function meet by their order; of two, by expression or else by call site."""
    by_order: dict[tuple[RuleCall, int], _Sum] = {}
    for program in programs:
        for name, own in program.graph.own_sums.items():
            by_order.setdefault((own.use, own.order), {})[program] = name
    sums = list(by_order.values())
    for members in sums:
        _check_order(members)
    for trait in ("expression", "site"):
        for first, second in itertools.combinations(sums, 2):
            ours, theirs = ({getattr(own, trait) for own in _calls(s)} for s in (first, second))
            if ours and ours == theirs and first.keys().isdisjoint(second):
                if trait == "site":
                    _warn_of_mixing(_calls(first)[0], _calls(second)[0])
                first.update(second)
                second.clear()
    return list(filter(None, sums))


def _repeats(members: _Sum, wider: _Sum) -> bool:
    """Whether a rule asks again for a sum in which it has met another rule."""
    ours, theirs = _calls(members), _calls(wider)
    return (
        members.keys() < wider.keys()
        and {call.use for call in ours} < {call.use for call in theirs}
        and len({call.expression for call in (*ours, *theirs)}) == 1
    )


def _calls(members: _Sum) -> list[OwnSum]:
    return [program.graph.own_sums[name] for program, name in members.items()]


def _check_order(members: _Sum) -> None:
    calls = _calls(members)
    counts = {
        (call.line, sum(own.use == call.use for own in program.graph.own_sums.values()))
        for program, call in zip(members, calls, strict=True)
    }
    for (line, count), (other_line, other_count) in itertools.combinations(sorted(counts), 2):
        if line != other_line and count != other_count:
            raise rule_error(
                f"Leaves that take different branches of {calls[0].use.function.__name__} meet in "
                "a global sum by the order of the calls, and here the branches make different "
                "numbers of calls. Make the same calls in each, or move them out of the branches.",
                line,
            )


def _warn_of_mixing(first: OwnSum, second: OwnSum) -> None:
    message = (
        f"{first.use.function.__name__} and {second.use.function.__name__} give different "
        "expressions to one call of a global sum, which adds them together. If that is meant, "
        "make the call in a rule that wraps each of them. If not, give each its own call."
    )
    warnings.warn_explicit(message, UserWarning, first.line.file, first.line.number)
