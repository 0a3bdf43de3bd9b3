"""A plan: the one source of a run's noise, sampling and accounting."""

from __future__ import annotations

import dataclasses
import functools
import math
import textwrap
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from opake_compile.errors import ConfigurationError
from opake_compile.privacy import accounting, checks
from opake_compile.privacy.mechanisms import INDEPENDENT, Mechanism, Sampling

KEYED, NOT_FINITE = "key", "not finite"
FLAWS = {
    KEYED: "key= makes the noise and the batches replay, so this run is not private.",
    NOT_FINITE: "A gradient had a NaN or an infinity, which no noise hides, so this run is not "
    "private.",
}


@dataclass(frozen=True)
class Plan:
    """What `oc.privacy.plan` gives, and a rule's `privacy=` takes. `print` it for the guarantee."""

    records: int
    batch_size: int
    steps: int
    delta: float
    noise_multiplier: float
    noise: Mechanism = INDEPENDENT
    ranks: dist.ProcessGroup | None = None
    # The ε that the multiplier was found from, and what a run or its checkpoint adds to a plan.
    _target: float | None = field(default=None, compare=False, repr=False)
    _sampling: Sampling | None = field(default=None, compare=False, repr=False)
    _flaw: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("records", "batch_size", "steps"):
            vars(self)[name] = checks.count(name, getattr(self, name))
        for name in ("delta", "noise_multiplier"):
            vars(self)[name] = checks.positive(name, getattr(self, name))
        if not accounting.SMALLEST_DELTA <= self.delta < 1:
            raise ConfigurationError(
                f"delta must be at least {accounting.SMALLEST_DELTA:g} and below 1; got "
                f"{self.delta}. Choose it well below 1 / records."
            )
        if self.batch_size > self.records:
            raise ConfigurationError(
                f"batch_size must be at most the {self.records} records; got {self.batch_size}."
            )
        if not isinstance(self.noise, Mechanism):
            raise ConfigurationError(
                "noise must be None, oc.privacy.banded(bands) or oc.privacy.lambda_cgd(decay); "
                f"got {self.noise!r}."
            )
        if self.ranks is not None and not isinstance(self.ranks, dist.ProcessGroup):
            raise ConfigurationError(
                "ranks must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD; got {self.ranks!r}."
            )
        least = 10 * accounting.ROUNDING * self.noise.releases(self.sampling, self.steps).times
        if self.delta < least:
            raise ConfigurationError(
                f"Over {self.steps:,} steps, delta must be at least {least:.2g}, or the "
                f"accountant's rounding would matter; got {self.delta}."
            )

    def __deepcopy__(self, memo: Any) -> Plan:
        return self  # it never changes, and may hold a process group

    @property
    def sampling(self) -> Sampling:
        """How the batches are drawn."""
        return self._sampling or self.noise.sampling(self.records, self.batch_size)

    @functools.cached_property
    def stddevs(self) -> list[float]:
        """Each step's σ, for a `max_norm` of 1."""
        return [self.noise_multiplier * norm for norm in self.noise.stddevs(self.steps)]

    def epsilon(self, steps: int | None = None) -> float:
        """ε at the plan's δ after `steps` steps or all, if the batches are drawn as it says."""
        steps = self.steps if steps is None else checks.count("steps", steps, least=0)
        if steps > self.steps:
            raise ConfigurationError(f"steps must be at most the plan's {self.steps}; got {steps}.")
        # The grid for fewer steps may be coarser, and give more than all steps spend.
        series = (self.noise.releases(self.sampling, count) for count in {steps, self.steps})
        return min(
            accounting.epsilon(releases, self.noise_multiplier, self.delta) for releases in series
        )

    def describe(self, size: str | None = None) -> str:
        """The guarantee in words, with the `size` of the noise's memory if that is known."""
        kept, epsilon = self.noise.form.kept, self.epsilon()
        memory = f"{kept} {'copy' if kept == 1 else 'copies'} of the trained parameters"
        memory += f" ({size})" if size else ""
        shown = math.ceil(epsilon * 1000) / 1000 if math.isfinite(epsilon) else epsilon
        sentences = [
            *([FLAWS[self._flaw], "Without that, its plan would give"] if self._flaw else []),
            f"ε = {shown:g} at δ = {self.delta:g} after {self.steps:,} steps, for data sets that "
            "differ by one record added or removed.",
            f"The number of records ({self.records:,}) and the expected batch size "
            f"({self.batch_size:,}) count as public.",
            f"It adds {self.noise}, with multiplier {self.noise_multiplier:.4g}, which takes "
            f"{memory if kept else 'no memory'}.",
            f"It assumes that {self.sampling};",
            "that one record moves the gradients' sum by at most the stated "
            "bound, so the loss is a plain sum or mean of per-record terms (no class-weighted "
            "mean, and no mean over a whole batch's tokens);",
            "and that there is one run, which never goes back to an earlier step.",
        ]
        if self.noise.form.correlated:
            sentences.append("The optimizer's checkpoints are as secret as the data.")
        return " ".join(sentences)

    def __str__(self) -> str:
        return textwrap.fill(self.describe(), 100)


def plan(
    *,
    records: int,
    batch_size: int,
    steps: int,
    delta: float,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    noise: Mechanism | None = None,
    ranks: dist.ProcessGroup | None = None,
) -> Plan:
    """Plan a private run, for a rule's `privacy=`.

    Args:
        records: The size of the data set.
        batch_size: The expected size of a batch, over all ranks.
        steps: The most steps that the run may take.
        epsilon: What all steps together may spend at `delta`. The multiplier is found from it.
        noise_multiplier: The noise, in units of a step's `max_norm`, in place of `epsilon`.
        noise: `banded(...)`, `lambda_cgd(...)`, or `None` for independent noise.
        ranks: The process group that shares the run. A job of several ranks must give one.
    """
    if (epsilon is None) == (noise_multiplier is None):
        found = "neither" if epsilon is None else "both"
        raise ConfigurationError(f"Give one of epsilon= and noise_multiplier=; got {found}.")
    multiplier = 1.0 if noise_multiplier is None else noise_multiplier
    noise = INDEPENDENT if noise is None else noise
    result = Plan(records, batch_size, steps, delta, multiplier, noise, ranks)
    if result.delta * result.records >= 10:
        warnings.warn(
            f"δ = {result.delta:g} is far above 1 / records, and would allow for publishing "
            f"{result.delta * result.records:,.0f} records whole. Choose it well below that.",
            stacklevel=2,
        )
    if epsilon is None:
        return result
    releases = noise.releases(result.sampling, result.steps)
    target = checks.positive("epsilon", epsilon)
    multiplier = accounting.noise_multiplier(releases, target, result.delta)
    return dataclasses.replace(result, noise_multiplier=multiplier, _target=target)
