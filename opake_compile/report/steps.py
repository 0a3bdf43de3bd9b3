"""The kinds of step that a schedule takes, when its rules test the step."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import numpy as np

from opake_compile.compiler.program import Program
from opake_compile.graph.sources import STEP, Size, Source
from opake_compile.runtime.bucket import Bucket
from opake_compile.runtime.hyperparameters import Hyperparameters

LAST_STEP = 1_000_000
_EARLY = 4096

_Test = tuple[Program, tuple[tuple[Source, float], ...]]
"""A branch, with the hyper-parameters and sizes that its tests read."""


class StepKind(NamedTuple):
    """Steps at which every leaf takes the same branch as at the others.

    Attributes:
        active: For each bucket that has work, the places in it of the leaves that step.
        steps: The first ones.
    """

    active: dict[Bucket, set[int]]
    steps: list[int]


def _passes(test: _Test, steps: np.ndarray) -> np.ndarray:
    program, numbers = test
    found = program.tests({STEP: steps.astype(float), **dict(numbers)})
    answers = map(operator.eq, found, program.answers)
    return functools.reduce(np.logical_and, answers, np.ones(len(steps), bool))


def kinds_of_step(buckets: list[Bucket], hypers: Hyperparameters) -> list[StepKind]:
    """The most frequent comes first. Every leaf is taken to have a gradient at every step."""
    members: dict[_Test, list[tuple[Bucket, int]]] = {}
    for bucket in buckets:
        sources = bucket.program.tests.sources - {STEP}
        for i, leaf in enumerate(bucket.leaves):
            numbers = [
                leaf.shape[s.axis] if isinstance(s, Size) else hypers.readable[s][leaf.group]
                for s in sources
            ]
            test = bucket.program, tuple(zip(sources, map(float, numbers), strict=True))
            members.setdefault(test, []).append((bucket, i))

    steps = early = np.arange(1, _EARLY + 1)
    for test in members:
        if not _passes(test, early).any():
            late = np.arange(_EARLY + 1, LAST_STEP + 1)
            steps = np.union1d(steps, late[_passes(test, late)][:8])
    passed = np.array([_passes(test, steps) for test in members]).reshape(-1, len(steps))
    alike: dict[bytes, list[int]] = {}
    for step, column in zip(steps.tolist(), passed.T, strict=True):
        alike.setdefault(column.tobytes(), []).append(step)

    kinds = []
    for answers, own in sorted(alike.items(), key=lambda item: -len(item[1])):
        kinds.append(kind := StepKind({}, own[:4]))
        for is_taken, places in zip(answers, members.values(), strict=True):
            for bucket, i in places if is_taken else ():
                kind.active.setdefault(bucket, set()).add(i)
    return kinds
