"""Keep state as 8-bit codes in blocks, with one scale for each block."""

from __future__ import annotations

from dataclasses import replace

import torch

from opake_compile.errors import ConfigurationError
from opake_compile.graph import blocks, marks
from opake_compile.graph.graph import Kind, RuleGraph, Slot
from opake_compile.graph.spec import ShapeUse, Spec
from opake_compile.graph.value import Value


def eight_bit(graph: RuleGraph) -> None:
    """Put codes and scales in the place of each state that `state_dtype` wants as int8.

    Before:  mu′ = β·mu + (1 − β)·g
    After:   m = β·decode(mu:signed, mu:scales) + (1 − β)·g
             mu:scales′ = block_scales(m);  mu:signed′ = encode(m, mu:scales′)

    The step goes on with `m`, which is not rounded. A corrected moment is kept as `v − φ`, since
    the rounding of `v` would swamp that.
    """
    chosen = [name for name in graph.slots if _is_chosen(graph, name)]
    phis = {slot.variance_of: name for name, slot in graph.slots.items() if slot.variance_of}
    for name in chosen:  # each `φ` comes after its moment, which thus finds it as a float
        _keep_in_blocks(graph, name, phis.get(name))


def _is_chosen(graph: RuleGraph, name: str) -> bool:
    slot, target, named = graph.slots[name], graph.target, dict(graph.target.named_dtypes)
    is_noise = any(name in ring for ring in graph.rings)
    if is_noise and name in named:
        raise ConfigurationError(
            f"state_dtype cannot name {name!r}: past noise is kept exactly as it was drawn, since "
            "the plan accounts for no other. Leave it out."
        )
    is_float = slot.spec.dtype.is_floating_point and not slot.spec.host
    if name in named and not is_float:
        what = "one number, which the host keeps" if slot.spec.host else slot.spec.dtype
        raise ConfigurationError(f"state_dtype cannot name {name!r}: it is {what}. Leave it out.")
    if name in named:
        return named[name] == torch.int8
    is_left = target.small or slot.is_factor or slot.kind == Kind.PARAMETERS or is_noise
    return target.state_dtype == torch.int8 and is_float and not (is_left or slot.fragile)


def _code(graph: RuleGraph, name: str, phi: str | None) -> str:
    slot = graph.slots[name]
    if slot.kind == Kind.CORRECTED and graph.target.paired:
        raise ConfigurationError(
            f"{name!r} is kept in 8 bits as its excess over the noise, and so cannot take a paired "
            "stream. Turn noise_bias_correction off: a step with a pair has no correction."
        )
    if any(name == state for _, state in graph.foreign.values()):
        raise ConfigurationError(
            f"state_dtype cannot make {name!r} int8: a base from another library reads it."
        )
    is_square = slot.kind in (Kind.SQUARE, Kind.CORRECTED) or slot.variance_of
    return "excess" if phi else "square" if is_square else "signed"


def _scales_spec(graph: RuleGraph, value: Spec) -> Spec:
    """Blocks within rows are sharded with the rows. Any others need the whole leaf."""
    in_rows = value.full and graph.target.in_rows
    if not value.full:
        graph.use_shape(ShapeUse.SHAPE)
    graph.needs_whole_leaf |= bool(graph.target.sharded_axes - ({0} if in_rows else set()))
    shape, axes = blocks.scales_shape(value.shape, in_rows), (0, None) if in_rows else (None,)
    return Spec(shape, value.dtype, axes, per_worker=value.per_worker, blocks_of=value)


def _keep_in_blocks(graph: RuleGraph, name: str, phi: str | None) -> None:
    code, slot = _code(graph, name, phi), graph.slots.pop(name)
    root, graph.line = blocks.ROOTS[code], slot.line
    names = f"{name}:{code}", f"{name}:{blocks.SCALES}"
    shared = {"encodes": name, "root": root}
    codes = _declare(graph, names[0], replace(slot, dtype=torch.int8, **shared))  # type: ignore[arg-type]
    scales = Slot(_scales_spec(graph, slot.spec), slot.init, slot.line, torch.bfloat16)
    old_scales = _declare(graph, names[1], replace(scales, optional=slot.optional, **shared))  # type: ignore[arg-type]

    if name in graph.writes:
        new = Value(graph, graph.writes.pop(name))
        graph.line = new.node.meta["line"] or slot.line
        new = (new - Value(graph, graph.writes[phi]) if phi else new).to(slot.spec.dtype)
        new_scales = graph.add(marks.block_scales, (new, old_scales, root), {}, old_scales.spec)
        new_scales.node.meta["label"] = f"{names[1]}′"
        graph.writes[names[0]] = graph.add(
            marks.encode, (new, new_scales, root), {}, slot.spec
        ).node
        graph.writes[names[1]] = new_scales.node

    graph.line = slot.line
    old = graph.add(marks.decode, (codes, old_scales, root), {}, slot.spec)
    if phi:
        old = blocks.moment_from(old, graph.input("state", phi, graph.slots[phi].spec, phi))
    old.node.meta["label"] = name
    graph.replace(graph.input("state", name, slot.spec, name), lambda _: old)


def _declare(graph: RuleGraph, name: str, slot: Slot) -> Value:
    value = graph.declare(name, slot.spec, slot.init)
    graph.slots[name] = slot
    return value
