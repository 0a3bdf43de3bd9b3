"""One spelling for each operation, so that passes need to know only that one.

These also free a number from arguments such as `alpha=`, where torch would want a constant.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from opake_compile.graph import host


def _scaled(factor: Any, x: Any) -> Any:
    return x if factor is None else factor * x


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else input.clamp_min(min)
    return input if max is None else input.clamp_max(max)


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return input // other
    return (input / other).trunc() if rounding_mode else input / other


def _extreme(method: str) -> Callable[..., Any]:
    return lambda a, b: (
        getattr(b, method)(a) if isinstance(a, (int, float)) else getattr(a, method)(b)
    )


SPELLINGS: dict[str, Callable[..., Any]] = {
    "add": lambda input, other, *, alpha=None: input + _scaled(alpha, other),
    "sub": lambda input, other, *, alpha=None: input - _scaled(alpha, other),
    "mul": lambda input, other: input * other,
    "div": _divide,
    "pow": lambda input, exponent: input**exponent,
    "neg": operator.neg,
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "lerp": lambda input, end, weight: input + weight * (end - input),
    "addcmul": lambda input, a, b, *, value=None: input + _scaled(value, a * b),
    "addcdiv": lambda input, a, b, *, value=None: input + _scaled(value, a / b),
    "addmm": lambda input, a, b, *, beta=1, alpha=1: beta * input + alpha * (a @ b),
    "clamp": _clamp,
    "maximum": _extreme("clamp_min"),
    "minimum": _extreme("clamp_max"),
    "full_like": lambda input, fill_value, **kwargs: torch.zeros_like(input, **kwargs) + fill_value,
    "type_as": lambda input, other: input.to(other.dtype),
    "clone": lambda input, **_: input,
    "contiguous": lambda input, **_: input,
    "t": lambda input: input.T,
    "__rsub__": lambda a, b: b - a,
    "__rdiv__": lambda a, b: b / a,
    "__rpow__": lambda a, b: b**a,
    **{name: getattr(operator, name) for name in host.COMPARISONS},
}
for _alias, _name in {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "clip": "clamp",
}.items():
    SPELLINGS[_alias] = SPELLINGS[_name]
