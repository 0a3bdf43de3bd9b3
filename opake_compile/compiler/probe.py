"""Trying a rule on made-up shapes, so that a bad argument is refused where it is given."""

from __future__ import annotations

import math

from opake_compile.errors import ConfigurationError, RuleError, UnfitLeaf
from opake_compile.graph.spec import Target
from opake_compile.tracing.recipe import Hypers, Recipe
from opake_compile.tracing.tracer import trace

_SHAPES = ((6, 4), (6,), (), (6, 4, 3), (6, 4, 3, 3))
_OFF = (None, False, math.inf)
_NEEDS = {
    "noise_bias_correction": "state.second_moment",
    "update_rms_clip": "oc.direction",
    "key": "oc.gaussian",
}


def check_arguments(recipe: Recipe, hypers: Hypers, honoured: set[str] | None = None) -> None:
    """Raise `ConfigurationError` for a value out of range, or an option with nothing to act on.

    Args:
        honoured: What the rule honours on the real leaves, once those are known. Until then, a
            rule that fails on every made-up shape gets the benefit of the doubt.
    """
    target = Target(workers=recipe.options.worker_count)
    wanted = {"key"} if recipe.options.key is not None else set()
    for key, address in recipe.addresses.items():
        value = hypers.values[key]
        if address[-1] in _NEEDS and not any(value is off for off in _OFF):
            wanted.add(address[-1])
    found = honoured
    for shape in _SHAPES:
        if found is not None and wanted <= found:
            break
        try:
            found = trace(recipe, hypers, shape, target).honoured | (found or set())
        except (RuleError, UnfitLeaf):
            continue
    if found is not None and wanted - found:
        option = min(wanted - found)
        raise ConfigurationError(
            f"{recipe.name} cannot honour {option}: the rule never calls {_NEEDS[option]}."
        )
