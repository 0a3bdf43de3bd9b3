"""Timing contenders in turn, and the models that they run on."""

from __future__ import annotations

import ctypes
import gc
import json
import operator
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opake_compile.cli.models import MODELS

Params = dict[str, torch.Tensor]
_HEAD_START = 50_000_000  # cycles of the GPU's clock, or some 25 ms


@dataclass
class Job:
    """One suite on one model, which has a process to itself."""

    suite: str
    model: str
    device: torch.device
    peers: list[str]
    rules: list[str]
    seconds: float
    out: Path | None

    def parameters(self, dtype: torch.dtype = torch.float32) -> Params:
        """The model's parameters, each with a gradient that noise dominates."""
        params = {}
        for name, shape in MODELS[self.model]().items():
            params[name] = param = torch.empty(shape, dtype=dtype, device=self.device)
            param.uniform_(-0.03, 0.03).grad = (
                torch.empty_like(param).uniform_(-SIGMA, SIGMA).mul_(1.8)
            )
        return params

    def report(self, name: str, text: str, **figures: Any) -> None:
        """Print a line, and add it to the results file."""
        print(f"  {name:<34}{text}", flush=True)
        if self.out:
            row = {"suite": self.suite, "model": self.model, "name": name, **figures}
            with self.out.open("a") as file:
                file.write(json.dumps(row) + "\n")

    def timed(self, step: Callable[[], Any]) -> float:
        """Seconds for one call. On a GPU, the longer of the host's time and the device's."""
        return max(self._host_and_device(step))

    def _host_and_device(self, step: Callable[[], Any]) -> tuple[float, float]:
        """The device sleeps while the host issues the step, so it never waits for the host."""
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize(self.device)
            torch.cuda._sleep(_HEAD_START)
            before.record()
        start = time.perf_counter()
        step()
        host = time.perf_counter() - start
        if not on_gpu:
            return host, 0.0
        after.record()
        after.synchronize()
        return host, before.elapsed_time(after) / 1e3

    def race(
        self, steps: dict[str, Callable[[], Any]], moved: dict[str, int] | None = None
    ) -> dict[str, float]:
        """Time the steps in turn, print each beside the first, and give those ratios.

        Each turn is two calls, of which the first is dropped: it would pay for the cache and the
        threads that the contender before it left behind.
        """
        first = {name: self.timed(step) for name, step in steps.items()}
        times: dict[str, list[float]] = {name: [] for name in steps}
        gc.collect()
        start, rounds = time.perf_counter(), 0
        while rounds < 5 or (time.perf_counter() - start < self.seconds and rounds < 500):
            for name, step in steps.items():
                if rounds == 0 or times[name][-1] < 0.5:
                    step()
                times[name].append(self.timed(step))
            rounds += 1
        ratios = {}
        for name, values in times.items():
            median = statistics.median(values)
            low, _, high = statistics.quantiles(times[name], n=4)
            # The machine's speed drifts, so each time is compared with one of its own round.
            ratio = statistics.median(
                map(operator.truediv, times[name], next(iter(times.values())))
            )
            ratios[name] = ratio
            rate = moved[name] / median / 1e9 if moved and name in moved else None
            text = f"{median * 1e3:9.2f} ms [{low * 1e3:.2f}, {high * 1e3:.2f}]  ×{ratio:.2f}"
            text += f"  {rate:.1f} GB/s" if rate else ""
            if self.device.type == "cuda":
                parts = zip(*(self._host_and_device(steps[name]) for _ in range(9)), strict=True)
                host, device = (statistics.median(part) * 1e3 for part in parts)
                text += f"  host {host:.2f} ms, device {device:.2f} ms"
            text += f"  first step {first[name]:.1f} s"
            self.report(name, text, ms=median * 1e3, ratio=ratio, gb_per_s=rate, first=first[name])
        return ratios

    def peak_growth(self, work: Callable[[], Any]) -> int:
        """The most bytes that were held during `work`, beyond those held before it."""
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            held = torch.cuda.memory_allocated(self.device)
            work()
            return torch.cuda.max_memory_allocated(self.device) - held
        ctypes.CDLL(None).malloc_trim(0)  # or new tensors could hide in memory that was freed
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        held = _resident("VmRSS")
        work()
        return _resident("VmHWM") - held


SIGMA = 0.01


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The size of an optimizer's state."""
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))


def must_move(params: Params, optimizer: torch.optim.Optimizer) -> int:
    """The least traffic of a step: read the gradients, and read and write the rest."""
    return 3 * sum(param.nbytes for param in params.values()) + 2 * state_bytes(optimizer)
