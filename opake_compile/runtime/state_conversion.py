"""Bringing a leaf's state from one form to another: floats, or one of the 8-bit codes.

The stored names say all that it takes to read a state, so a checkpoint needs no rule to be
converted.
"""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError
from opake_compile.graph import blocks
from opake_compile.graph.host import Number
from opake_compile.graph.spec import Shape
from opake_compile.graph.state_names import CODES, SCALES, StateName, has_codes, parse
from opake_compile.runtime.leaves import Leaf
from opake_compile.runtime.schedule import Schedule
from opake_compile.runtime.sharding import is_dtensor
from opake_compile.runtime.state import StateColumns


def _aliases(held: Mapping[str, object], plain: Mapping[str, str]) -> list[str]:
    """The rule's own names among these, where floats are otherwise held under torch's."""
    return [name for name in plain if name in held and name not in plain.values()]


def _whole(value: Any) -> Any:
    return value.full_tensor() if is_dtensor(value) else value


def _fit(codes: Tensor, scales: Tensor) -> bool:
    """Whether these are the scales of codes of this shape, with or without a leading axis."""
    return any(
        scales.shape == (*codes.shape[:lead], *blocks.scales_shape(shape, in_rows))
        for lead, shape in ((0, tuple(codes.shape)), (1, tuple(codes.shape[1:])))
        for in_rows in {False, blocks.fits_rows(shape)}
    )


class StoredState:
    """One leaf's state, in whichever forms it is held.

    Args:
        plain: The names that floats are held under, where those are not the rule's.
    """

    def __init__(self, leaf: str, held: Mapping[str, object], plain: Mapping[str, str]) -> None:
        self._leaf, self._plain = leaf, plain
        self._held: dict[str, Any] = {
            name: value for name, value in held.items() if value is not None
        }
        self._own = {stored: name for name, stored in plain.items()}
        self._aliases = {plain[name]: name for name in _aliases(self._held, plain)}
        self._held |= {stored: self._held[name] for stored, name in self._aliases.items()}

    def _names(self, name: str) -> list[str]:
        """The names of all forms of a state: the floats, each code, and last the scales."""
        own = parse(self._own.get(name, name))
        floats = StateName(self._plain.get(own.name, own.name), rank=own.rank)
        return [str(floats), *(str(own._replace(part=part)) for part in (*CODES, SCALES))]

    def _phi(self, name: str) -> Number:
        own = parse(name).variance
        found = (self.value(str(each)) for each in (own, own._replace(rank=None)))
        return next((phi for phi in found if phi is not None), 0.0)

    def _refuse(self, name: str, fault: str) -> ConfigurationError:
        return ConfigurationError(f"The state {name!r} of {self._leaf!r} {fault}.")

    def check(self) -> None:
        """Raise unless codes and scales come in pairs that can be read."""
        for name, value in self._held.items():
            if has_codes([name]):
                _, *codes, scales = self._names(name)
                if sum(code in self._held for code in codes) != 1 or scales not in self._held:
                    raise self._refuse(name, "needs one set of codes, and their scales")
                dtype = torch.bfloat16 if name == scales else torch.int8
                if not isinstance(value, Tensor) or value.dtype != dtype:
                    raise self._refuse(name, f"must be a tensor of {dtype}")
                part = value.to_local() if is_dtensor(value) else value  # type: ignore[attr-defined]
                if name == scales and not part.is_meta and not part.isfinite().all():
                    raise self._refuse(name, "has a scale that is not finite")

    def value(self, name: str) -> Number | None:
        """A state as floats, whole, or `None`. Floats that someone has put in come first."""
        floats, *codes, scales = self._names(name)
        found = next((code for code in codes if code in self._held), None)
        if floats in self._held or found is None:
            held: Number | None = _whole(self._held.get(floats))
            return held
        if scales not in self._held or not _fit(self._held[found], self._held[scales]):
            raise self._refuse(found, "lacks scales that fit it")
        code = parse(found).part
        whole_codes, whole_scales = (_whole(self._held[n]).float() for n in (found, scales))
        value = blocks.decode(whole_codes, whole_scales, blocks.ROOTS[code])
        return blocks.moment_from(value, self._phi(found)) if code == "excess" else value

    def changes(self, wanted: Mapping[str, Shape]) -> dict[str, Tensor | None]:
        """What gives the state these names and shapes: whole tensors, and `None` for what goes."""
        result: dict[str, Tensor | None] = {}
        for name, shape in wanted.items():
            *forms, scales = self._names(name)
            alias = self._aliases.get(forms[0])
            if name == scales or not (alias or any(f in self._held for f in forms if f != name)):
                continue
            value, code = self.value(name), parse(name).part
            if not (torch.is_tensor(value) and value.is_floating_point() and value.shape == shape):
                fault = f"must be a tensor of floats, of shape {tuple(shape)}"
                raise self._refuse(alias or forms[0], fault)
            result |= dict.fromkeys(f for f in (*forms, scales, alias) if f and f in self._held)
            if code:
                value = value.detach().to_dense()
                value = value - self._phi(name) if code == "excess" else value
                value, result[scales] = blocks.pack(value, wanted[scales], blocks.ROOTS[code])
            result[name] = value
        return result


def convert(program: Program, leaf: Leaf, held: MutableMapping[str, object]) -> None:
    """Bring a leaf's state into the forms that a program keeps."""
    plain = program.config.state_names
    if not (program.has_blocks or has_codes(held) or _aliases(held, plain)):
        return
    wanted = {
        name: (*slot.spec.lead(program.target.vmap_shape), *slot.spec.shape_for(leaf.shape))
        for name, slot in program.slots.items()
        if not slot.spec.host
    }
    with torch.inference_mode(False), torch.no_grad():
        changes = StoredState(leaf.name, held, plain).changes(wanted)
        for name, value in changes.items():
            if value is None:
                held.pop(name, None)
            elif leaf.sharding is None:
                held[name] = value
            else:
                sharding = leaf.sharding.of(program.slots[name].spec)
                held[name] = sharding.wrap(sharding.part(value), wanted[name])


def programs_of(schedule: Schedule) -> list[tuple[int, Leaf, Program]]:
    """The place, the description and a program of each of a schedule's leaves."""
    found = {index: bucket.program for bucket in schedule.buckets for index in bucket.indices}
    leaves = enumerate(schedule.leaves.items)
    return [(index, leaf, found[index]) for index, leaf in leaves if leaf and index in found]


def convert_columns(state: StateColumns, schedule: Schedule) -> None:
    """Bring a state that may come from a rule with other options into a schedule's forms."""
    if not has_codes([*state.columns, *schedule.slots]):
        return
    floats = {
        program: [
            state.columns[plain]
            for plain in {*map(program.plain_name, program.slots)} - program.slots.keys()
            if plain in state.columns
        ]
        for program in {bucket.program for bucket in schedule.buckets}
    }
    for index, leaf, program in programs_of(schedule):
        has_floats = any(column[index] is not None for column in floats[program])
        if has_floats or any(state.column(name)[index] is None for name in program.slots):
            held = {name: column[index] for name, column in state.columns.items()}
            convert(program, leaf, held)
            for name in {*state.columns, *held}:
                state.put(name, [index], [held.get(name)])
    for name in state.columns.keys() - {"step", *schedule.slots}:
        if all(value is None for value in state.columns[name]):
            del state.columns[name]
