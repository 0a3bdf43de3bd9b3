"""What a schedule's programs cannot do together, or with what the caller gives."""

from __future__ import annotations

import itertools

from opake_compile.compiler.kernels import Mode
from opake_compile.errors import ConfigurationError
from opake_compile.graph.source import rule_error
from opake_compile.passes.paired_stream import DROP_IT
from opake_compile.runtime.inputs import PARAM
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
    own = [{name: p.sums[name] for name in p.graph.own_sums} for p in programs]
    for first, second in itertools.combinations(own, 2):
        for name in first.keys() & second.keys():
            if first[name] != second[name] and len(first) != len(second):
                raise rule_error(
                    "Leaves that take different branches meet in a global sum by the order of "
                    "the calls, and here the branches make different numbers of calls. Make "
                    "the same calls in each, or move them out of the branches.",
                    first[name],
                )
