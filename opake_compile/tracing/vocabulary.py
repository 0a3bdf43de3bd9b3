"""The functions that a rule may call besides torch's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opake_compile.errors import RuleError
from opake_compile.graph import marks
from opake_compile.graph.value import Value
from opake_compile.tracing.tracer import ACTIVE, Tracer, require


def _tracer(function: str) -> Tracer:
    tracer = ACTIVE.get()
    if tracer is None:
        raise RuleError(f"oc.{function} works only inside a function decorated with @oc.rule.")
    return tracer


def direction(u: Any) -> Any:
    """Mark the value that `update_rms_clip` acts on, and return it clipped."""
    tracer = _tracer("direction")
    tracer.honour("update_rms_clip")
    prefix, options = tracer.scopes[-1]
    name = f"{prefix}direction {tracer.number(prefix + 'direction')}"
    clip = options["update_rms_clip"]
    return tracer.graph.mark(marks.direction, tracer.as_value(u), clip=clip, name=name)


def global_sum(x: Any) -> Any:
    """The sum of `x` over every element of every parameter that has a gradient."""
    tracer = _tracer("global_sum")
    return tracer.graph.total(tracer.as_value(x), f"sum {tracer.number('sum')}")


def global_norm(x: Any) -> Any:
    """The L2 norm of `x` over the whole model."""
    tracer = _tracer("global_norm")
    x = tracer.as_value(x).to(tracer.graph.target.dtype)
    return global_sum(x * x).sqrt()


def global_rms(x: Any) -> Any:
    """The root mean square of `x` over the whole model."""
    tracer = _tracer("global_rms")
    return tracer.graph.root_mean_square(tracer.as_value(x), f"sum {tracer.number('sum')}")


def gaussian(like: Any, stddev: Any) -> Any:
    """Gaussian noise in the shape of `like`, fresh for each call, step, parameter and worker."""
    tracer = _tracer("gaussian")
    graph, like, stddev = tracer.graph, tracer.as_value(like), tracer.as_value(stddev)
    tracer.honour("key")
    draw = tracer.number("gaussian")
    if stddev.node.meta.get("number") is not None:
        require(stddev >= 0, f"The stddev of oc.gaussian must be at least 0; got {stddev}.")
        if stddev == 0:
            return like.zeros_like()
    per_worker = graph.grad_form.per_worker
    kind = replace(like.form, dtype=graph.target.dtype, host=False, per_worker=per_worker)
    return stddev * graph.input("noise", draw, kind, "ω")


def worker_mean(x: Any) -> Any:
    """The mean of `x` over the workers. Nothing else ever leaves a worker."""
    tracer = _tracer("worker_mean")
    value: Value = tracer.as_value(x)
    if not value.form.per_worker:
        return value
    value = value.to(tracer.graph.target.dtype)
    return tracer.graph.mark(marks.worker_mean, value, replace(value.form, per_worker=False))
