"""The Python state around a model, so that whatever one record changes can be put back."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import inspect
import logging
import operator
import site
import sys
import types
from collections.abc import Hashable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader

from opake_compile import _torch
from opake_compile.clipping.randomness import GENERATORS, Generator

_Found = TypeVar("_Found")

OUTSIDE = "outside the model"
_SEQUENCES = (list, collections.deque, set)
_NOT_STATE = (types.ModuleType, types.FunctionType, torch.optim.Optimizer, DataLoader, *GENERATORS)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "opake_compile"} - {"__main__"}
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_BUNDLES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_PLAIN = {str, int, float, bool, type(None)}
_MOST_ITEMS = 4096  # a longer container is compared, and its items are not looked into
_MOST_ELEMENTS = 1 << 20  # writes to a larger tensor are seen only as they are dispatched
_MOST_PARTS = 64  # a longer container holds data, and no generator or module
_DEEPEST = 8
_OWN_DICTS = ("_parameters", "_buffers", "_modules")


def _is_a_librarys(kind: object) -> bool:
    return str(getattr(kind, "__module__", "")).partition(".")[0] in _LIBRARIES


class _Attributes(MutableMapping[str, object]):
    """Those of a class or in an object's slots, which no dict of their own lets one set."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def _found(self) -> dict[str, object]:
        if isinstance(owner := self._owner, type):
            return {name: v for name, v in vars(owner).items() if not name.startswith("__")}
        return {name: getattr(owner, name) for name in _slots(owner) if hasattr(owner, name)}

    def __getitem__(self, name: str) -> object:
        return vars(self._owner)[name] if isinstance(self._owner, type) else self._found()[name]

    def __setitem__(self, name: str, value: object) -> None:
        setter = type if isinstance(self._owner, type) else object
        setter.__setattr__(self._owner, name, value)  # type: ignore[call-arg, arg-type]

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._found())

    def __len__(self) -> int:
        return len(self._found())


def _slots(owner: object) -> list[str]:
    return _slots_of(cast(Hashable, type(owner)))


@functools.lru_cache(1024)
def _slots_of(kind: type) -> list[str]:
    members = (item for base in kind.__mro__[:-1] for item in vars(base).items())
    return [name for name, m in members if inspect.ismemberdescriptor(m) and name[:2] != "__"]


_Holder = (
    dict[Hashable, object]
    | _Attributes
    | list[object]
    | collections.deque[object]
    | set[object]
    | types.CellType
)
_Kept = tuple[str, str, _Holder, list[Hashable], list[object]]
"""A container's name and section, itself, and its keys and values as they were."""


class Change(NamedTuple):
    """A value that is new under a key of a container. `section` is such as "_buffers"."""

    name: str
    section: str
    holder: _Holder
    key: Hashable
    value: object


def _items(holder: _Holder) -> tuple[list[Hashable], list[object]]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return [0], [holder.cell_contents]
        return [], []
    if isinstance(holder, _SEQUENCES):
        return list(range(len(holder))), list(holder)
    return list(holder), list(holder.values())


def put(holder: _Holder, key: Any, value: object) -> None:
    """Set one of the items of a container that a snapshot keeps."""
    if isinstance(holder, types.CellType):
        holder.cell_contents = value
    elif not isinstance(holder, set):
        holder[key] = value


def _put_back(holder: _Holder, keys: list[Any], values: list[object]) -> None:
    if isinstance(holder, _SEQUENCES):
        holder.clear()
        if isinstance(holder, set):
            holder.update(values)
        else:
            holder.extend(values)
        return
    now: dict[Any, object] = dict(zip(*_items(holder), strict=True))
    if isinstance(holder, MutableMapping):
        for key in now.keys() - set(keys):
            del holder[key]
    for key, value in zip(keys, values, strict=True):
        if key not in now or now[key] is not value:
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

    It goes through modules, containers, objects and classes that are not of torch or Python, and
    the closures and globals of functions that are not of an installed package.

    Attributes:
        tensors: Each one's name, itself, its data as it was, and a copy of that if it is small.
    """

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._holders: list[_Kept] = []
        self._arrays: list[tuple[str, NDArray[np.generic], NDArray[np.generic]]] = []
        self.tensors: list[tuple[str, Tensor, Tensor, Tensor | None]] = []
        self.generators: list[Generator] = []
        self._section, self._most_items = "", _MOST_ITEMS
        self._functions: list[types.FunctionType] = []

    def add_outside(self, roots: Iterable[object]) -> None:
        """After the model, keep these, and what the functions that were found so far can name."""
        self._section, self._most_items = OUTSIDE, _MOST_PARTS
        for root in roots:
            self.add(root, type(root).__name__)
        while self._functions:
            function = self._functions.pop(0)
            code, scope = function.__code__, function.__globals__
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self.add(cell, name)
            for name in _names(code) & scope.keys():
                self.add(scope[name], name)
            self.add((function.__defaults__, function.__kwdefaults__), code.co_name)
            self.add(vars(function), code.co_name)
            self.add_alone(scope, "")

    def add(self, item: object, name: str = "", depth: int = _DEEPEST, section: str = "") -> None:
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
        elif isinstance(item, types.FunctionType):
            if not _is_a_librarys(item) and not item.__code__.co_filename.startswith(_INSTALLED):
                self._functions.append(item)
        elif isinstance(item, (dict, _Attributes, tuple, types.CellType, *_SEQUENCES)):
            keys, values = _items(list(item) if isinstance(item, tuple) else item)
            if not isinstance(item, tuple):
                self._holders.append((name, section or self._section, item, keys, values))
            if len(keys) > (self._most_items if isinstance(item, list) else _MOST_ITEMS):
                return
            for key, value in zip(keys, values, strict=False):
                if isinstance(key, str) and key in _OWN_DICTS:
                    self.add(value, name, depth, key)
                else:
                    self.add(value, _name_in(item, name, key), depth)
        elif isinstance(item, type):
            if not _is_a_librarys(item):
                self.add(_Attributes(item), item.__name__, min(depth, 2))
                self.generators += held_by([vars(item).get("forward")], GENERATORS, 4)
        elif isinstance(item, (nn.Module, *_BUNDLES)) or not _is_a_librarys(type(item)):
            depth = _DEEPEST if isinstance(item, nn.Module) else depth - 1
            if depth >= 0 and not isinstance(item, _NOT_STATE):
                self.add(getattr(item, "__dict__", None), name, depth)
                self.add(_Attributes(item) if _slots(item) else None, name, depth)
                for kind in type(item).__mro__:
                    self.add(kind, depth=depth)

    def add_alone(self, item: object, name: str | None = None) -> None:
        """Keep the items or attributes of any object, a Python module's globals too."""
        if name is None:
            name = "" if isinstance(item, types.ModuleType) else f"<{type(item).__name__}>"
        has_more = isinstance(item, type) or (_slots(item) and not _is_a_librarys(type(item)))
        more = _Attributes(item) if has_more and id(item) not in self._seen else None
        for holder in (item, getattr(item, "__dict__", None), more):
            if isinstance(holder, (dict, _Attributes, types.CellType, *_SEQUENCES)):
                if not any(holder is kept for _, _, kept, _, _ in self._holders):
                    self._holders.append((name, OUTSIDE, holder, *_items(holder)))

    def _changed(self) -> Iterator[_Kept]:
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
                is_kept = key == "__warningregistry__" or (key in before and before[key] is value)
                if not is_kept and not (
                    type(value) in _PLAIN and equal(before.get(key, ()), value)
                ):
                    found.append(Change(_name_in(holder, name, key), section, holder, key, value))
        return found

    def restore(self) -> list[str]:
        """Put everything back, and give the names of the tensors and arrays that had changed."""
        for _, _, holder, keys, values in list(self._changed()):
            _put_back(holder, keys, values)
        written = []
        for name, tensor, data, copy in self.tensors:
            if _torch.is_plain(tensor) and tensor.data_ptr() != data.data_ptr():
                tensor.data = data
                written.append(name)
            if copy is not None and not torch.equal(data, copy) and not equal(copy, data):
                data.copy_(copy)
                written.append(name)
        for name, array, before in self._arrays:
            if not equal(array, before):
                array[...] = before
                written.append(name)
        return written


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return set(code.co_names).union(*inner)


def _name_in(holder: object, name: str, key: object) -> str:
    if name and isinstance(holder, types.CellType):
        return name
    return f"{name}.{key}" if name else str(key)


def held_by(
    owners: Sequence[object], kinds: tuple[type[_Found], ...], depth: int = 12
) -> list[_Found]:
    """The objects of these kinds that some functions or objects use, such as a transform's own."""
    found: list[_Found] = []
    seen: set[int] = set()
    for _ in range(depth):
        fresh = {id(x): x for x in owners if type(x) not in _PLAIN and id(x) not in seen}
        seen.update(fresh)
        found += [owner for owner in fresh.values() if isinstance(owner, kinds)]
        owners = [part for x in fresh.values() if not isinstance(x, kinds) for part in parts_of(x)]
    return found


def parts_of(owner: object) -> Iterable[object]:
    """What a function, a container or an object leads to directly."""
    if isinstance(owner, (list, tuple, dict)):
        is_short = len(owner) <= _MOST_PARTS
        return (owner.values() if isinstance(owner, dict) else owner) if is_short else ()
    if isinstance(owner, functools.partial):
        return owner.func, *owner.args, *owner.keywords.values()
    if isinstance(owner, types.MethodType):
        return owner.__self__, owner.__func__
    if isinstance(owner, types.FunctionType):
        if _is_a_librarys(owner):
            return ()
        cells = [value for cell in owner.__closure__ or () for value in _items(cell)[1]]
        return (
            *cells,
            *(owner.__defaults__ or ()),
            *map(owner.__globals__.get, owner.__code__.co_names),
        )
    if isinstance(owner, (Tensor, type, logging.Logger, *_NOT_STATE)):
        return ()
    methods = (getattr(type(owner), name, None) for name in ("__getitem__", "__call__"))
    return *getattr(owner, "__dict__", {}).values(), *methods
