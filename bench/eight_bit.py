"""8-bit state beside float32's: its size, its speed, and what it costs in accuracy."""

from __future__ import annotations

import concurrent.futures
import functools
import io
import multiprocessing
import os
import statistics
import warnings
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
from torch import nn

import opake_compile as oc
from bench import accuracy
from bench.contenders import CORRECTED, FUSED, Step, fused, in_place, memory
from bench.harness import Job, Params, state_bytes

INT8 = {"state_dtype": torch.int8}
KINDS: dict[str, dict[str, Any]] = {"float32": {}, "int8": INT8}
PEERS = ("bitsandbytes", "torchao")
_OUTLIERS = (10, 100, 1000, 10_000)
_CONTEXT, _WIDTH, _STEPS = 64, 96, 500


def _peer(name: str, params: Params) -> torch.optim.Optimizer:
    if name == "bitsandbytes":
        from bitsandbytes.optim import AdamW8bit
    else:
        from torchao.optim import AdamW8bit
    return AdamW8bit(list(params.values()))


def _race(job: Job) -> None:
    params = job.parameters()
    steps: dict[str, Step] = {FUSED: fused(params).step}
    steps["int8"] = oc.compile(oc.optimizers.adamw(**INT8), params).step
    steps["int8, corrected"] = in_place(oc.optimizers.adamw(**INT8, **CORRECTED), params)[0]
    steps |= {name: _peer(name, params).step for name in PEERS if name in job.peers}
    where = torch.backends.cpu.get_cpu_capability() if job.device.type == "cpu" else "GPU"
    job.race({f"{name}, {where}": step for name, step in steps.items()})


def _race_with_avx2(job: Job) -> None:
    """Torch reads its instruction set once, so this takes a process of its own."""
    spawn = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, ATEN_CPU_CAPABILITY="avx2"),
        concurrent.futures.ProcessPoolExecutor(1, spawn) as process,
    ):
        process.submit(_race, job).result()


def run(job: Job) -> None:
    """A step with each instruction set, and the state's bytes: kept, saved, and at their peaks."""
    if job.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        _race_with_avx2(job)
    _race(job)
    params, opt = job.parameters(), oc.optimizers.adamw(**INT8)
    count, optimizer = sum(p.numel() for p in params.values()), oc.compile(opt, params)
    optimizer.step()
    memory(job, "int8", opt, params)
    saved, file = optimizer.state_dict(), io.BytesIO()
    torch.save(saved, file)
    for name, size in {
        "in memory": state_bytes(optimizer),
        "on disk": file.tell(),
        "peak of state_dict": job.peak_growth(optimizer.state_dict),
        "peak of load_state_dict": job.peak_growth(lambda: optimizer.load_state_dict(saved)),
    }.items():
        job.report(name, f"{size / count:9.3f} bytes a parameter", bytes=size / count)


def _stepped(grads: Any, steps: int, **options: Any) -> tuple[torch.Tensor, Any]:
    param = torch.zeros(256, 1024)
    optimizer = oc.compile(oc.optimizers.adamw(**options), [param])
    torch.manual_seed(0)
    for _ in range(steps):
        optimizer.step(grads=[grads()], noise_stddev=1.0)
    return param, optimizer


def _gradient(scales: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    return scales * (torch.randn(256, 1024) + mean)


def _displacement(job: Job) -> None:
    """How far each row ends from where it does in float32, over how far it has moved."""
    torch.manual_seed(1)
    by_row, mean = torch.logspace(-3, 0, 256)[:, None], torch.randn(256, 1024)
    is_outlier = torch.arange(1024) % 256 == 0
    for name, (scales, drift) in {
        "unlike rows": (by_row, 0.0),
        "unlike rows, drifting": (by_row, 0.3),
        **{f"outliers of {size}×": (1 + (size - 1) * is_outlier, 0.0) for size in _OUTLIERS},
    }.items():
        grads = functools.partial(_gradient, scales, drift * mean)
        exact, ours = (_stepped(grads, 200, **options)[0] for options in KINDS.values())
        rows = 100 * (ours - exact).norm(dim=1) / exact.norm(dim=1)
        text = f"{rows.mean():9.1f}% off, the worst row {rows.max():.1f}%"
        job.report(name, text, mean=float(rows.mean()))


def _largest_step(job: Job) -> None:
    """In units of `lr`, with an outlier in each row: from 10 times the rest up to 10⁸ times."""
    scales = torch.ones(256, 256)
    scales[:, 0] = torch.logspace(1, 8, 256)
    for name, drift in {"noise": 0.0, "drifting": 3.0}.items():
        for kind, options in KINDS.items():
            param, largest = torch.zeros_like(scales), 0.0
            optimizer = oc.compile(oc.optimizers.adam(1.0, **options), [param])
            torch.manual_seed(0)
            for _ in range(2000):
                optimizer.step(grads=[scales * (torch.randn_like(param.zero_()) + drift)])
                largest = max(largest, float(param.abs().max()))
            job.report(f"largest step, {name}, {kind}", f"{largest:9.2f} lr", largest=largest)


def _second_moment(job: Job) -> None:
    """With noise alone `v` should be `φ`, so all figures are in units of that."""

    def moment(**options: Any) -> torch.Tensor:
        param, optimizer = _stepped(lambda: torch.randn(256, 1024), 2000, **options)
        wide = oc.compile(oc.optimizers.adamw(**options | {"state_dtype": None}), [param])
        wide.load_state_dict(optimizer.state_dict())
        return 100 * wide.state[param]["nu"] / (1 - 0.999**2000)

    exact = moment()
    for name, spread in {
        "float32's own spread of v": exact,
        "error of v, kept as it is": moment(**INT8) - exact,
        "error of v, kept as v − φ": moment(**INT8, **CORRECTED) - exact,
    }.items():
        job.report(name, f"{spread.std():9.1f}% of φ", percent=float(spread.std()))


class _LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
        layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0.0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(_WIDTH, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        hidden = self.layers(self.tokens(text[:, :-1]) + self.places.weight, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def _final_loss(seed: int, **options: Any) -> float:
    """On the bytes of Python's own help topics, of which every tenth window is held out."""
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, _CONTEXT + 1, _CONTEXT + 1)
    is_held_out = torch.arange(len(windows)) % 10 == 0
    torch.manual_seed(seed)
    model, train = _LanguageModel(), windows[~is_held_out]
    rule = oc.optimizers.adamw(lambda step: 5e-3 * (1 - step / _STEPS), **options)
    optimizer = oc.compile(rule, model)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        model(train[torch.randint(len(train), (16,))]).backward()
        optimizer.step()
    with torch.no_grad():
        return float(model(windows[is_held_out]))


def _over_seeds(job: Job, name: str, score: Any) -> None:
    for kind, options in KINDS.items():
        scores = [score(seed, **options) for seed in accuracy.SEEDS]
        text = f"{statistics.mean(scores):9.3f} ± {statistics.stdev(scores):.3f}"
        job.report(f"{name}, {kind}", text, seeds=scores)


def run_quality(job: Job) -> None:
    """How far AdamW's results move, on made-up gradients and in training."""
    warnings.filterwarnings("ignore", "key= makes")
    _displacement(job)
    _largest_step(job)
    _second_moment(job)
    _over_seeds(job, "language model's loss", _final_loss)
    if not accuracy.FOLDER.exists():
        print("  skipped the rest: install Debian's dataset-fashion-mnist")
        return
    images = [accuracy.load(part, job.device) for part in ("train", "t10k")]
    for name, more in {"plain": {}, "corrected": CORRECTED | {"relative_floor": 1.0}}.items():
        score = functools.partial(accuracy.score, *images, 2.0, "16 bands", 0.02, **more)
        _over_seeds(job, f"private accuracy, {name}", score)
