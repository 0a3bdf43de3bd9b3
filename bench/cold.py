"""The first step with an empty cache and a warm one, in a new process each time."""

from __future__ import annotations

import logging.handlers
import os
import subprocess
import sys
import tempfile
import time

import torch

import opake_compile as oc
from bench.harness import Job


def _first_step(leaves: int, device: str) -> tuple[float, int]:
    """Seconds, and the compiles that changing numbers then cause. No leaves: a trivial function."""
    params = [torch.ones(8 + at % 50, 16 << at % 8, device=device) for at in range(leaves or 1)]
    start = time.perf_counter()
    if not leaves:
        torch.compile(lambda x: x + 1)(params[0])
        return time.perf_counter() - start, 0
    optimizer = oc.compile(oc.optimizers.adamw(noise_bias_correction=True), params)
    grads = [param.clone() for param in params]
    optimizer.step(grads=grads, noise_stddev=1.0)
    seconds = time.perf_counter() - start
    log, compiles = logging.getLogger("opake_compile"), logging.handlers.BufferingHandler(10**6)
    log.setLevel(logging.INFO)
    log.addHandler(compiles)
    for step in range(1, 20):
        optimizer.param_groups[0].update(lr=1e-3 / step, betas=(0.9 / step, 0.99 / step))
        optimizer.step(grads=grads, noise_stddev=1.0 / step)
    return seconds, len(compiles.buffer)


def run(job: Job) -> None:
    """The first step with an empty cache and with a warm one, beside a trivial `torch.compile`."""
    for leaves in (0, 20, 2000):
        name = f"adamw, {leaves} leaves" if leaves else "torch.compile(lambda x: x + 1)"
        with tempfile.TemporaryDirectory() as cache:
            # Inductor keeps its precompiled header under TMPDIR, whatever its cache is.
            env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
            command = [sys.executable, "-m", "bench.cold", str(leaves), str(job.device)]
            for kind in ("cold", "warm"):
                seconds, compiles = subprocess.check_output(command, env=env, text=True).split()
                text = (
                    f"{float(seconds):9.2f} s, then {compiles} compiles as lr, betas and σ change"
                )
                job.report(f"{name}, {kind}", text, seconds=float(seconds), compiles=int(compiles))


if __name__ == "__main__":
    print(*_first_step(int(sys.argv[1]), sys.argv[2]))
