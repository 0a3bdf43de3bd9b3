"""What the passes that guard the gradient have in common."""

from __future__ import annotations

from opake_compile.errors import ConfigurationError
from opake_compile.graph.graph import RuleGraph

VARYING = ("workers", "process_group")
"""The options that give a parameter several gradients."""


def refuse_unseen_gradients(graph: RuleGraph, option: str) -> None:
    """Raise if a gradient is used where a guard cannot reach it."""
    if graph.foreign:
        raise ConfigurationError(
            f"{option} cannot take the base {min(graph.foreign)!r} from another library, which "
            "runs before the kernels. Use a base from oc.optimizers, or a rule."
        )
    if graph.target.is_varying:
        raise ConfigurationError(
            f"{option} cannot take workers or process_group: it would look at a gradient that "
            "has to stay its worker's own. Guard the gradient inside the rule."
        )
