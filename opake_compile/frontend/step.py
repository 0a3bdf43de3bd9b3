"""What an optimizer does between finding a step's tensors and handing them to the runtime."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opake_compile import _torch
from opake_compile.compiler.kernels import Mode
from opake_compile.errors import ConfigurationError
from opake_compile.frontend import gradients, private, torchopt_bases
from opake_compile.frontend.trees import Path, Tree
from opake_compile.graph.sources import GRAD, PARAM, Source
from opake_compile.passes.paired_stream import SQUARES
from opake_compile.runtime.engine import Engine
from opake_compile.runtime.hyperparameters import Group
from opake_compile.runtime.inputs import Inputs
from opake_compile.runtime.leaves import Leaves
from opake_compile.runtime.schedule import Schedule
from opake_compile.runtime.state import StateColumns


class Request(NamedTuple):
    """A step as an optimizer has found it. Lists have an entry for each leaf.

    Attributes:
        streams: The gradients and their squares as lists, and σ as it was given.
        paths: Where each leaf's gradient was, by which a σ for each leaf is looked up.
        step: The number of steps before this one.
        paired: Whether any of them brought a paired stream.
        inner: The states of bases from other libraries, which take trees of the shape of `tree`.
        privacy: The run and the gradients' bound, if there is a plan.
    """

    leaves: Leaves
    streams: gradients.Streams
    paths: Sequence[Path]
    params: list[Tensor | None] | None
    groups: Sequence[Group]
    state: StateColumns
    step: int
    paired: bool
    inner: dict[str, object]
    tree: Tree
    privacy: private.Sensitivity | None = None


@dataclass
class Prepared:
    """A step that has been checked and planned. `paired` and `inner` are as they will be after."""

    schedule: Schedule
    inputs: Inputs
    paired: bool
    inner: dict[str, object]
    privacy: private.Step | None

    def take(self, engine: Engine, commit: Callable[[], None] | None = None) -> list[Tensor | None]:
        """Take the step, and give the updates. `commit` runs after the last write."""
        if self.privacy is None:
            return engine.step(self.schedule, self.inputs, commit)
        counted = functools.partial(self.privacy.commit, commit)
        return engine.step(self.schedule, self.inputs, counted, self.privacy.begin)


def prepare(
    engine: Engine,
    request: Request,
    mode: Mode,
    read_state: Callable[[Schedule], None] | None = None,
) -> Prepared:
    """Check a step's inputs and find its schedule. `read_state` then fills in its state."""
    leaves, streams, options = request.leaves, request.streams, engine.config.options
    if (sensitivity := request.privacy) is not None:
        counts, skips = request.state.columns["step"], bool(options["skip_nonfinite"])
        grads = private.completed(sensitivity, request.step, leaves, streams.grads, counts, skips)
        streams, engine.noise = streams._replace(grads=grads), sensitivity.ledger.form
    tensors: dict[Source, list[Tensor | None]] = {
        GRAD: leaves.checked(GRAD, "gradient", streams.grads, options)
    }
    if request.params is not None:
        tensors[PARAM] = request.params
    if streams.squares is not None:
        for name, grad, square in zip(leaves.names, streams.grads, streams.squares, strict=True):
            if grad is not None and square is None:
                raise ConfigurationError(f"{name!r} has a gradient, but no squared gradient.")
        tensors[SQUARES] = leaves.checked(SQUARES, "squared gradient", streams.squares, options)
    sigma = gradients.sigmas(streams.sigma, request.paths, streams.grads)
    hypers = engine.resolve(request.groups, request.step)
    inputs = Inputs(tensors, sigma, hypers, request.state, request.step)
    if streams.squares is not None or request.paired:
        inputs.past_streams = frozenset([SQUARES])
        inputs.streams = inputs.past_streams.intersection(tensors)
    if mode != Mode.IN_PLACE and _is_differentiated(inputs):
        mode = Mode.DIFFERENTIABLE
    privacy = sensitivity and private.prepare(sensitivity, leaves, inputs, mode)
    schedule, inner = engine.schedule(leaves, inputs, mode), request.inner
    if request.step == 0 and sensitivity is None:
        gradients.warn_about_sigma(schedule.programs, streams)
    if read_state is not None:
        read_state(schedule)
    if schedule.has_bases:
        with torch.set_grad_enabled(mode == Mode.DIFFERENTIABLE):
            inner = torchopt_bases.run_bases(schedule, inputs, inner, request.tree, options)
    return Prepared(schedule, inputs, request.paired or SQUARES in tensors, inner, privacy)


def _is_differentiated(inputs: Inputs) -> bool:
    """Parameters do not count: every `nn.Parameter` requires grad, and few want it followed."""
    if _torch.in_function_transform():
        return True
    values = itertools.chain(
        inputs.tensors[GRAD],
        inputs.tensors.get(SQUARES, ()),
        inputs.sigma if isinstance(inputs.sigma, list) else [inputs.sigma],
        *inputs.hypers.numbers.values(),
        *(column for name, column in inputs.state.columns.items() if name != "step"),
    )
    return torch.is_grad_enabled() and any(
        type(value) is not float and isinstance(value, Tensor) and value.requires_grad
        for value in values
    )
