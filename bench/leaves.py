"""Leaves that differ from each other: in step count, σ or parameter group."""

from __future__ import annotations

import functools

import opake.types
import torch

import opake_compile as oc
from bench.contenders import CORRECTED, FUSED, Step, fused, in_place
from bench.harness import SIGMA, Job, Params


def _drifted(opt: oc.Transformation, params: Params) -> Step:
    """After 50 steps in which half of the leaves had a gradient. No step has the last's tensors."""
    optimizer = oc.compile(opt, params)
    turns = [{name: param.grad.clone() for name, param in params.items()} for _ in range(2)]
    for _ in range(50):
        some = {name: grad if torch.rand(()) < 0.5 else None for name, grad in turns[0].items()}
        optimizer.step(grads=some, noise_stddev=SIGMA)

    def step() -> None:
        turns.reverse()
        optimizer.step(grads=turns[0], noise_stddev=SIGMA)

    return step


def run(job: Job) -> None:
    """Corrected AdamW with drifted counts beside fused, and the others beside the plain step."""
    params, opt = job.parameters(), oc.optimizers.adamw(**CORRECTED)
    job.race({FUSED: fused(params).step, "counts drifted apart": _drifted(opt, params)})
    groups = [{"params": [p], "lr": 1e-3 / (1 + at)} for at, p in enumerate(params.values())]
    seconds = job.timed(lambda: in_place(opt, [dict(group) for group in groups])[0]())
    job.report(f"{len(groups)} groups", f"{seconds:9.2f} s to set up and step", seconds=seconds)
    sigma = opake.types.PerGroup(
        {(name,): name for name in params},
        {name: SIGMA * (1 + at / 1000) for at, name in enumerate(params)},
    )
    job.race(
        {
            "plain": in_place(opt, params)[0],
            "a σ for each leaf": functools.partial(
                oc.compile(opt, params).step, noise_stddev=sigma
            ),
            "a group for each leaf": in_place(opt, groups)[0],
        }
    )
