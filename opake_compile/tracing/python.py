"""Letting Python's own functions take stand-ins while a rule runs."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from types import UnionType

import torch

from opake_compile.graph.value import Value

_MATH_NAMES = "sqrt exp expm1 log log1p log2 log10 sin cos tan tanh pow"
_MATH = {name: name for name in _MATH_NAMES.split()} | {"atan": "arctan", "fabs": "abs"}
_LOCK = threading.RLock()


def _traceable(original: Callable[..., float], name: str) -> Callable[..., Value | float]:
    @functools.wraps(original)
    def function(*args: Value | float) -> Value | float:
        if not any(isinstance(arg, Value) for arg in args):
            return original(*args)
        if name == "log" and len(args) == 2:
            return function(args[0]) / function(args[1])
        return args[0] ** args[1] if name == "pow" else getattr(args[0], name)()

    return function


def _isinstance(value: object, kinds: type | UnionType | tuple[type, ...]) -> bool:
    """A stand-in is of the type that it stands for."""
    if not isinstance(value, Value):
        return isinstance(value, kinds)
    number = {torch.bool: bool, torch.int64: int}.get(value.dtype, float)
    return issubclass(number if value.spec.host else torch.Tensor, kinds)


@contextlib.contextmanager
def traceable_python(namespaces: Sequence[dict[str, object]]) -> Iterator[None]:
    """Replace `math.sqrt` and its kin, and tests of types, for the code in these namespaces."""
    with _LOCK, contextlib.ExitStack() as undo:
        swaps = [(math, name, _traceable(getattr(math, name), own)) for name, own in _MATH.items()]
        if namespaces:
            swaps.append((torch, "is_tensor", lambda value: _isinstance(value, torch.Tensor)))
        for module, name, new in swaps:
            original = getattr(module, name)
            for space in (vars(module), *namespaces):
                if space.get(name) is original:
                    undo.callback(space.__setitem__, name, original)
                    space[name] = new
        for space in namespaces:
            if "isinstance" not in space:
                undo.callback(space.pop, "isinstance")
                space["isinstance"] = _isinstance
        yield
