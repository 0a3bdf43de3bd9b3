"""One spelling for each operation, so that passes need to know only that one.

These also free a number from arguments such as `alpha=`, where torch would want a constant.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opake_compile.graph import host


def _scaled(factor: Tensor | float | None, x: Tensor | float) -> Tensor | float:
    return x if factor is None else factor * x


def _clamp(
    input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    input = input if min is None else input.clamp_min(min)
    return input if max is None else input.clamp_max(max)


def _divide(input: Any, other: Tensor | float, *, rounding_mode: str | None = None) -> object:
    if rounding_mode == "floor":
        return input // other
    quotient = input / other
    if rounding_mode and _is_whole(input) and _is_whole(other):
        return input // other + ((input % other != 0) & (quotient < 0))
    return quotient.trunc() if rounding_mode else quotient


def _is_whole(x: Tensor | float) -> bool:
    return isinstance(x, int) or not (isinstance(x, float) or x.dtype.is_floating_point)


def _full_like(input: Tensor, fill_value: Tensor | float, **kwargs: Any) -> Tensor:
    zeros = torch.zeros_like(input, **kwargs)
    return (zeros + fill_value).to(zeros.dtype)


def _extreme(method: str) -> Callable[..., object]:
    return lambda a, b: (
        getattr(b, method)(a) if isinstance(a, (int, float)) else getattr(a, method)(b)
    )


SPELLINGS: dict[str, Callable[..., object]] = {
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
    "full_like": _full_like,
    "numel": lambda input: input.numel(),
    "type_as": lambda input, other: input.to(other.dtype),
    "clone": lambda input, **_: input,
    "contiguous": lambda input, **_: input,
    # torch's own decomposition reads a 0-d index into Python.
    "take": lambda input, index: input.reshape(-1)[index.reshape(-1)].reshape(index.shape),
    "view_as": lambda input, other: input.reshape(other.shape),
    "view_as_complex": lambda input: torch.complex(input[..., 0], input[..., 1]),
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
