"""The Python state around a model, so that whatever one record changes can be put back."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import operator
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from opake_compile import _torch
from opake_compile.clipping.randomness import GENERATORS

OUTSIDE = "outside the model"
_SEQUENCES = (list, collections.deque, set)
_NOT_STATE = (type, types.ModuleType, types.FunctionType, logging.Logger, *GENERATORS)
_PLAIN = {str, int, float, bool, type(None)}
_MOST_ITEMS = 4096  # a longer container is compared, and its items are not looked into
_MOST_ELEMENTS = 1 << 20  # writes to a larger tensor are seen only as they are dispatched
_MOST_PARTS = 64  # a longer one holds data, and no generator or module
_OWN_DICTS = ("_parameters", "_buffers", "_modules")


class Change(NamedTuple):
    """A value that is new under a key of a container. `section` is such as "_buffers"."""

    name: str
    section: str
    holder: Any
    key: Any
    value: Any


def _items(holder: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return [0], [holder.cell_contents]
        return [], []
    if isinstance(holder, _SEQUENCES):
        return list(range(len(holder))), list(holder)
    return list(holder), list(holder.values())


def put(holder: Any, key: Any, value: Any) -> None:
    """Set one of the items of a container that a snapshot keeps."""
    if isinstance(holder, types.CellType):
        holder.cell_contents = value
    elif isinstance(holder, types.MappingProxyType | set):
        pass
    else:
        holder[key] = value


def _put_back(holder: Any, keys: list[Any], values: list[Any]) -> None:
    if isinstance(holder, _SEQUENCES):
        holder.clear()
        holder.update(values) if isinstance(holder, set) else holder.extend(values)
        return
    if isinstance(holder, dict):
        for key in holder.keys() - set(keys):
            del holder[key]
    for key, value in zip(keys, values, strict=True):
        put(holder, key, value)


def equal(first: Any, second: Any) -> bool:
    """By value for numbers, arrays and sequences of them. Other objects of one type pass."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, Tensor):
        is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_alike and bool(((first == second) | (first != first)).all())
    if isinstance(first, (np.ndarray, np.generic)):
        return bool(first.shape == second.shape and first.tobytes() == second.tobytes())
    if isinstance(first, (tuple, list)):
        return len(first) == len(second) and all(map(equal, first, second))
    return type(first) not in _PLAIN or bool(first == second)


class Snapshot:
    """The containers, attributes and tensors that can be reached from some roots.

    It goes through modules and containers, and from there two objects deep, as to a config.

    Attributes:
        tensors: Each one's name, itself, its data as it was, and a copy of that if it is small.
    """

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._holders: list[tuple[str, str, Any, list[Any], list[Any]]] = []
        self._classes: list[tuple[type, dict[str, Any]]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        self.tensors: list[tuple[str, Tensor, Tensor, Tensor | None]] = []
        self.generators: list[Any] = []

    def add(self, item: Any, name: str = "", depth: int = 2, section: str = "") -> None:
        """Keep an object and what it leads to, unless it is kept already."""
        if type(item) in _PLAIN or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, Tensor):
            is_small = _torch.is_plain(item) and item.numel() <= _MOST_ELEMENTS
            copied = is_small and not isinstance(item, nn.Parameter)
            data = item.detach()
            self.tensors.append((name, item, data, data.clone() if copied else None))
        elif isinstance(item, np.ndarray):
            if item.flags.writeable and item.size <= _MOST_ELEMENTS:
                self._arrays.append((name, item, item.copy()))
        elif isinstance(item, GENERATORS):
            self.generators.append(item)
        elif isinstance(item, (dict, tuple, types.CellType, *_SEQUENCES)):
            keys, values = _items(list(item) if isinstance(item, tuple) else item)
            if not isinstance(item, tuple):
                self._holders.append((name, section, item, keys, values))
            for key, value in zip(keys, values if len(keys) <= _MOST_ITEMS else (), strict=False):
                is_own = isinstance(key, str) and key in _OWN_DICTS
                self.add(
                    value, name if is_own else _joined(name, key), depth, key if is_own else ""
                )
        elif isinstance(item, nn.Module):
            self.add(vars(item), name)
        elif depth and not isinstance(item, _NOT_STATE) and hasattr(item, "__dict__"):
            self.add(vars(item), name, depth - 1)

    def add_alone(self, item: Any) -> None:
        """Keep the items or attributes of any object, a Python module's globals too."""
        for holder in (item, getattr(item, "__dict__", None)):
            if isinstance(holder, (dict, types.CellType, *_SEQUENCES)):
                if not any(holder is kept for _, _, kept, _, _ in self._holders):
                    name = "" if isinstance(item, types.ModuleType) else f"<{type(item).__name__}>"
                    self._holders.append((name, OUTSIDE, holder, *_items(holder)))
        if isinstance(item, type):
            self._classes.append((item, dict(vars(item))))

    def _changed(self) -> Iterator[tuple[str, str, Any, list[Any], list[Any]]]:
        for kept in self._holders:
            _, _, holder, keys, values = kept
            if keys or holder:
                now_keys, now_values = _items(holder)
                if keys != now_keys or not all(map(operator.is_, values, now_values)):
                    yield kept

    def changes(self) -> list[Change]:
        """What has been assigned since."""
        found = []
        for name, section, holder, keys, values in self._changed():
            before = dict(zip(keys, values, strict=True))
            for key, value in zip(*_items(holder), strict=True):
                is_kept = key in before and before[key] is value
                if not is_kept and not (
                    type(value) in _PLAIN and equal(before.get(key, ()), value)
                ):
                    found.append(Change(_joined(name, key), section, holder, key, value))
        return found

    def restore(self) -> list[str]:
        """Put everything back, and give the names of the tensors and arrays that had changed."""
        for _, _, holder, keys, values in list(self._changed()):
            _put_back(holder, keys, values)
        for owner, before in self._classes:
            for key, value in list(vars(owner).items()):
                if before.get(key, ()) is not value:
                    setattr(owner, key, before[key]) if key in before else delattr(owner, key)
        written = []
        for name, tensor, data, copy in self.tensors:
            if _torch.is_plain(tensor) and tensor.data_ptr() != data.data_ptr():
                tensor.data = data
                written.append(name)
            if copy is not None and not torch.equal(data, copy) and not equal(copy, data):
                data.copy_(copy)
                written.append(name)
        for name, array, copy in self._arrays:
            if not equal(array, copy):
                array[...] = copy
                written.append(name)
        return written


def _joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def held_by(owners: Sequence[object], kinds: Any, depth: int = 5) -> list[Any]:
    """The objects of these kinds that some functions or objects use, such as a transform's own."""
    found, seen = [], set[int]()
    for _ in range(depth):
        fresh = {id(x): x for x in owners if type(x) not in _PLAIN and id(x) not in seen}
        seen.update(fresh)
        found += [owner for owner in fresh.values() if isinstance(owner, kinds)]
        owners = [part for x in fresh.values() if not isinstance(x, kinds) for part in _parts(x)]
    return found


def _parts(owner: Any) -> Iterable[Any]:
    if isinstance(owner, (list, tuple, dict)):
        is_short = len(owner) <= _MOST_PARTS
        return (owner.values() if isinstance(owner, dict) else owner) if is_short else ()
    if isinstance(owner, functools.partial):
        return owner.func, *owner.args, *owner.keywords.values()
    if isinstance(owner, types.MethodType):
        return owner.__self__, owner.__func__
    if isinstance(owner, types.FunctionType):
        if (owner.__module__ or "").partition(".")[0] == "torch":
            return ()
        cells = [value for cell in owner.__closure__ or () for value in _items(cell)[1]]
        return (
            *cells,
            *(owner.__defaults__ or ()),
            *map(owner.__globals__.get, owner.__code__.co_names),
        )
    if isinstance(owner, (Tensor, *_NOT_STATE)):
        return ()
    methods = (getattr(type(owner), name, None) for name in ("__getitem__", "__call__"))
    return *getattr(owner, "__dict__", {}).values(), *methods
