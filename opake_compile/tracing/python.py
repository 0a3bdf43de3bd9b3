"""Letting Python's own functions take stand-ins while a rule runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType, UnionType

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


_TRACEABLE = {name: _traceable(getattr(math, name), own) for name, own in _MATH.items()}


def _isinstance(value: object, kinds: type | UnionType | tuple[type, ...]) -> bool:
    """A stand-in is of the type that it stands for."""
    if not isinstance(value, Value):
        return isinstance(value, kinds)
    number = {torch.bool: bool, torch.int64: int}.get(value.dtype, float)
    return issubclass(number if value.spec.host else torch.Tensor, kinds)


def _showing(module: ModuleType, functions: Mapping[str, object]) -> type[ModuleType]:
    """A class for a module, under which only this thread's functions outside torch see these.

    Whatever is imported meanwhile, and Dynamo's tables, must get the originals: they keep them.
    """
    thread = threading.get_ident()

    def attribute(self: ModuleType, name: str) -> object:
        if name in functions and threading.get_ident() == thread:
            caller = sys._getframe(1)
            package = str(caller.f_globals.get("__name__")).partition(".")[0]
            if caller.f_code.co_flags & inspect.CO_OPTIMIZED and package != "torch":
                return functions[name]
        return ModuleType.__getattribute__(self, name)

    return type("module", (type(module),), {"__getattribute__": attribute, "__slots__": ()})


@contextlib.contextmanager
def traceable_python(namespaces: Sequence[dict[str, object]]) -> Iterator[None]:
    """Replace `math.sqrt` and its kin, and tests of types, for the code in these namespaces."""
    with _LOCK, contextlib.ExitStack() as undo:
        swaps: dict[ModuleType, Mapping[str, object]] = {math: _TRACEABLE}
        if namespaces:
            swaps[torch] = {"is_tensor": lambda value: _isinstance(value, torch.Tensor)}
        for module, functions in swaps.items():
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = _showing(module, functions)
            for space, name in itertools.product(namespaces, functions):
                if space.get(name) is vars(module)[name]:
                    undo.callback(space.__setitem__, name, space[name])
                    space[name] = functions[name]
        for space in namespaces:
            if "isinstance" not in space:
                undo.callback(space.pop, "isinstance")
                space["isinstance"] = _isinstance
        yield
