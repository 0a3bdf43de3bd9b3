"""How many records may run at once."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import psutil
import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from opake_compile._torch.clipping.dispatch import memory_of

_MOST_ON_CPU = 1 << 30  # more records at once are no faster there


@functools.cache
def budget(device: torch.device) -> int:
    """The bytes that the records which run at once may take: a power of two, fixed at first use."""
    if device.type == "cpu":
        free = min(psutil.virtual_memory().available, 2 * _MOST_ON_CPU)
    else:
        module = torch.get_device_module(device)
        free = module.mem_get_info(device)[0]
        free += module.memory_reserved(device) - module.memory_allocated(device)
    return 1 << (max(int(free), 4) // 2).bit_length() - 1


class Footprint:
    """The most memory that one record holds while a graph runs, as a function of its sizes."""

    def __init__(self, graph: Graph, results: Collection[Node]) -> None:
        """The operands of `results` count as held to the end, as factors are."""
        nodes = list(graph.nodes)
        inputs = graph.find_nodes(op="placeholder")
        self._symbols = {
            value.node.expr: i
            for i, node in enumerate(inputs)
            if isinstance(value := node.meta.get("val"), SymInt)
        }
        # For each storage: its bytes, and the places of the first and last node that need it.
        spans: dict[int, list[Any]] = {}
        results = set(results)
        for place, node in enumerate(nodes):
            for source in (node, *node.all_input_nodes):
                for value in _tensors(source):
                    size = 0 if source.op == "placeholder" else value.untyped_storage().nbytes()
                    size = size.node.expr if isinstance(size, SymInt) else size
                    span = spans.setdefault(memory_of(value), [size, place, place])
                    span[2] = max(span[2], len(nodes) if node in results else place)
        self._spans, self._length = list(spans.values()), len(nodes)
        self._known: dict[tuple[int, ...], int] = {}

    def of(self, inputs: Sequence[Any]) -> int:
        """The bytes for a record with these inputs."""
        key = tuple(int(inputs[i]) for i in self._symbols.values())
        if key not in self._known:
            values = dict(zip(self._symbols, key, strict=True))
            sizes = {size: _evaluated(size, values) for size in {span[0] for span in self._spans}}
            changes = [0] * (self._length + 2)
            for size, first, last in self._spans:
                changes[first] += sizes[size]
                changes[last + 1] -= sizes[size]
            self._known[key] = max(1, int(torch.tensor(changes, device="cpu").cumsum(0).max()))
        return self._known[key]


def _tensors(node: Node) -> list[Tensor]:
    value = node.meta.get("val")
    values = value if isinstance(value, (tuple, list)) else [value]
    return [each for each in values if isinstance(each, Tensor) and each.layout == torch.strided]


def _evaluated(size: Any, values: dict[Any, int]) -> int:
    if isinstance(size, int):
        return size
    return int(size.subs({symbol: values.get(symbol, 1) for symbol in size.free_symbols}))
