"""The functions that a rule may call besides torch's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from opake_compile.errors import RuleError
from opake_compile.graph import marks
from opake_compile.graph.source import line_of, users_frame
from opake_compile.graph.sources import Normal
from opake_compile.graph.sums import OwnSum, expression_of
from opake_compile.graph.value import Value
from opake_compile.tracing.context import ACTIVE, Tracer, as_tensor, require


def _tracer(function: str) -> Tracer:
    tracer = ACTIVE.get()
    if tracer is None:
        raise RuleError(f"oc.{function} works only inside a function decorated with @oc.rule.")
    return tracer


def _own_sum(tracer: Tracer, make: Callable[[Value, str], Value], x: Tensor) -> Tensor:
    graph, use, frame = tracer.graph, tracer.scopes[-1].use, users_frame()
    name = f"sum {tracer.number('sum')}"
    result = make(tracer.as_value(x), name)
    expression, site = expression_of(result.node, graph.constants), (frame.f_code, frame.f_lasti)
    graph.own_sums[name] = OwnSum(use, tracer.number(use), expression, site, line_of(frame))
    return as_tensor(result)


def direction(u: Tensor) -> Tensor:
    """Mark the value that `update_rms_clip` acts on, and return it clipped."""
    tracer = _tracer("direction")
    tracer.honour("update_rms_clip")
    prefix, options, _ = tracer.scopes[-1]
    name = f"{prefix}direction {tracer.number(prefix + 'direction')}"
    clip = options["update_rms_clip"]
    return as_tensor(tracer.graph.mark(marks.direction, tracer.as_value(u), clip=clip, name=name))


def global_sum(x: Tensor) -> Tensor:
    """The sum of `x` over every element of every parameter that has a gradient."""
    tracer = _tracer("global_sum")
    return _own_sum(tracer, tracer.graph.total, x)


def global_norm(x: Tensor) -> Tensor:
    """The L2 norm of `x` over the whole model."""
    tracer = _tracer("global_norm")
    x = as_tensor(tracer.as_value(x)).to(tracer.graph.target.dtype)
    return global_sum(x * x).sqrt()


def global_rms(x: Tensor) -> Tensor:
    """The root mean square of `x` over the whole model."""
    tracer = _tracer("global_rms")
    return _own_sum(tracer, tracer.graph.root_mean_square, x)


def gaussian(like: Tensor, stddev: float | Tensor) -> Tensor:
    """Gaussian noise in the shape of `like`, fresh for each call, step, parameter and worker."""
    tracer = _tracer("gaussian")
    graph, value, scale = tracer.graph, tracer.as_value(like), tracer.as_value(stddev)
    tracer.honour("key")
    draw = tracer.number("gaussian")
    if scale.node.meta.get("number") is not None:
        require(scale >= 0, f"The stddev of oc.gaussian must be at least 0; got {scale}.")
        if scale == 0:
            return as_tensor(value.zeros_like())
    varying = graph.grad_spec.varying
    kind = replace(value.spec, dtype=graph.target.dtype, host=False, varying=varying)
    return as_tensor(scale * graph.input(Normal(draw), kind, "ω"))


def worker_mean(x: Tensor) -> Tensor:
    """The mean of `x` over the workers. Nothing else ever leaves a worker."""
    tracer = _tracer("worker_mean")
    value: Value = tracer.as_value(x)
    if not value.spec.varying:
        return as_tensor(value)
    value = value.to(tracer.graph.target.dtype)
    return as_tensor(
        tracer.graph.mark(marks.worker_mean, value, replace(value.spec, varying=False))
    )
