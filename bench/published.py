"""Published optimizers as rules, each beside the implementation that its users run today."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import opake_compile as oc
from bench.contenders import FUSED
from bench.harness import Job, Params
from bench.plain_soap import PlainSoap


def _matrices(job: Job, blocks: int) -> Params:
    """The matrices of a transformer's first blocks: no embeddings, norms or biases."""
    found = {
        name: param
        for name, param in job.parameters().items()
        if param.ndim == 2 and any(part.isdigit() for part in name.split("."))
    }
    numbers = {name: int(next(filter(str.isdigit, name.split(".")))) for name in found}
    return {name: p for name, p in found.items() if numbers[name] < blocks}


def run_muon(job: Job) -> None:
    """`muon` beside torch's, on two blocks: all blocks have the same shapes."""
    ours, theirs = _matrices(job, 2), _matrices(job, 2)
    job.race(
        {
            "torch Muon": torch.optim.Muon(theirs.values()).step,
            "muon": oc.compile(oc.optimizers.muon(), ours).step,
        }
    )


def run_prodigy(job: Job) -> None:
    """`prodigy` beside `prodigyopt`. The gradients never change, so `d` is kept from growing."""
    import prodigyopt

    ours, theirs = job.parameters(), job.parameters()
    job.race(
        {
            "prodigy": oc.compile(oc.optimizers.prodigy(growth_rate=1.0), ours).step,
            "prodigyopt": prodigyopt.Prodigy(theirs.values(), growth_rate=1.0).step,
        }
    )


def run_soap(job: Job) -> None:
    """Ten steps of `soap`, which hold one refresh, beside a plain loop, on one block."""

    def period(optimizer: torch.optim.Optimizer) -> Callable[[], Any]:
        optimizer.step()  # finds the bases, once in a whole run
        return lambda: [optimizer.step() for _ in range(10)]

    ours = oc.compile(oc.optimizers.soap(), _matrices(job, 1))
    job.race({"plain loop": period(PlainSoap(_matrices(job, 1).values())), "soap": period(ours)})


def run_weight_ema(job: Job) -> None:
    """`weight_ema` over AdamW, beside fused AdamW and then `AveragedModel`'s update."""
    params, model = job.parameters(), torch.nn.ParameterList()
    for param in params.values():  # both step the same memory
        model.append(torch.nn.Parameter(param))
        model[-1].grad = param.grad
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def theirs() -> None:
        optimizer.step()
        averaged.update_parameters(model)

    ours = oc.compile(oc.optimizers.weight_ema(oc.optimizers.adamw(), 0.999), params)
    job.race({f"{FUSED} + EMA": theirs, "weight_ema(adamw)": ours.step})
