"""One step of a plan: the stages that read, the exchanges between them, and then the writes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opake_compile import _torch
from opake_compile.compiler.kernels import Mode
from opake_compile.compiler.stages import source_of
from opake_compile.errors import ConfigurationError, RuleError
from opake_compile.graph.host import Number, Source
from opake_compile.graph.spec import Spec, spec_of
from opake_compile.runtime.allocation import allocate
from opake_compile.runtime.buckets import Bucket, Pieces
from opake_compile.runtime.draws import draw
from opake_compile.runtime.exchanges import Exchanges
from opake_compile.runtime.launches import Launch, launch_all
from opake_compile.runtime.machine import Machine
from opake_compile.runtime.memory import Memory, as_pieces, initial_state, wrapped
from opake_compile.runtime.plan import Plan
from opake_compile.runtime.runs import Run, count_elements, fill_tables, find_runs
from opake_compile.runtime.sharding import local
from opake_compile.tracing.recipe import Hypers, Options

GRAD: Source = ("grad", None)
PARAM: Source = ("param", None)
SQUARES: Source = ("squares", None)

_dtype = operator.attrgetter("dtype")


@dataclass
class Inputs:
    """What a step is given. Lists have an entry for each leaf.

    Attributes:
        tensors: The gradients, and the parameters and further streams if there are any.
        hypers: One entry for each parameter group.
        after_pair: The state has taken a paired stream before.
    """

    tensors: dict[Source, list[Any]]
    sigmas: list[Number]
    hypers: list[Hypers]
    after_pair: bool = False


class Step:
    """The work of one step. It edits `memory`, which the front keeps only if all goes well."""

    def __init__(
        self, plan: Plan, inputs: Inputs, memory: Memory, options: Options, machine: Machine
    ) -> None:
        self.plan, self.inputs, self.memory = plan, inputs, memory
        self.options, self.machine, self.mode = options, machine, plan.mode
        self.exchanges = Exchanges(machine, options.process_group)
        self.counts: dict[Source, Number] = {}
        self._state: dict[tuple[Bucket, str], Pieces] = {}
        self._fresh: dict[tuple[Bucket, str | None], Pieces] = {}

    def run(self) -> list[Any]:
        """Take the step, and give each leaf's update unless it is in place."""
        grads = self.inputs.tensors[GRAD]
        runs: list[Run] = []
        for bucket in self.plan.buckets:
            if any(grad is not None for grad in bucket.pick(grads)):
                self._load_state(bucket)
                runs += find_runs(bucket, grads, self.inputs.sigmas, self.memory)
        self.counts = count_elements(runs)
        fill_tables(runs, self.inputs.hypers, self.counts, self.machine)
        self.plan.steps_taken += 1

        waiting = [run for run in runs if len(run.bucket.kernels) > 1]
        while waiting:
            launches = [self._launch(run) for run in waiting if self.exchanges.allow(run)]
            if not launches:
                raise RuleError("The global sums of the rule's branches wait for each other.")
            launch_all(launches, self.machine)
            waiting = self.exchanges.complete(launches, waiting)

        launches = [self._launch(run) for run in runs]
        for launch in launches:
            self._add_destinations(launch)
        launch_all(launches, self.machine)
        return self._commit(launches)

    def _load_state(self, bucket: Bucket) -> None:
        memory, differentiable = self.memory, self.mode == Mode.DIFFERENTIABLE
        for name, slot in bucket.program.slots.items():
            values = bucket.pick(memory.column(name))
            home = memory.homes.get((bucket, name))
            if home is not None and home.holds(values):
                self._state[bucket, name] = home.pieces
                continue
            if any(value is None for value in values):
                values = [
                    self._initial(bucket, name, at) if v is None else v
                    for at, v in enumerate(values)
                ]
                memory.put(name, bucket.indices, values)
            elif differentiable and memory.columns["step"][bucket.indices[0]] == 0:
                # `init` keeps no history, so the path from the parameters is joined up here.
                start = self._initial(bucket, name, 0) if PARAM in self.inputs.tensors else None
                if isinstance(start, Tensor) and start.requires_grad:
                    values = [values[0] + (start - start.detach())]
                    memory.put(name, bucket.indices, values)
            if not slot.spec.host:
                self._state[bucket, name] = pieces = as_pieces(bucket, name, values)
                if not differentiable and not self._is_replaced(bucket, name):
                    memory.settle(bucket, name, pieces)

    def _is_replaced(self, bucket: Bucket, name: str) -> bool:
        return self.mode == Mode.PURE and name in bucket.program.tensor_writes

    def _initial(self, bucket: Bucket, name: str, at: int) -> Any:
        leaf, params = bucket.leaves[at], self.inputs.tensors.get(PARAM)
        param = None if params is None else params[bucket.indices[at]]
        hypers = self.inputs.hypers[leaf.group]
        return initial_state(bucket.program, name, leaf, param, hypers, bucket.workers)

    def _launch(self, run: Run) -> Launch:
        """The next stage of a run, with its inputs."""
        launch = Launch(run, run.bucket.kernels[run.stage], [[run.table] * run.calls])
        for node in launch.kernel.stage.inputs:
            pieces = run.values.get(node)
            if pieces is None:
                pieces = run.values[node] = self._fetch(launch, node)
            launch.operands.append(pieces)
            if source_of(node) in self.inputs.tensors and source_of(node) != PARAM:
                launch.dtypes += map(_dtype, pieces)
        return launch

    def _fetch(self, launch: Launch, node: Node) -> Pieces:
        run, kind, source = launch.run, spec_of(node), source_of(node)
        bucket, (role, key) = run.bucket, source
        if role == "total":
            return [self.exchanges.total(key, bucket.device, kind.dtype)] * run.calls
        if role == "constant":
            constant = bucket.program.graph.constants[key].to(bucket.device, kind.dtype)
            return [constant.contiguous()] * run.calls
        if role == "noise":
            pieces = self._noise(launch, node)
        elif role == "state":
            pieces = self._state[bucket, bucket.program.stored_name[key]]
        elif bucket.packed:
            tensors = self._own(run, source)
            alike = role == "param" or set(map(_dtype, tensors)) == {bucket.leaf.dtype}
            pieces, views = bucket.scratch(source, kind, bucket.leaf.dtype if alike else kind.dtype)
            pack = functools.partial(_torch.copy_all, views[run.start : run.stop], tensors)
            if bucket.lead(kind):  # some leaves of such a pack are copied again, just below
                pack()
            else:  # the kernel then finds the pack in the cache
                launch.before.append(pack)
        else:
            return bucket.join(self._own(run, source), kind)
        pieces = bucket.section(pieces, kind, run.start, run.stop)
        return [pieces[0].contiguous()] if bucket.packed else pieces

    def _own(self, run: Run, source: Source) -> list[Tensor]:
        """This process's parts of the run's tensors."""
        tensors = run.bucket.pick(self.inputs.tensors[source])[run.start : run.stop]
        return list(map(local, tensors) if run.bucket.leaf.sharding else tensors)

    def _noise(self, launch: Launch, node: Node) -> Pieces:
        """Noise that one stage uses is drawn just before it, into memory that buckets share."""
        if _torch.in_vmap():
            raise ConfigurationError(
                "oc.gaussian under vmap would give every batch entry the same noise. Use workers=."
            )
        run, kind, number = launch.run, spec_of(node), source_of(node)[1]
        bucket, (like,) = run.bucket, run.bucket.templates(kind)
        uses = sum(node in kernel.stage.inputs for kernel in bucket.kernels)
        shared = uses == 1 and self.mode != Mode.DIFFERENTIABLE and not bucket.packed
        if shared:
            key = (number, kind.dtype, bucket.device)
            if key not in self.plan.scratch:
                most = max(b.elements[-1] for b in self.plan.buckets) * (bucket.workers or 1)
                self.plan.scratch[key] = allocate([most], kind.dtype, bucket.device)
            shared = like.numel() <= len(self.plan.scratch[key])
        if shared:
            pieces = [self.plan.scratch[key][: like.numel()].view(like.shape)]
        else:
            pieces = bucket.new(kind, kind.dtype)
        fill = functools.partial(
            draw, pieces, run, kind, number, self.plan, self.options, self.machine
        )
        if shared:
            launch.before.append(fill)
        else:
            fill()
        return pieces

    def _add_destinations(self, launch: Launch) -> None:
        run, bucket, operands = launch.run, launch.run.bucket, launch.operands
        program = bucket.program
        for name, at in zip(
            [*program.tensor_writes, None], launch.kernel.destinations, strict=False
        ):
            kind = program.graph.leaf_spec if name is None else program.slots[name].spec
            if name is None and self.mode == Mode.IN_PLACE:
                self._return_params(launch, operands[at], kind)
                continue
            place = bucket.section(self._destination(run, name, kind), kind, run.start, run.stop)
            is_strided = not place[0].is_contiguous()  # some leaves of a pack, for every worker
            if at == len(operands):
                operands.append([place[0].contiguous()] if is_strided else place)
            if is_strided:
                launch.after.append(functools.partial(place[0].copy_, operands[at][0]))
        if program.rounds:
            operands.append([run.seed] * run.calls)

    def _destination(self, run: Run, name: str | None, kind: Spec) -> Pieces:
        bucket = run.bucket
        if name is not None and not self._is_replaced(bucket, name):
            return self._state[bucket, name]
        if (bucket, name) not in self._fresh:
            old = None if name is None else self._state[bucket, name]
            fresh = bucket.new(kind, bucket.leaf.dtype if old is None else old[0].dtype)
            if old is not None and run.stop - run.start < len(bucket.leaves):
                _torch.copy_all(fresh, old)  # leaves without a gradient keep their state
            self._fresh[bucket, name] = fresh
        return self._fresh[bucket, name]

    def _return_params(self, launch: Launch, pieces: Pieces, kind: Spec) -> None:
        """Copy back the parameters that the kernel did not get where they lie."""
        run, bucket, params = launch.run, launch.run.bucket, self._own(launch.run, PARAM)
        if bucket.packed:
            views = bucket.scratch(PARAM, kind, bucket.leaf.dtype)[1][run.start : run.stop]
            launch.after.append(functools.partial(_torch.copy_all, params, views))
        elif not all(map(operator.is_, params, pieces)):
            for param, view in zip(params, bucket.split(pieces, kind), strict=True):
                if param.data_ptr() != view.data_ptr():
                    launch.after.append(functools.partial(param.copy_, view))

    def _commit(self, launches: Sequence[Launch]) -> list[Any]:
        memory, grads = self.memory, self.inputs.tensors[GRAD]
        updates: list[Any] = [None] * len(grads)
        for launch in launches:
            run, bucket, program = launch.run, launch.run.bucket, launch.run.bucket.program
            indices = run.indices
            names, values = ["step", *program.host_writes], [run.numbers[0] + 1, *run.written]
            for column, value in zip(names, values, strict=True):
                memory.put(column, indices, [value] * len(indices))
            for name, (result,) in zip(
                [*program.tensor_writes, None], launch.results, strict=False
            ):
                kind = program.graph.leaf_spec if name is None else program.slots[name].spec
                shape = bucket.templates(kind)[0].shape
                self._fresh[bucket, name] = [result.contiguous().view(shape)]
        for (bucket, name), pieces in self._fresh.items():
            if name is not None:
                memory.settle(bucket, name, pieces, cache=self.mode != Mode.DIFFERENTIABLE)
                continue
            kind = bucket.program.graph.leaf_spec
            views = wrapped(bucket, bucket.split(pieces, kind), kind)
            for index, view in zip(bucket.indices, views, strict=True):
                updates[index] = None if grads[index] is None else view
        for index in self.plan.empty:
            leaf = self.plan.leaves.items[index]
            if grads[index] is not None and leaf is not None:
                memory.put("step", [index], [memory.columns["step"][index] + 1])
                grad = grads[index] if self.options.workers is None else grads[index][0]
                updates[index] = torch.zeros_like(grad, dtype=leaf.dtype)
        return updates
