"""Records as groups: trees that are equal but for their tensors' values, with those stacked."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor

from opake_compile.errors import ConfigurationError, InputTypeError

_Row = TypeVar("_Row")
_VALUES = (str, bytes, bool, int, float, type(None), torch.dtype, torch.device)


@dataclass(frozen=True)
class _Placeholder:
    """Stands in a template for the tensor at this place."""

    index: int


def _is_tensor(leaf: object) -> TypeGuard[Tensor]:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def _is_holder(node: object) -> bool:
    """Whether an object is a bundle of tensors, as a dataclass or a tokenizer's output is."""
    if isinstance(node, (Tensor, torch.nn.Module)):
        return False
    values = list(getattr(node, "__dict__", {}).values())
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    return any(isinstance(value, (Tensor, _Placeholder)) for value in values)


def mapped(function: Callable[[object], object], node: object) -> object:
    """A tree like this one, with new containers, of what the function makes of each leaf."""
    if isinstance(node, (Tensor, _Placeholder)):
        return function(node)
    if isinstance(node, (tuple, list)):
        items = [mapped(function, item) for item in node]
        return getattr(type(node), "_make", type(node))(items)
    if isinstance(node, dict):
        result = copy.copy(node)
        for key, item in node.items():
            result[key] = mapped(function, item)
        return result
    if _is_holder(node):
        holder = copy.copy(node)
        vars(holder).update({name: mapped(function, item) for name, item in vars(node).items()})
        return holder
    return function(node)


def _form(node: object, tensors: list[Tensor], stacks_numbers: bool = False) -> object:
    """All of a tree but the values of its tensors, which are appended to the list."""
    if _is_tensor(node):
        tensors.append(node)
        return node.shape, node.dtype, node.device
    if isinstance(node, (tuple, list)):
        return type(node), *[_form(item, tensors, stacks_numbers) for item in node]
    if isinstance(node, dict):
        return type(node), *node, *[_form(x, tensors, stacks_numbers) for x in node.values()]
    if stacks_numbers and isinstance(node, (int, float)):
        return type(node)
    if stacks_numbers and isinstance(node, (np.ndarray, np.number, np.bool_)):
        return type(node), node.shape, node.dtype
    if isinstance(node, _VALUES):
        return type(node), node
    if _is_holder(node):
        return type(node), _form(vars(node), tensors)
    return id(node)


def _split(tree: object) -> tuple[object, list[Tensor]]:
    tensors: list[Tensor] = []

    def slot(leaf: object) -> object:
        if not _is_tensor(leaf):
            return leaf
        tensors.append(leaf.detach())
        return _Placeholder(len(tensors) - 1)

    return mapped(slot, tree), tensors


@dataclass
class Group:
    """`count` records. Along its first axis, each tensor has what a batch of one record holds."""

    template: object
    tensors: list[Tensor]
    count: int

    def filled(self, tensors: Sequence[Tensor]) -> object:
        """A batch of one record with these tensors."""
        return mapped(
            lambda x: tensors[x.index] if isinstance(x, _Placeholder) else x, self.template
        )

    def copy_of(self, i: int) -> list[Tensor]:
        """One record's tensors, which share no memory with another's."""
        return [t[i].clone(memory_format=torch.contiguous_format) for t in self.tensors]

    def changed(self, function: Callable[[Tensor], Tensor]) -> Group:
        """The same records, with the function applied to each stacked tensor."""
        return Group(self.template, list(map(function, self.tensors)), self.count)


def of_stacked(batch: object) -> list[Group]:
    """The records of a tree of tensors whose first axis is the records."""

    def checked(leaf: object) -> object:
        if not (leaf is None or isinstance(leaf, bool) or (_is_tensor(leaf) and leaf.dim())):
            found = "a tensor with no axis" if _is_tensor(leaf) else f"a {type(leaf).__name__}"
            raise InputTypeError(
                f"batch must be a tree of tensors whose first axis is the records; it holds "
                f"{found}, which every record would see whole. Make it one, or leave it out."
            )
        return leaf

    template, tensors = _split(mapped(checked, batch))
    counts = {len(tensor) for tensor in tensors}
    if len(counts) != 1:
        raise ConfigurationError(
            "batch needs tensors whose first axis is the records, and so is equally long in all; "
            f"got the lengths {sorted(counts)}."
        )
    (count,) = counts
    return [Group(template, [tensor.unsqueeze(1) for tensor in tensors], count)] if count else []


def of_tensors(tensors: Sequence[Tensor], rows: Tensor) -> Group:
    """Records from the tensors of a `TensorDataset`. `rows` has a line of indices for each."""
    picked = [t.detach().index_select(0, rows.view(-1).to(t.device)) for t in tensors]
    stacked = [tensor.view(*rows.shape, *tensor.shape[1:]) for tensor in picked]
    return Group(list(map(_Placeholder, range(len(tensors)))), stacked, len(rows))


def _copied(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def of_rows(
    units: Iterable[list[_Row]], collate: Callable[[list[_Row]], object], are_stored: bool
) -> list[Group]:
    """Each record's rows, as the collator makes them when it is given those alone.

    Args:
        are_stored: The rows are a list's, and are not made as they are fetched.
    """
    stacks = collate is torch.utils.data.default_collate
    alike: dict[object, list[tuple[object, list[Tensor]]]] = {}
    for rows in units:
        record = rows if stacks else collate(rows)
        tensors: list[Tensor] = []
        if not (stacks and are_stored):  # the next record may be written into the same buffer
            record = mapped(_copied, record)
        alike.setdefault(_form(record, tensors, stacks), []).append((record, tensors))
    groups = []
    for members in alike.values():
        records, tensors_of_each = zip(*members, strict=True)
        if stacks:  # torch's own collator stacks rows of one form, and mixes nothing
            template = _split(collate(records[0]))[0]
            together = _split(collate([row for rows in records for row in rows]))[1]
            stacked = [tensor.unflatten(0, (len(records), -1)) for tensor in together]
        else:
            template = _split(records[0])[0]
            stacked = [torch.stack(each).detach() for each in zip(*tensors_of_each, strict=True)]
        groups.append(Group(template, stacked, len(members)))
    return groups
