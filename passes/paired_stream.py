"""Feed second moments from a private estimate of g², and survive its negative values."""

from __future__ import annotations

import functools

from opake_compile.errors import ConfigurationError
from opake_compile.graph import marks
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.sources import OldState, Stream, source_of
from opake_compile.graph.value import Value
from opake_compile.graph.walk import ancestors
from opake_compile.passes.linear import NotLinear, coefficients, is_gradient, is_noise_free

SQUARES = Stream("squared gradient")
_MEANING = "the private estimate of the gradient's square"
_DROP_IT = "Pass `.noisy_grads` to drop the second stream on purpose."


def paired_stream(graph: RuleGraph) -> None:
    """Rewrite each second moment that has a fallback `f`.

    Before:          nu′ = β·nu + (1 − β)·g²;  v = nu′
    With a pair:     nu′ = β·nu + (1 − β)·s;   v = max(where(nu′ ≤ 0, f², nu′), floor)
    After a pair:    nu′ = β·nu + (1 − β)·g²;  v = where(nu′ < 0, max(f², floor), nu′)

    A step with a pair has no correction. A state that never took one has no negative moment, and
    is spared the test.
    """
    is_paired = SQUARES in graph.target.streams
    if not (is_paired or SQUARES in graph.target.past_streams):
        return
    graph.negative_moments = True
    moments = graph.find(marks.second_moment)
    takers = [moment for moment in moments if moment.node.kwargs["fallback"] is not None]
    if is_paired:
        if not takers:
            graph.unused[SQUARES] = f"has no second moment that takes a paired stream. {_DROP_IT}"
        for moment in moments:
            moment.node.update_kwarg("correct", False)
        for moment in takers:
            _feed(graph, moment)
    for moment in takers:
        graph.replace(moment, functools.partial(_with_fallback, graph))


def _is_the_gradient(x: Value) -> bool:
    """Whether `x` is the gradient, give or take its sign and L2 decay."""
    try:
        sources = coefficients(x)
    except NotLinear:
        return False
    if len(sources) != 1 or not is_gradient(next(iter(sources))):
        return False
    (a,) = sources.values()
    uses_state = any(
        node.target in (marks.previous, marks.second_moment)
        or isinstance(source_of(node), OldState)
        for node in ancestors([x.node], stop=is_noise_free)
    )
    return not isinstance(a, Value) and abs(a) == 1 and not uses_state


def _feed(graph: RuleGraph, moment: Value) -> None:
    square = moment.detail("square")
    if not _is_the_gradient(square.operand):
        raise ConfigurationError(
            f"The second stream estimates g², but {moment.detail('name')!r} averages the square "
            f"of something else, in `{square.node.meta['line'].text}`. {_DROP_IT}"
        )
    graph.replace(square, lambda _: graph.input(SQUARES, graph.grad_spec, "g²", meaning=_MEANING))


def _with_fallback(graph: RuleGraph, moment: Value) -> Value:
    fallback, floor = moment.detail("fallback"), moment.detail("fallback_floor")
    stand_in = fallback * fallback
    if moment.detail("axis") is not None and stand_in.spec.shape != moment.spec.shape:
        stand_in = stand_in.mean(moment.detail("axis"))

    def floored(x: Value) -> Value:
        return x.clamp_min(floor) if isinstance(floor, Value) or floor else x

    if SQUARES in graph.target.streams:
        result = floored(stand_in.where(moment.operand <= 0, moment))
    else:
        result = floored(stand_in).where(moment.operand < 0, moment)
    return graph.mark(marks.noise_free, result)
