"""What a schedule's programs cannot do together, or with what the caller gives."""

from __future__ import annotations

from opake_compile.compiler.kernels import Mode
from opake_compile.errors import ConfigurationError
from opake_compile.graph.graph import Limit
from opake_compile.graph.sources import PARAM, Stream
from opake_compile.runtime.bucket import counts_on_a_device
from opake_compile.runtime.schedule import Schedule
from opake_compile.tracing.config import RuleConfig
from opake_compile.tracing.options import ACROSS_PROCESSES


def refuse_what_cannot_run(schedule: Schedule, config: RuleConfig) -> None:
    """Raise unless the schedule is right."""
    programs, sharded = schedule.programs, schedule.leaves.sharded
    is_followed = schedule.mode == Mode.DIFFERENTIABLE
    for unused, message in schedule.unused().items():
        if isinstance(unused, Stream):
            raise ConfigurationError(f"{config.name} {message}")
    for program in programs:
        for limit, applies in ((Limit.AUTOGRAD, is_followed), (Limit.DTENSOR, sharded)):
            if applies and limit in program.graph.limits:
                raise ConfigurationError(program.graph.limits[limit])
        if not program.target.has_params and PARAM in program.sources:
            raise ConfigurationError(f"{program.config.name} uses the parameters. Pass params=.")
        if program.graph.foreign and len({p.config for p in programs}) > 1:
            raise ConfigurationError(
                f"{program.config.name} has a base from another library, which steps the whole "
                "model. It cannot be one of several rules."
            )
    if is_followed and (sharded or config.options.process_group):
        raise ConfigurationError(ACROSS_PROCESSES)
    for bucket in schedule.buckets:
        is_on_a_device = bucket.leaf.device.type not in ("cpu", "meta")
        if bucket.program.answers and bucket.program.graph.taken is not None and is_on_a_device:
            raise counts_on_a_device(bucket.program)
