"""The decorator that makes an optimizer factory of an update rule."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from opake_compile.compiler.probe import Probe
from opake_compile.errors import ConfigurationError
from opake_compile.fronts.functional import Transformation
from opake_compile.graph.source import Line, rule_error
from opake_compile.tracing.context import ACTIVE
from opake_compile.tracing.recipe import (
    MARK_OPTIONS,
    OPTION_DEFAULTS,
    Options,
    Recipe,
    primitive,
    recipe_of,
)

_Parameter = inspect.Parameter


def rule(function: Callable[..., Any]) -> Callable[..., Transformation]:
    """Make an optimizer factory of `function(g, p, state, ...)`, which returns one leaf's update.

    The factory takes the function's further arguments and the compiler's options.

    >>> @rule
    ... def signum(g, p, state, lr=1e-3, beta=0.9):
    ...     return -lr * state.ema("m", g, beta).sign()
    >>> opt = signum(lr=0.01)
    """
    signature = _factory_signature(function)

    @functools.wraps(function)
    def factory(*args: Any, **kwargs: Any) -> Transformation:
        # Kept to one call, since cloudpickle copies this function and all that it names.
        return _called(factory, function, signature, args, kwargs)

    vars(factory).update(__signature__=signature)
    return factory


def _called(
    factory: Callable[..., Transformation],
    function: Callable[..., Any],
    signature: inspect.Signature,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Transformation:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        known = ", ".join(signature.parameters)
        raise TypeError(
            f"{function.__name__}: {error}. It takes {known}; a model goes to oc.compile."
        ) from None
    bound.apply_defaults()
    arguments = {name: primitive(value) for name, value in bound.arguments.items()}
    options = merged_options({k: arguments.pop(k) for k in OPTION_DEFAULTS}, arguments)
    recipe = Recipe(function, arguments, options)
    if ACTIVE.get() is None:
        Probe(recipe).check(recipe.resolve(recipe.defaults, 0))
    elif options != Options():
        raise rule_error("A base that is made inside a rule takes the outer rule's options.")
    return Transformation(recipe, functools.partial(factory, *args, **kwargs))


def _factory_signature(function: Callable[..., Any]) -> inspect.Signature:
    if not inspect.isfunction(function):
        raise ConfigurationError(f"@oc.rule decorates a function; got {function!r}.")
    parameters = list(inspect.signature(function).parameters.values())
    line = Line(function.__code__.co_filename, function.__code__.co_firstlineno)
    if len(parameters) < 3 or any(
        p.kind > _Parameter.POSITIONAL_OR_KEYWORD for p in parameters[:3]
    ):
        raise rule_error("A rule's first three arguments must be g, p and state.", line)
    own = parameters[3:]
    named = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
    if any(p.kind not in named or p.name == "params" for p in own):
        raise rule_error("Each hyper-parameter of a rule needs a name, other than params.", line)
    gained = [
        _Parameter(name, _Parameter.KEYWORD_ONLY, default=default)
        for name, default in (MARK_OPTIONS | OPTION_DEFAULTS).items()
        if name not in {p.name for p in own}
    ]
    return inspect.Signature([*own, *gained])


def merged_options(given: dict[str, Any], arguments: dict[str, Any]) -> Options:
    """A base is inlined, so its options hold for the whole optimizer."""
    Options(**given)
    given["passes"] = tuple(given["passes"])
    for base in filter(None, map(recipe_of, arguments.values())):
        for name, value in vars(base.options).items():
            if name == "passes":
                given[name] = (*value, *given[name])
            elif value != OPTION_DEFAULTS[name]:
                if given[name] not in (value, OPTION_DEFAULTS[name]):
                    raise ConfigurationError(
                        f"{name} is {given[name]!r} here and {value!r} in the base {base.name}. "
                        "It holds for the whole optimizer, so give it once."
                    )
                given[name] = value
    return Options(**given)
