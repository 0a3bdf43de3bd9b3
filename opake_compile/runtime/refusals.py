"""What a schedule's programs cannot do together, or with what the caller gives."""

from __future__ import annotations

from opake_compile.compiler.kernels import Mode
from opake_compile.errors import ConfigurationError
from opake_compile.graph.sources import PARAM
from opake_compile.passes.paired_stream import DROP_IT
from opake_compile.runtime.operands import counts_on_a_device
from opake_compile.runtime.schedule import Schedule
from opake_compile.tracing.recipe import Recipe


def refuse_what_cannot_run(schedule: Schedule, recipe: Recipe) -> None:
    """Raise unless the schedule is right."""
    programs, options, sharded = schedule.programs, recipe.options, schedule.leaves.sharded
    for program in programs:
        if program.target.paired and not any("pair" in p.graph.honoured for p in programs):
            raise ConfigurationError(
                f"{recipe.name} has no second moment that takes a paired stream. {DROP_IT}"
            )
        if program.has_blocks and schedule.mode == Mode.DIFFERENTIABLE:
            raise ConfigurationError(
                "A step with 8-bit state cannot be differentiated or run under vmap: its codes "
                "carry no gradient. Detach the gradients, or leave state_dtype out."
            )
        if not program.target.has_params and PARAM in program.sources:
            raise ConfigurationError(f"{program.recipe.name} uses the parameters. Pass params=.")
        if program.graph.foreign and len({p.recipe for p in programs}) > 1:
            raise ConfigurationError(
                f"{program.recipe.name} has a base from another library, which steps the whole "
                "model. It cannot be one of several rules."
            )
    if sharded and options.worker_count is not None:
        raise ConfigurationError(
            "workers and process_group need each worker to hold whole parameters, not DTensors."
        )
    if schedule.mode == Mode.DIFFERENTIABLE and (sharded or options.process_group):
        raise ConfigurationError(
            "A step across processes cannot be differentiated or run under vmap. "
            "Detach the gradients, or use workers= in one process."
        )
    for bucket in schedule.buckets if options.skip_nonfinite else ():
        if bucket.program.answers and bucket.leaf.device.type not in ("cpu", "meta"):
            raise counts_on_a_device(bucket.program)
