"""The private step: noise and corrected AdamW in one sweep."""

from __future__ import annotations

import functools
import importlib
from typing import Any
from unittest import mock

import opake.optimizers
import opake.random
import opake.types
import torchopt

import opake_compile as oc
from bench.contenders import CORRECTED, FUSED, Step, fused, gradients, memory
from bench.harness import SIGMA, Job, Params, must_move

_STEPS = 10_000


def _rule(noise: Any) -> oc.Transformation:
    plan = oc.privacy.plan(
        records=10**6, batch_size=100, steps=_STEPS, delta=1e-6, noise_multiplier=1.0, noise=noise
    )
    return oc.optimizers.adamw(**CORRECTED, privacy=plan)


def _ours(noise: Any, params: Params) -> Step:
    step = oc.compile(_rule(noise), params).step
    return functools.partial(step, grads=gradients(params), max_norm=SIGMA)


def _opakes(bands: int, params: Params) -> Step:
    """Opake's noise, and then its optimizer."""
    from opake.dpftrl.noise import bsr_strategy, mf_gaussian_noise
    from opake.dpsgd.noise import gaussian_noise

    grads, key = gradients(params), opake.random.key(0)
    if bands == 1:
        noise, noise_state = gaussian_noise(noise_multiplier=1.0, key=key)
    else:
        strategy = bsr_strategy(bandwidth=bands, alpha=1.0, beta=0.0)
        noise, noise_state = mf_gaussian_noise(
            grads, strategy, n_steps=_STEPS, min_sep=bands, noise_multiplier=1.0, key=key
        )
    opt = opake.optimizers.adamw(**CORRECTED)
    state = opt.init(params)

    def step() -> None:
        nonlocal state, noise_state
        noised, noise_state = noise(opake.types.ClippedPytree(grads, SIGMA), noise_state)
        updates, state = opt.update(noised, state, params=params, inplace=False)
        torchopt.apply_updates(params, updates)

    return step


def run(job: Job) -> None:
    """Independent noise, λ-CGD and BLT, beside fused AdamW with none."""
    params = job.parameters()
    steps = {
        FUSED: fused(params).step,
        "independent noise": _ours(None, params),
        "λ-CGD": _ours(oc.privacy.lambda_cgd(0.9), params),
        "BLT, 2 buffers": _ours(oc.privacy.blt(2), params),
    }
    job.race(steps)
    memory(job, "independent noise", _rule(None), params, max_norm=SIGMA)
    if "opake" in job.peers:
        job.race({"independent noise": steps["independent noise"], "opake": _opakes(1, params)})


def run_grid(job: Job) -> None:
    """What rounding to the grid costs, beside the same step compiled without it."""
    params = job.parameters()
    module = importlib.import_module("opake_compile.passes.private_noise")
    with mock.patch.object(module, "_to_midpoint", side_effect=lambda x, _: x) as unrounded:
        without = _ours(None, params)
        without()
    unrounded.assert_called()
    job.race({"without the grid": without, "with it": _ours(None, params)})


def run_bands(job: Job) -> None:
    """Banded noise. A step reads `bands − 1` copies of the model more, and writes one."""
    params = job.parameters()
    yardstick, copy = fused(params), sum(param.nbytes for param in params.values())
    for bands in (4, 16):
        name, noise = f"{bands} bands", oc.privacy.banded(bands)
        steps = {FUSED: yardstick.step, name: _ours(noise, params)}
        moved = {FUSED: (plain := must_move(params, yardstick)), name: plain + bands * copy}
        per_byte = job.race(steps, moved)[name] * plain / moved[name]
        job.report(f"{name}: summary", f"×{per_byte:.2f} per byte", per_byte=per_byte)
        del steps
        memory(job, name, _rule(noise), params, max_norm=SIGMA)
        if "opake" in job.peers:  # on its own, since the memory would not hold both histories
            job.race({FUSED: yardstick.step, f"opake, {name}": _opakes(bands, params)})
