"""Comparing new code with eager on a small made-up table, before it meets a model."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opake_compile.backends import noise, per_leaf
from opake_compile.backends.lowering import Code
from opake_compile.backends.rows import Chunk, chunks_of
from opake_compile.backends.table import Column, Launch, NoisePlace, Table
from opake_compile.compiler.kernels import LENGTH, Operand, Sizes

TESTED = {("cpu", release) for release in ("2.11", "2.13", "2.14")}
"""The kinds of device and the releases of torch on which the tests have run."""

Run = Callable[[list[Sizes], list[list[Tensor]]], object]
"""Runs some code on leaves of these sizes, with these operands."""

_KEY, _PLACE = bytes(range(32)), NoisePlace(2**40 + 1, 2, 256)


def is_needed(device: torch.device) -> bool:
    """Whether the tests have yet to cover this device under this torch."""
    return (device.type, ".".join(torch.__version__.split(".")[:2])) not in TESTED


def _made_up(operand: Operand, sizes: Sizes, generator: torch.Generator) -> Tensor:
    shape = operand.shape(sizes)
    if operand.drawn:
        places = [_PLACE._replace(substream=_PLACE.substream + i) for i in range(operand.mapped)]
        count = math.prod(shape) // operand.mapped
        return torch.cat([noise.draw(_KEY, i, count, operand.dtype) for i in places]).view(shape)
    values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    least = 0.5 if operand.dtype.is_floating_point else 1  # an integer may be a divisor
    return (least + values / 2).to(operand.dtype)


def through_table(
    code: Code, launcher: Callable[[Table, Code, list[Chunk], Tensor], Launch]
) -> Run:
    """Runs code that is launched over a table."""

    def run(leaves: list[Sizes], given: list[list[Tensor]]) -> None:
        kernel, device = code.kernel, given[0][0].device
        key = torch.tensor(list(_KEY), dtype=torch.uint8, device=device)
        addresses = [1] * len(leaves) + [
            (key if operand.drawn else operands[i]).data_ptr()
            for i, operand in enumerate(kernel.operands)
            for operands in given
        ]
        flags, *columns = (Column(address) for address in range(0, len(addresses), len(leaves)))
        table = Table(kernel, leaves, columns, flags, device, [_PLACE] * len(leaves))
        chunks = [next(chunks_of(table, i))._replace(sizes=one) for i, one in enumerate(leaves)]
        launcher(table, code, chunks, torch.tensor(addresses, device=device))(range(len(leaves)))

    return run


def through_body(body: per_leaf.Body) -> Run:
    """Runs code that takes one leaf after another."""
    return lambda leaves, given: list(map(body, given, leaves))


def compare(code: Code, sizes: Sizes, device: torch.device, run: Run) -> None:
    """Raise unless the code agrees with eager, on lengths that do and do not divide."""
    kernel, generator = code.kernel, torch.Generator("cpu").manual_seed(0)
    small = [
        sizes | {name: 144 * n + odd if name == LENGTH else n + odd for name in code.hints}
        for n, odd in ((16, 0), (16, 3))
    ]
    leaves = [one for one in small if code.accepts(one) and len(kernel.chunks(one)) == 1] or [sizes]
    given = [[_made_up(operand, one, generator) for operand in kernel.operands] for one in leaves]

    def results(run: Run, device: torch.device, given: list[list[Tensor]]) -> list[Tensor]:
        copies = [[tensor.to(device, copy=True) for tensor in operands] for operands in given]
        with torch.autocast(device.type, enabled=False):
            run(leaves, copies)
        return [operands[i].cpu().double() for operands in copies for i in kernel.destinations]

    eager = through_body(per_leaf.eager(kernel))
    try:  # on the CPU, where an index out of range does not end the process
        wanted = nudged = results(eager, torch.device("cpu"), given)
        if code.calls is None:
            # Each device's solver has its own signs, and an iteration may magnify any rounding.
            wanted = results(eager, device, given)
            nudged = results(eager, device, [[_nudged(t, generator) for t in ts] for ts in given])
    except (RuntimeError, IndexError):  # these numbers are not ones that the rule can take
        return
    for ours, theirs, nearby in zip(results(run, device, given), wanted, nudged, strict=True):
        agree = torch.isclose(ours, theirs, rtol=2e-2, atol=1e-4, equal_nan=True)
        settled = torch.isclose(nearby, theirs, rtol=2e-3, atol=1e-5, equal_nan=True)
        # A rule may jump, as the correction does, so a few elements may land on either side.
        if (settled & ~agree).double().mean() > 0.01:
            raise ArithmeticError(f"on a trial, {kernel.name} gave other numbers than eager")


def _nudged(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    by = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype, device="cpu")
    return tensor + tensor * by * 2.0**-18
