"""How large the state is, and which option makes it smaller."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterable, Iterator

from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError, RuleError
from opake_compile.graph.host import HostFunction
from opake_compile.graph.sources import Hyper, Size
from opake_compile.report.contents import size
from opake_compile.runtime.engine import Engine
from opake_compile.runtime.hyperparameters import Hyperparameters
from opake_compile.runtime.leaves import Leaf
from opake_compile.runtime.state import shaped

_FAR_LARGER = 10


def state_bytes(leaves: Iterable[tuple[Leaf, Program]]) -> int:
    """This process's part. Any branch will do, since all have the same state."""
    return sum(
        math.prod(shaped(leaf, slot.spec, program.target.vmap_shape)[0]) * slot.dtype.itemsize
        for leaf, program in leaves
        for slot in program.slots.values()
        if not slot.spec.host
    )


def _alternatives(
    program: Program, values: dict[str, object], sizes: set[int]
) -> Iterator[tuple[str, list[int]]]:
    """The options that a trace depends on, each with other values, the nearest first."""
    guards = [HostFunction([guard]).sources for guard in program.graph.guards]
    for key, value in values.items():
        met = {type(source) for own in guards if Hyper(key) in own for source in own}
        if isinstance(value, bool):
            yield key, [not value]
        elif Size in met and isinstance(value, (int, float)):
            yield key, sorted((n for n in {1, *sizes} if n < value), reverse=True)
            yield key, sorted(n + 1 for n in sizes if n >= value)
        elif met and isinstance(value, int):  # a count, as of past gradients
            yield key, [value >> i for i in range(1, value.bit_length())]


def caps(
    engine: Engine, leaves: list[Leaf], hypers: Hyperparameters, in_place: bool
) -> Iterator[str]:
    """If the state is far larger than the parameters, a note on each option that halves it.

    They are found by tracing the rule with other values, so any rule's are.
    """
    given = engine.programs(hypers, in_place=in_place)

    def measure(some: list[Leaf], key: str, value: int) -> float:
        groups = [hypers[i].values for i in range(len(hypers))]
        groups = [group | {key: value} if key in group else group for group in groups]
        try:
            programs = engine.programs(
                Hyperparameters(hypers.configs, groups, 0), in_place=in_place
            )
            return state_bytes((leaf, programs(leaf)[0]) for leaf in some)
        except (ConfigurationError, RuleError):  # the rule refuses that value
            return math.inf

    held = [state_bytes([(leaf, given(leaf)[0])]) for leaf in leaves]
    weights = sum(math.prod(leaf.local_shape) * leaf.dtype.itemsize for leaf in leaves)
    limit = _FAR_LARGER * weights
    if not 0 < limit < sum(held):
        return
    worst = leaves[held.index(max(held))]
    sizes = {n for leaf in leaves for n in leaf.shape}
    for key, values in _alternatives(given(worst)[0], hypers[worst.group].values, sizes):
        if not values or measure([worst], key, values[-1]) > max(held) / 2:
            continue
        total = functools.cache(functools.partial(measure, leaves, key))
        rising, wanted = values[::-1], min(limit, sum(held) / 2)
        value = rising[bisect.bisect_right(rising, wanted, lo=1, key=total) - 1]
        if total(value) <= sum(held) / 2:
            yield (
                f"The state takes {size(sum(held))}, {sum(held) / weights:,.0f} times as much as "
                f"the parameters. With {key}={value!r} it would take {size(total(value))}."
            )
