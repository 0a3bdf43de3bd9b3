"""Clip the gradient by its L2 norm over the whole model."""

from __future__ import annotations

from typing import cast

from opake_compile.graph import marks
from opake_compile.graph.declarations import Option, graph_pass, is_number
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.value import Value
from opake_compile.passes.guards import refuse_unseen_gradients


def _is_bound(value: object) -> bool:
    return is_number(value) and cast(float, value) > 0


@graph_pass({"grad_norm_clip": Option(None, _is_bound, "a number above 0, or None")})
def grad_norm_clip(graph: RuleGraph) -> None:
    """Scale the gradient as `clip_grad_norm_` does.

    Before:  mu′ = β·mu + (1 − β)·g
    After:   factor = min(c / (sqrt(global_sum(g²)) + 1e-6), 1);  mu′ = β·mu + (1 − β)·factor·g

    The factor counts as free of noise, so the correction scales σ by it.
    """
    if graph.option("grad_norm_clip") is None:
        return
    refuse_unseen_gradients(graph, "grad_norm_clip")

    def clipped(g: Value) -> Value:
        norm = graph.total(g * g, "the gradient's squares").sqrt()
        bound = graph.scalar("grad_norm_clip")
        factor = (bound / (norm + 1e-6)).clamp_max(1.0)
        norm.node.meta["label"], factor.node.meta["label"] = "grad_norm", "grad_factor"
        return g * graph.mark(marks.noise_free, factor)

    graph.replace_grad(clipped)
