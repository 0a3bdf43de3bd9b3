"""A private run's record of its steps, batches and keys."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import secrets
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from opake_compile.errors import CheckpointError, ConfigurationError
from opake_compile.graph import spec
from opake_compile.privacy import sampling
from opake_compile.privacy.plans import Plan

OPTIMIZERS, CALLERS = "the optimizer's", "the caller's"


class Release(NamedTuple):
    """What one step's kernels need: a key for each stream, the numbers, and the noise's σ."""

    keys: dict[str, bytes]
    numbers: dict[str, float]
    sigma: float


@dataclass(frozen=True)
class Entries:
    """What a checkpoint keeps of a run.

    Attributes:
        run: Names the run, and is the key of its groups. The guarantee holds if it is known.
        batches: Whose they are, from the first step on.
        last_key: The key of the last step's noise, if the next step draws that again.
        names: A digest of the leaves' names, on which that noise depends too.
    """

    run: str
    steps: int = 0
    batches: str = ""
    last_key: str = dataclasses.field(default="", repr=False)
    names: str = ""


def _derived(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(["opake_compile.privacy", *parts]).encode()).digest()


def _terms(plan: Plan) -> dict[str, Any]:
    """All of a plan that the guarantee depends on. A run may resume on other ranks."""
    names = ("records", "batch_size", "steps", "delta", "noise_multiplier")
    return {name: getattr(plan, name) for name in names} | {"noise": repr(plan.noise)}


class Ledger:
    """Hands out each step's batch and keys once, and refuses whatever the plan does not cover.

    A batch is a function of its step and of a secret that is never saved. Asking again gives the
    same batch, so that nobody can redraw one that they dislike, and a resumed run draws afresh.
    """

    def __init__(self, plan: Plan, key: int | None) -> None:
        self.plan, self._key = plan, None if key is None else int(key)
        if key is not None:
            warnings.warn(
                "key= makes the noise and the batches replay, so this run is not private. Leave "
                "it out, except in tests.",
                stacklevel=4,
            )
        self._check_job()
        offers = self._exchange("plans", _terms(plan), self._new_key("run") + self._new_key("draw"))
        self.entries = Entries(offers[:32].hex())
        self._secret, self._forks = offers[32:], 0
        self._groups: list[sampling.Indices] = []
        self._reader = object()
        self._in_hand = self._writing = False

    def __deepcopy__(self, memo: Any) -> Ledger:
        return self  # so that of an optimizer and its copy, only one can go on

    def __reduce__(self) -> Any:
        return _unpickled, (self.plan, self._key, self.save(self.steps))

    def _new_key(self, *purpose: object) -> bytes:
        return secrets.token_bytes(32) if self._key is None else _derived(self._key, *purpose)

    def _check_job(self) -> None:
        if self.plan.ranks is None and dist.is_initialized() and dist.get_world_size() > 1:
            raise ConfigurationError(
                f"This job has {dist.get_world_size()} ranks, and the plan does not say which of "
                "them share the run. Pass ranks=torch.distributed.group.WORLD, or a smaller "
                "group. For make_private, wrap the model in DistributedDataParallel."
            )

    def _exchange(self, what: str, shared: dict[str, Any], offer: bytes) -> bytes:
        """The first rank's offer, if all ranks agree on what they must share."""
        group = self.plan.ranks
        if group is None:
            return offer
        everyones: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(everyones, (shared, offer), group)
        for name, value in shared.items():
            if any(theirs.get(name) != value for theirs, _ in everyones):
                advice = "Sum the gradients over the ranks first, or the same noise would cancel."
                raise ConfigurationError(
                    f"The ranks' {what} differ in their {name}. "
                    + (advice if name == "gradients" else "Every rank must give the same.")
                )
        return bytes(everyones[0][1])

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        return self.entries.steps

    def epsilon(self) -> float:
        """The ε that the steps so far have spent."""
        if self.entries.batches == CALLERS:
            raise ConfigurationError(
                "This run's batches did not come from batches(), so its ε is unknown. "
                f"plan.epsilon(steps={self.steps}) gives the ε that holds if {self.plan.sampling}. "
                "A shuffled loader does not do that."
            )
        return self.plan.epsilon(self.steps + self._writing)

    def batch(self, step: int) -> Tensor:
        """This rank's part of a step's batch."""
        groups, rate = self.plan.sampling
        if not self._groups:
            key = _derived(self.entries.run, "groups")
            self._groups = sampling.split(key, self.plan.records, groups)
        key = _derived(self._secret.hex(), step)
        indices = sampling.poisson(key, self._groups[step % groups], rate)
        if (group := self.plan.ranks) is not None:
            indices = indices[dist.get_rank(group) :: dist.get_world_size(group)].copy()
        return torch.from_numpy(indices)

    def seed(self, step: int, *purpose: object) -> int:
        """A secret 63-bit seed for a step's other draws, the same on every rank."""
        key = _derived(self._secret.hex(), "seed", step, *map(repr, purpose))
        return int.from_bytes(key[:8], "little") >> 1

    def new_reader(self) -> object:
        """A token for an iterator over the batches, which voids any earlier one."""
        if self.entries.batches == CALLERS:
            raise ConfigurationError(
                "This run's first step took a batch of your own, so it has none to give. To use "
                "batches(), draw from it before the first step."
            )
        self._reader, self._in_hand = object(), False
        return self._reader

    def check_reader(self, reader: object) -> None:
        """Raise if an iterator is void."""
        if reader is not self._reader:
            raise ConfigurationError(
                "This iterator over the batches is void: a newer one was made, or a checkpoint "
                "was loaded. Iterate afresh."
            )

    def hand_over(self) -> None:
        """Note that the caller holds the next step's batch."""
        self._in_hand = True

    def batches(self) -> Iterator[Tensor]:
        """The batches that are left, one for each step."""
        return self._batches(self.new_reader())

    def _batches(self, reader: object) -> Iterator[Tensor]:
        while True:
            self.check_reader(reader)
            if self._in_hand:
                raise ConfigurationError(
                    f"Batch {self.steps} was drawn and never stepped. Each batch takes one step, "
                    "an empty one too, before the next is drawn."
                )
            if self.steps == self.plan.steps:
                return
            self.hand_over()
            yield self.batch(self.steps)

    def _check_current(self, step: int) -> None:
        if self._writing:
            raise ConfigurationError(
                f"Step {self.steps} was interrupted, and may have changed some parameters. It "
                "cannot be saved or taken again. Resume a new optimizer from a checkpoint."
            )
        if step != self.steps:
            raise ConfigurationError(
                f"This state is at step {step}, but its run is at step {self.steps}. A private "
                "state is used once, since ε covers one run with no branches. Go on with the "
                "newest."
            )

    def check_step(self, step: int) -> None:
        """Raise unless an optimizer that has taken `step` steps may take another."""
        self._check_current(step)
        if step >= self.plan.steps:
            raise ConfigurationError(
                f"The plan's {self.plan.steps} steps are taken, and another would spend more than "
                "its ε. Plan for more steps from the start."
            )

    def release(self, max_norm: float, names: str, gradients: str) -> Release:
        """The noise of the next step. Nothing counts until `begin`.

        Args:
            names: A digest of the trained leaves' names.
            gradients: A digest of gradients that must be the same on every rank.
        """
        self._check_job()
        entries, noise, step = self.entries, self.plan.noise, self.steps
        if entries.batches == OPTIMIZERS and not self._in_hand:
            raise ConfigurationError(
                f"Step {step} has no batch: each step must use a new one from batches(). A batch "
                "that is stepped twice would spend more than the plan's ε."
            )
        if entries.last_key and entries.names != names:
            raise ConfigurationError(
                "The trained parameters have other names than at the last step, so its noise "
                "cannot be drawn again. Resume with the same names."
            )
        shared = {
            "checkpoint": (entries.run, step, entries.last_key),
            "source of batches": self._in_hand,
            "draws, after unequal numbers of loads": _derived(self._secret.hex(), "digest"),
            "max_norm": max_norm,
            "parameters' names": names,
            "gradients": gradients,
        }
        keys = {spec.FRESH: self._exchange("steps", shared, self._new_key("noise", step))}
        if noise.form.redrawn:
            keys[spec.REDRAWN] = bytes.fromhex(entries.last_key) or bytes(32)
        numbers = dict(zip(noise.form.weights, noise.weights(step), strict=True))
        numbers[spec.SCALE] = self.plan.noise_multiplier * max_norm
        return Release(keys, numbers, self.plan.stddevs[step] * max_norm)

    def begin(self) -> None:
        """Note that the step's writes start."""
        self._writing = True

    def commit(self, release: Release, names: str) -> None:
        """Count the step."""
        batches = self.entries.batches or (OPTIMIZERS if self._in_hand else CALLERS)
        last = (release.keys[spec.FRESH].hex(), names) if self.plan.noise.form.redrawn else ("", "")
        self.entries = Entries(self.entries.run, self.steps + 1, batches, *last)
        self._in_hand = self._writing = False

    def save(self, step: int) -> str:
        """The run as JSON. Being one string, it passes through any checkpoint's format whole."""
        self._check_current(step)
        return json.dumps({"plan": _terms(self.plan), **dataclasses.asdict(self.entries)})

    def read(self, saved: object, step: int) -> Entries:
        """The entries of a checkpoint at `step`, if this run may go on from them."""
        try:
            found = json.loads(saved)  # type: ignore[arg-type]
            terms, entries = dict(found.pop("plan")), Entries(**found)
            key_size = len(bytes.fromhex(entries.last_key))
        except (TypeError, ValueError, KeyError, AttributeError):
            raise CheckpointError("The checkpoint's privacy state is damaged.") from None
        for name, ours in _terms(self.plan).items():
            if terms.get(name) != ours:
                raise CheckpointError(
                    f"The checkpoint is of another plan: its {name} is {terms.get(name)}, and "
                    f"this one's is {ours}. Resume with the plan that the run began with."
                )
        if (
            type(entries.steps) is not int
            or entries.steps != step
            or entries.batches not in ((OPTIMIZERS, CALLERS) if step else ("",))
            or key_size != (32 if step and self.plan.noise.form.redrawn else 0)
        ):
            raise CheckpointError(
                f"The checkpoint is damaged: its privacy state is not that of its step, {step}."
            )
        taken = self.steps + self._writing
        if taken and (entries.steps < taken or entries.run != self.entries.run):
            whose = "this run" if entries.run == self.entries.run else "another run"
            raise CheckpointError(
                f"This optimizer has taken {taken} steps, and the checkpoint is of {whose} at "
                f"step {entries.steps}. ε covers one run that never goes back. Load it into a new "
                "optimizer; whatever was published of the steps that are dropped costs extra."
            )
        return entries

    def restore(self, entries: Entries) -> None:
        """Go on from what `read` gave."""
        self.entries, self._groups, self._reader = entries, [], object()
        self._in_hand = self._writing = False

    def fork(self, entries: Entries) -> Ledger:
        """A ledger that goes on from what `read` gave, with draws of its own."""
        other = object.__new__(Ledger)
        vars(other).update(vars(self), _forks=0)
        self._forks += 1
        if self._key is None:
            other._secret = _derived(self._secret.hex(), "fork", self._forks)
        other.restore(entries)
        return other


def _unpickled(plan: Plan, key: int | None, saved: str) -> Ledger:
    ledger = Ledger(plan, key)
    ledger.restore(ledger.read(saved, json.loads(saved)["steps"]))
    return ledger
