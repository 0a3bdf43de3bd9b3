"""Bringing a step's gradients, parameters and state into the form that a bucket's kernels read."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from opake_compile import _torch
from opake_compile.compiler.kernels import Mode
from opake_compile.errors import ConfigurationError
from opake_compile.graph.sources import PARAM, OldState, Source
from opake_compile.runtime.allocation import allocate
from opake_compile.runtime.bucket import Bucket
from opake_compile.runtime.inputs import Inputs
from opake_compile.runtime.sharding import local
from opake_compile.runtime.state import as_held, initial_state, shaped


def start_state(bucket: Bucket, inputs: Inputs, active: Sequence[int]) -> None:
    """Give these leaves whatever state they lack."""
    params, is_followed = inputs.tensors.get(PARAM), bucket.mode == Mode.DIFFERENTIABLE
    steps = inputs.state.columns["step"]
    for name in bucket.program.slots:
        column = inputs.state.column(name)
        for at in active:
            leaf, index = bucket.leaves[at], bucket.indices[at]
            value = column[index]
            if value is None or (is_followed and params and steps[index] == 0):
                param, hypers = params[index] if params else None, inputs.hypers[leaf.group]
                start = initial_state(bucket.program, name, leaf, param, hypers)
                if value is None:
                    inputs.state.put(name, [index], [start])
                    inputs.state.started.setdefault(name, set()).add(index)
                elif isinstance(start, Tensor) and start.requires_grad:
                    # `init` keeps no history, so the path from the parameters is joined up here.
                    inputs.state.put(name, [index], [value + (start - start.detach())])


def _lies_as(tensor: Tensor, strides: Sequence[int]) -> bool:
    if tensor.stride() == strides or not tensor.numel():
        return True
    return all(
        n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def conformed(
    bucket: Bucket, inputs: Inputs, source: Source, active: Sequence[int]
) -> list[Tensor]:
    """These leaves' tensors, each copied if need be. A copy of state replaces it for good."""
    spec, dtype = bucket.specs[source], bucket.operands[source].dtype
    name = source.name if isinstance(source, OldState) else None
    column, result = inputs.column(source), []
    for at in active:
        leaf, index = bucket.leaves[at], bucket.indices[at]
        tensor, (shape, strides) = local(column[index]), shaped(leaf, spec, bucket.vmap_shape)
        if not isinstance(tensor, Tensor) or tensor.shape != shape or _torch.is_wrapper(tensor):
            found = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ConfigurationError(
                f"The state {name!r} of {leaf.name!r} must be a tensor of shape {shape}; got "
                f"{found}. The parameter or the state has changed since the first step."
            )
        if bucket.mode == Mode.DIFFERENTIABLE:
            tensor = tensor.to(leaf.device, dtype)
        elif (
            tensor.dtype != dtype
            or (name and tensor.device != leaf.device)
            or tensor.is_sparse
            or tensor.is_neg()
            or not _lies_as(tensor, strides)
        ):
            tensor = allocate(shape, dtype, leaf.device, strides).copy_(tensor.detach().to_dense())
            if name:
                inputs.state.put(name, [index], [as_held(leaf, spec, tensor)])
                tensor = local(column[index], quickly=True)
        result.append(tensor)
    return result
