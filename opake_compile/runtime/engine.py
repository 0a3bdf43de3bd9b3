"""What both fronts call: it keeps the programs and the schedules, and takes steps."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opake_compile.backends.chain import Chain
from opake_compile.compiler.kernels import Mode
from opake_compile.compiler.probe import Probe
from opake_compile.compiler.program import Compiler, Program
from opake_compile.errors import ConfigurationError, InputTypeError, RuleError, UnfitLeaf
from opake_compile.graph.sources import GRAD, PARAM, Scalar
from opake_compile.graph.spec import Target
from opake_compile.passes.paired_stream import SQUARES
from opake_compile.runtime import whole_leaves
from opake_compile.runtime.hyperparameters import Group, Hyperparameters
from opake_compile.runtime.inputs import Inputs
from opake_compile.runtime.interrupts import Uninterrupted
from opake_compile.runtime.keys import Keys
from opake_compile.runtime.leaves import Leaf, Leaves
from opake_compile.runtime.refusals import refuse_what_cannot_run
from opake_compile.runtime.schedule import Schedule
from opake_compile.runtime.state import StateColumns, initial_state
from opake_compile.tracing.recipe import Recipe, recipe_of

_MOST_SCHEDULES = 8
_rule = operator.methodcaller("get", "rule")


class Engine:
    """Steps the leaves of any model with one recipe, or with those of its groups."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.noise = plan.noise.form if (plan := recipe.options.privacy) else None
        self.chain = Chain(recipe.options.backend)
        self._compilers: dict[Recipe, Compiler] = {}
        self._keys = Keys(recipe.options.key)
        self._beside: dict[Recipe, Recipe] = {}
        self._rules: list[Any] = []
        self._hypers: Hyperparameters | None = None
        self._schedules: list[tuple[Any, Schedule]] = []
        self._lock = threading.RLock()  # a schedule holds buffers that a step writes

    def recipe_for(self, group: Group) -> Recipe:
        """A group's own rule if it has one, and else the optimizer's."""
        if group.get("rule") is None or "rule" in self.recipe.addresses:
            return self.recipe
        if (own := recipe_of(group["rule"])) is None:
            raise InputTypeError(
                "A group's rule must be one that was called, such as muon(lr=0.02); got "
                f"{group['rule']!r:.60}."
            )
        if own not in self._beside:
            self._beside[own] = own.beside(self.recipe)
        return self._beside[own]

    def resolve(self, groups: Sequence[Group], step: int) -> Hyperparameters:
        """The groups' hyper-parameters at a step."""
        last, rules = self._hypers, list(map(_rule, groups))
        if last and len(last) == len(groups) and all(map(operator.is_, rules, self._rules)):
            self._hypers = hypers = last.at(groups, step)
        else:
            self._hypers = hypers = Hyperparameters(
                list(map(self.recipe_for, groups)), groups, step
            )
            self._rules = rules
        return hypers

    def target(self, dtype: torch.dtype, **details: Any) -> Target:
        """What the rule is compiled for, for parameters of a dtype."""
        options = self.recipe.options
        named = options.state_dtype if isinstance(options.state_dtype, Mapping) else {}
        state_dtype = options.state_dtype
        if not isinstance(state_dtype, torch.dtype):
            state_dtype = torch.promote_types(dtype, torch.float32)
        own = {stored: name for name, stored in self.recipe.state_names.items()}
        details |= {"named_dtypes": tuple((own.get(k, k), named[k]) for k in named)}
        details |= {"grad_norm_clip": options.grad_norm_clip is not None}
        details |= {"skip_nonfinite": options.skip_nonfinite}
        details |= {"noise": self.noise}
        return Target(
            dtype, state_dtype, options.stochastic_rounding, workers=options.worker_count, **details
        )

    def programs(self, hypers: Hyperparameters, **details: Any) -> Callable[[Leaf], list[Program]]:
        """A function that gives a leaf's programs. `details` are fields of `Target`."""

        @functools.cache
        def programs(group: int, shape: Any, dtype: Any, axes: frozenset[int]) -> list[Program]:
            recipe, target = hypers.recipes[group], self.target(dtype, sharded_axes=axes, **details)
            if recipe not in self._compilers:
                self._compilers[recipe] = Compiler(recipe)
            return self._compilers[recipe].programs(hypers[group], shape, target)

        def programs_for(leaf: Leaf) -> list[Program]:
            axes = leaf.sharding.axes if leaf.sharding else frozenset()
            try:
                return programs(leaf.group, leaf.shape, leaf.dtype, axes)
            except (RuleError, UnfitLeaf) as error:
                error.args = (f"{error}\nThe parameter is {leaf.name!r}, of shape {leaf.shape}.",)
                raise

        return programs_for

    def leaf_programs(
        self, leaves: Leaves, hypers: Hyperparameters, **details: Any
    ) -> list[tuple[int, Leaf, Program]]:
        """The place, the description and the program of each leaf that has elements."""
        programs_for = self.programs(hypers, **details)
        return [
            (index, leaf, programs_for(leaf)[0])
            for index, leaf in enumerate(leaves.items)
            if leaf is not None and 0 not in leaf.shape
        ]

    def check(self, hypers: Hyperparameters, programs: Sequence[Program], groups: range) -> None:
        """Refuse an option of these groups that their rule has nothing to apply to."""
        honoured: dict[Recipe, set[str]] = {}
        for program in programs:
            honoured.setdefault(program.recipe, set()).update(program.graph.honoured)
        for own in honoured.values():  # one key serves every rule
            own |= {"key"} if len(set(hypers.recipes)) > 1 else set()
        probes = {recipe: Probe(recipe) for recipe in hypers.recipes}
        for group in groups:
            probes[hypers.recipes[group]].check(hypers[group], honoured.get(hypers.recipes[group]))

    def check_state_names(self, programs: Sequence[Program]) -> None:
        """Refuse a `state_dtype` for a name that the state of these, a whole model's, lacks."""
        slots = {p.plain_name(name) for p in programs for name in p.slots}
        names = [name for name, _ in programs[0].target.named_dtypes] if programs else []
        for name in names:
            if names.count(name) > 1:
                raise ConfigurationError(
                    f"state_dtype names one state twice, as {name!r} and as "
                    f"{self.recipe.state_names[name]!r}."
                )
            if self.recipe.state_names.get(name, name) not in {s.partition("@")[0] for s in slots}:
                raise ConfigurationError(
                    f"state_dtype names {name!r}, which is not state of {self.recipe.name}. It has "
                    f"{', '.join(map(repr, sorted(slots))) or 'none'}."
                )

    def initial(
        self,
        leaves: Leaves,
        params: Sequence[Any],
        hypers: Hyperparameters,
        keep: Callable[[Any], Any] = lambda value: value,
        **details: Any,
    ) -> StateColumns:
        """The state of every leaf before the first step. Each value goes through `keep`."""
        state, workers = StateColumns({"step": [0] * len(params)}), self.recipe.options.workers
        with torch.inference_mode(False), torch.no_grad():
            for index, leaf, program in self.leaf_programs(leaves, hypers, **details):
                for name in program.slots:
                    state.column(name)[index] = keep(
                        initial_state(
                            program, name, leaf, params[index], hypers[leaf.group], workers
                        )
                    )
        return state

    def schedule(self, leaves: Leaves, inputs: Inputs, mode: Mode) -> Schedule:
        """The schedule for a step, planned now if no earlier one holds."""
        hypers, paired = inputs.hypers, SQUARES in inputs.tensors
        details = (paired, inputs.after_pair and not paired, PARAM in inputs.tensors)
        dtypes = leaves.dtypes[GRAD], leaves.dtypes[SQUARES] if paired else None
        key = (leaves, mode, details, dtypes, hypers.recipes, hypers.structure, self.noise)
        for known, schedule in self._schedules:
            if known == key and schedule.holds(hypers):
                return schedule
        names = ("paired", "after_pair", "has_params")
        programs_for = self.programs(
            hypers, in_place=mode == Mode.IN_PLACE, **dict(zip(names, details, strict=True))
        )
        streams = {source: leaves.dtypes[source] for source in (GRAD, SQUARES)[: 1 + paired]}
        schedule = Schedule(leaves, programs_for, streams, mode, self.recipe.options)
        refuse_what_cannot_run(schedule, self.recipe)
        self.check(hypers, schedule.programs, range(len(hypers)))
        self._schedules = [(key, schedule), *self._schedules[: _MOST_SCHEDULES - 1]]
        return schedule

    def step(
        self,
        schedule: Schedule,
        inputs: Inputs,
        commit: Callable[[], None] | None = None,
        begin: Callable[[], None] | None = None,
    ) -> list[Any]:
        """Take a step, and give the updates.

        Args:
            begin: Runs when nothing more can be refused, just before the first write.
            commit: Runs after the last. No signal's handler runs from one to the other.
        """
        with self._lock:
            try:
                if (clip := self.recipe.options.grad_norm_clip) is not None:
                    inputs.numbers[Scalar("grad_norm_clip")] = float(clip)
                if calls := [stream for stream in schedule.draws if stream not in inputs.keys]:
                    inputs.keys |= self._keys.for_step(calls, inputs.step, schedule.leaves)
                params = whole_leaves.gather(schedule, inputs) if schedule.whole else []
                schedule.read(inputs, self.chain)
                with Uninterrupted():
                    if begin is not None:
                        begin()
                    updates = schedule.write(inputs)
                    if schedule.whole:
                        whole_leaves.scatter(schedule, inputs, params, updates)
                    if commit is not None:
                        commit()
                return updates
            finally:
                schedule.release()
