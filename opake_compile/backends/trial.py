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

_KEY, _PLACE = bytes(range(32)), NoisePlace(2**40 + 1, 2, 256)


def is_needed(device: torch.device) -> bool:
    """Whether the tests have yet to cover this device under this torch."""
    return (device.type, ".".join(torch.__version__.split(".")[:2])) not in TESTED


def _made_up(operand: Operand, sizes: Sizes, generator: torch.Generator) -> Tensor:
    shape = operand.shape(sizes)
    if operand.drawn:
        places = [_PLACE._replace(worker=_PLACE.worker + at) for at in range(operand.workers)]
        count = math.prod(shape) // operand.workers
        return torch.cat([noise.draw(_KEY, at, count, operand.dtype) for at in places]).view(shape)
    values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    least = 0.5 if operand.dtype.is_floating_point else 1  # an integer may be a divisor
    return (least + values / 2).to(operand.dtype)


def compare(
    code: Code,
    sizes: Sizes,
    device: torch.device,
    launcher: Callable[[Table, Code, list[Chunk], Tensor], Launch],
) -> None:
    """Raise unless the code agrees with eager, on lengths that do and do not divide."""
    kernel, generator = code.kernel, torch.Generator("cpu").manual_seed(0)
    small = [
        sizes | {name: 144 * n + odd if name == LENGTH else n + odd for name in code.hints}
        for n, odd in ((16, 0), (16, 3))
    ]
    leaves = [one for one in small if code.accepts(one) and len(kernel.chunks(one)) == 1] or [sizes]
    wanted = [[_made_up(operand, one, generator) for operand in kernel.operands] for one in leaves]
    got = [[tensor.to(device, copy=True) for tensor in operands] for operands in wanted]
    try:
        with torch.autocast("cpu", enabled=False):
            for operands in wanted:
                per_leaf.eager(kernel)(operands, sizes)
    except (RuntimeError, IndexError):  # these numbers are not ones that the rule can take
        return
    key = torch.tensor(list(_KEY), dtype=torch.uint8, device=device)
    addresses = [1] * len(leaves) + [
        (key if operand.drawn else operands[at]).data_ptr()
        for at, operand in enumerate(kernel.operands)
        for operands in got
    ]
    flags, *columns = (Column(at) for at in range(0, len(addresses), len(leaves)))
    table = Table(kernel, leaves, columns, flags, device, [_PLACE] * len(leaves))
    chunks = [next(chunks_of(table, at))._replace(sizes=one) for at, one in enumerate(leaves)]
    launcher(table, code, chunks, torch.tensor(addresses, device=device))(range(len(leaves)))
    for theirs, ours in zip(wanted, got, strict=True):
        for at in kernel.destinations:
            a, b = ours[at].cpu().double(), theirs[at].double()
            # A rule may jump, as the correction does, so a few elements may land on either side.
            agree = torch.isclose(a, b, rtol=2e-2, atol=1e-4, equal_nan=True)
            if agree.double().mean() < 0.99:
                raise ArithmeticError(f"on a trial, {kernel.name} gave other numbers than eager")
