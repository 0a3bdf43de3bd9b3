"""A step on DTensors over two ranks, beside the same rank's elements as plain tensors."""

from __future__ import annotations

import datetime
import os
import sys
import tempfile
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import opake_compile as oc
from bench.contenders import CORRECTED, in_place
from bench.harness import Job

_RANKS = 2


def _rank(rank: int, job: Job, store: str) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // _RANKS))
    if job.device.type == "cuda":
        job = replace(job, device=torch.device("cuda", rank))
        torch.cuda.set_device(job.device)
    if rank:
        job, sys.stdout = replace(job, out=None), open(os.devnull, "w")  # noqa: SIM115
    backend = "nccl" if job.device.type == "cuda" else "gloo"
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group(backend, f"file://{store}", timeout, _RANKS, rank)
    mesh = init_device_mesh(job.device.type, (_RANKS,))
    shards, parts = {}, {}
    for name, param in job.parameters().items():
        shard, grad = (
            distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for t in (param, param.grad)
        )
        shards[name], parts[name] = shard, shard.to_local().clone()
        shard.grad, parts[name].grad = grad, grad.to_local().clone()
    opt = oc.optimizers.adamw(**CORRECTED)
    job.race({"unsharded": in_place(opt, parts)[0], "sharded": in_place(opt, shards)[0]})
    dist.barrier()
    dist.destroy_process_group()


def run(job: Job) -> None:
    """Sharded AdamW on two ranks."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (job, f"{folder}/store"), _RANKS)
