"""Facts about torch operations: which are elementwise, and what each does to the leaf's axes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import Target as FxTarget

from opake_compile.graph.spec import Axes, Spec

CASTS = frozenset({"to", "type", "float", "double", "half", "bfloat16", "bool", "int", "long"})
LIKES = frozenset({"zeros_like", "ones_like"})
REDUCTIONS = frozenset(
    {"sum", "mean", "norm", "linalg_vector_norm", "amax", "amin", "max", "min", "any", "all"}
)
REARRANGEMENTS = frozenset(
    {"reshape", "view", "flatten", "unflatten", "transpose", "permute", "squeeze", "unsqueeze"}
)
CUTS = frozenset({"unbind", "unbind_copy", "split", "split_copy", "unsafe_split"})
"""Operations that give more results for a longer tensor."""
TAKE_ONLY_TENSORS = frozenset(
    {*CASTS, *LIKES, "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs"}
    | {"lt", "le", "gt", "ge", "eq", "ne", "and_", "or_", "xor", "invert", "sqrt", "rsqrt"}
    | {"where", "clamp_min", "clamp_max"}
)
"""Common elementwise operations, of which none wants a plain number for an argument."""
_ELEMENTWISE = CASTS | LIKES | {"truediv", "floordiv", "mod", "and_", "or_", "xor", "invert"}
_ELEMENTWISE |= {"detach", "square", "load", "store", "scalar", "integer", "decode", "encode"}


def op_name(target: Node | FxTarget) -> str:
    """The name of a function or method, or of the one that a node calls."""
    target = target.target if isinstance(target, Node) else target
    return target if isinstance(target, str) else str(target.__name__)


@functools.cache
def is_elementwise(name: str) -> bool:
    """Whether each element of the result depends on the same element of the inputs alone."""
    if name in _ELEMENTWISE or name in REDUCTIONS:
        return name in _ELEMENTWISE
    return torch.Tag.pointwise in tags(name)


def is_narrow_scaling(name: str, operands: Sequence[Spec]) -> bool:
    """Whether a call multiplies or divides a 16-bit float and one of the host's numbers."""
    dtypes = [operand.dtype for operand in operands if not operand.host]
    is_narrow = dtypes in ([torch.bfloat16], [torch.float16])
    return name in ("mul", "truediv") and len(operands) == 2 and is_narrow


def tags(name: str) -> set[torch.Tag]:
    """What torch says of any overload of an operation."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return {tag for overload in overloads for tag in getattr(packet, overload).tags}


def broadcast_axes(operands: Sequence[Axes | None]) -> Axes | None:
    """The axes of an elementwise result, or `None` if the operands do not line up."""
    known = [axes for axes in operands if axes is not None]
    if len(known) < len(operands):
        return None
    result = []
    for back in range(max(map(len, known), default=0), 0, -1):
        along = {axes[-back] for axes in known if len(axes) >= back} - {None}
        if len(along) > 1:
            return None
        result.append(along.pop() if along else None)
    return tuple(result)


def reduction(
    name: str, rank: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[int], bool, object]:
    """The dimensions, `keepdim` and norm order of a call to one of `REDUCTIONS`."""
    names = ("p", "dim", "keepdim") if "norm" in name else ("dim", "keepdim")
    given = dict(zip(names, args[1:], strict=False)) | dict(kwargs)
    dim = given.get("dim", given.get("axis"))
    dims = [dim] if isinstance(dim, int) else list(dim or range(rank))
    keepdim = given.get("keepdim", given.get("keepdims", False))
    return sorted(d % rank for d in dims) if rank else [], keepdim, given.get("p", given.get("ord"))


def result_axes(
    name: str, axes: Axes, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Axes | None:
    """The axes after an operation on one tensor, or `None` if it needs the leaf as a whole."""
    rank = len(axes)
    if name in REDUCTIONS:
        dims, keepdim, _ = reduction(name, rank, args, kwargs)
        if keepdim:
            return tuple(None if d in dims else axis for d, axis in enumerate(axes))
        return tuple(axis for d, axis in enumerate(axes) if d not in dims)
    if name == "unsqueeze":
        i = (args[1] if len(args) > 1 else kwargs["dim"]) % (rank + 1)
        return (*axes[:i], None, *axes[i:])
    if name == "transpose" and len(args) == 3 and rank:
        swapped = list(axes)
        swapped[args[1]], swapped[args[2]] = axes[args[2]], axes[args[1]]
        return tuple(swapped)
    if name == "getitem":
        return _indexed_axes(axes, args[1] if isinstance(args[1], tuple) else (args[1],))
    return None


def _indexed_axes(axes: Axes, index: tuple[object, ...]) -> Axes | None:
    rest = list(axes)
    result: list[int | None] = []
    for i, item in enumerate(index):
        if item is None:
            result.append(None)
        elif item is Ellipsis:
            taken = len(rest) - sum(later is not None for later in index[i + 1 :])
            result, rest = result + rest[:taken], rest[taken:]
        elif item == slice(None):
            result.append(rest.pop(0))
        else:
            return None
    return (*result, *rest)
