"""Leave everything as it was in a step whose gradient has a NaN or an infinity."""

from __future__ import annotations

import torch

from opake_compile.graph.declarations import flag, graph_pass
from opake_compile.graph.graph import RuleGraph
from opake_compile.graph.ops import op_name
from opake_compile.graph.spec import NUMBER
from opake_compile.graph.state_names import SKIPPED
from opake_compile.graph.value import Value
from opake_compile.passes.guards import refuse_unseen_gradients

_SOLVERS = ("linalg_", "svd", "cholesky", "inverse", "pinverse")


@graph_pass({"skip_nonfinite": flag(False)})
def skip_nonfinite(graph: RuleGraph) -> None:
    """Choose between each new value and the old one on the device, so that nothing is read back.

    Before:  mu′ = β·mu + (1 − β)·g;  update = −lr·mu′
    After:   finite = global_sum(not isfinite(g)) == 0
             mu′ = where(finite, β·mu + (1 − β)·g, mu);  update = where(finite, −lr·mu′, 0)

    Past noise is stored all the same: the plan counts a skipped step as any other.
    """
    if not graph.option("skip_nonfinite"):
        return
    refuse_unseen_gradients(graph, "skip_nonfinite")
    is_finite = graph.seen_grad.isfinite()
    for stream in graph.target.streams:
        is_finite = is_finite & graph.input(stream, graph.grad_spec, stream.name).isfinite()
    finite = graph.total(~is_finite, "the gradient's faults") == 0
    finite.node.meta["label"] = "finite"

    # A solver, such as eigh, raises on a NaN. It gets a matrix that every solver takes.
    for node in graph.live():
        if node.meta.get("opaque") and op_name(node).startswith(_SOLVERS):
            matrix = Value(graph, node.all_input_nodes[0])
            if len(matrix.spec.shape) > 1:
                identity = torch.eye(*matrix.spec.shape[-2:])
                node.replace_input_with(
                    matrix.node, matrix.where(finite, identity).to(matrix.dtype).node
                )

    for name in [name for name in graph.writes if not graph.slots[name].exact]:
        new, old = graph.writes[name], graph.old(name)
        graph.line = new.meta["line"] or graph.slots[name].line
        graph.writes[name] = Value(graph, new).where(finite, old).node
    graph.line = graph.update.meta["line"] or graph.line
    graph.update = Value(graph, graph.update).where(finite, 0.0).node
    taken = finite.to(graph.target.dtype)
    skipped = graph.declare(SKIPPED, NUMBER, 0.0, shared=True, optional=True)
    graph.writes[SKIPPED], graph.taken = (skipped + (1 - taken)).node, taken.node
