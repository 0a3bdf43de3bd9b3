"""What both fronts call: it keeps the programs and the plans, and takes steps."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opake_compile import _torch
from opake_compile.compiler.kernels import Mode
from opake_compile.compiler.probe import check_arguments
from opake_compile.compiler.program import Compiler, Program
from opake_compile.errors import ConfigurationError, RuleError, UnfitLeaf
from opake_compile.graph.spec import Target
from opake_compile.runtime.leaves import Leaf, Leaves
from opake_compile.runtime.machine import Machine
from opake_compile.runtime.memory import Memory, initial_state
from opake_compile.runtime.plan import Plan
from opake_compile.runtime.step import PARAM, SQUARES, Inputs, Step
from opake_compile.runtime.whole_leaves import run_on_whole_leaves
from opake_compile.tracing.recipe import Hypers, Recipe

_MOST_PLANS = 8


class Engine:
    """Steps the leaves of any model with one recipe."""

    def __init__(self, recipe: Recipe, machine: Machine | None = None) -> None:
        self.recipe = recipe
        self.compiler = Compiler(recipe)
        self.machine = machine or Machine(compiled=recipe.options.backend == "inductor")
        self._plans: dict[Any, Plan] = {}
        self._lock = threading.RLock()  # plans hold buffers that a step writes

    def resolve(self, groups: Sequence[Mapping[str, Any]], step: int) -> list[Hypers]:
        """Each group's hyper-parameters at a step."""
        for key, address in self.recipe.addresses.items():
            if address[-1] == "update_rms_clip" and any(g[key] is not None for g in groups):
                # A group that is not clipped still counts in the RMS of the others.
                groups = [{**g, key: math.inf} if g[key] is None else g for g in groups]
        return [self.recipe.resolve(group, step) for group in groups]

    def target(self, dtype: torch.dtype, **details: Any) -> Target:
        """What the rule is compiled for, for parameters of a dtype."""
        options = self.recipe.options
        state_dtype = options.state_dtype or torch.promote_types(dtype, torch.float32)
        return Target(
            dtype, state_dtype, options.stochastic_rounding, workers=options.worker_count, **details
        )

    def programs(self, hypers: Sequence[Hypers], **details: Any) -> Any:
        """A function that gives a leaf's program. `details` are fields of `Target`."""

        @functools.cache
        def program(group: int, shape: Any, dtype: torch.dtype, axes: frozenset[int]) -> Program:
            target = self.target(dtype, sharded_axes=axes, **details)
            return self.compiler.program(hypers[group], shape, target)

        def program_for(leaf: Leaf) -> Program:
            axes = leaf.sharding.axes if leaf.sharding else frozenset()
            try:
                return program(leaf.group, leaf.shape, leaf.dtype, axes)
            except (RuleError, UnfitLeaf) as error:
                error.args = (f"{error}\nThe parameter is {leaf.name!r}, of shape {leaf.shape}.",)
                raise

        return program_for

    def leaf_programs(
        self, leaves: Leaves, hypers: Sequence[Hypers], **details: Any
    ) -> list[tuple[int, Leaf, Program]]:
        """The place, the description and the program of each leaf that has elements."""
        program_for = self.programs(hypers, **details)
        return [
            (index, leaf, program_for(leaf))
            for index, leaf in enumerate(leaves.items)
            if leaf is not None and 0 not in leaf.shape
        ]

    def initial(
        self, leaves: Leaves, params: Sequence[Any], hypers: Sequence[Hypers], **details: Any
    ) -> Memory:
        """The state of every leaf before the first step."""
        memory, workers = Memory({"step": [0] * len(params)}), self.recipe.options.workers
        with torch.inference_mode(False), torch.no_grad():
            for index, leaf, program in self.leaf_programs(leaves, hypers, **details):
                for name in program.slots:
                    memory.column(name)[index] = initial_state(
                        program, name, leaf, params[index], hypers[leaf.group], workers
                    )
        return memory

    def plan(self, leaves: Leaves, inputs: Inputs, mode: Mode) -> Plan:
        """The plan for a step, made now if the last one no longer holds."""
        details = {
            "in_place": mode == Mode.IN_PLACE,
            "paired": SQUARES in inputs.tensors,
            "after_pair": inputs.after_pair and SQUARES not in inputs.tensors,
            "has_params": PARAM in inputs.tensors,
        }
        key = (leaves, mode, *details.values(), *[hypers.structure for hypers in inputs.hypers])
        plan = self._plans.get(key)
        if plan is None or not plan.holds(inputs.hypers):
            program_for = self.programs(inputs.hypers, **details)
            plan = Plan(self.recipe, leaves, program_for, mode, self.machine)
            honoured = {option for program in plan.programs for option in program.graph.honoured}
            check_arguments(self.recipe, inputs.hypers, honoured if plan.programs else None)
            self._plans[key] = plan
            if len(self._plans) > _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
        return plan

    def step(self, plan: Plan, inputs: Inputs, memory: Memory) -> tuple[list[Any], Step]:
        """Take a step, and give the updates and the step's own record."""
        differentiable = plan.mode == Mode.DIFFERENTIABLE
        if differentiable and (plan.leaves.sharded or self.recipe.options.process_group):
            raise ConfigurationError(
                "A step across processes cannot be differentiated or run under vmap. "
                "Detach the gradients, or use workers= in one process."
            )
        if memory.homes and next(iter(memory.homes))[0] not in plan.buckets:
            memory.homes = {}
        machine = Machine(compiled=False) if differentiable else self.machine
        step = Step(plan, inputs, memory, self.recipe.options, machine)
        with (
            self._lock,
            _torch.without_autocast(),
            torch.inference_mode(False),
            torch.set_grad_enabled(differentiable),
        ):
            return run_on_whole_leaves(step) if plan.whole else step.run(), step
