"""Which key each piece of noise is drawn from."""

from __future__ import annotations

import secrets
from typing import Any

import torch
import torch.distributed as dist

from opake_compile.graph.spec import Spec
from opake_compile.runtime.buckets import Pieces
from opake_compile.runtime.machine import Machine
from opake_compile.runtime.noise import derive_key
from opake_compile.runtime.plan import Plan
from opake_compile.runtime.runs import Run
from opake_compile.tracing.recipe import Options


def _shared_secret(plan: Plan, machine: Machine) -> str:
    """Entropy that the processes of a mesh agree on, once, so that replicas stay equal."""
    if plan.secret is None:
        leaves = [leaf for leaf in plan.leaves.items if leaf is not None and leaf.sharding]
        words = torch.tensor(list(secrets.token_bytes(32)), device=leaves[0].device)
        for mesh in dict.fromkeys(leaf.sharding.mesh for leaf in leaves if leaf.sharding):
            for group in mesh.get_all_groups():
                machine.all_reduce(words, group)
        plan.secret = bytes((words % 256).tolist())
    return plan.secret.hex()


def draw(
    pieces: Pieces,
    run: Run,
    kind: Spec,
    number: int,
    plan: Plan,
    options: Options,
    machine: Machine,
) -> None:
    """Fill a bucket's one piece with noise for the leaves of a run."""
    bucket, group = run.bucket, options.process_group
    root: Any = None if options.key is None else int(options.key)
    if root is None and plan.leaves.sharded:
        root = [_shared_secret(plan, machine), plan.steps_taken]
    if root is None:
        machine.draw(pieces[0], secrets.token_bytes(32))
        return
    first_worker = 0 if group is None else dist.get_rank(group)
    for leaf, view in list(zip(bucket.leaves, bucket.split(pieces, kind), strict=True))[
        run.start : run.stop
    ]:
        for worker, part in enumerate(view if bucket.lead(kind) else [view], start=first_worker):
            key = derive_key(root, run.numbers[0] + 1, worker, leaf.name, number)
            if leaf.sharding is None and part.is_contiguous():
                machine.draw(part, key)
                continue
            whole = part.new_empty(kind.shape_for(leaf.shape))
            machine.draw(whole, key)
            part.copy_(leaf.sharding.of(kind).part(whole) if leaf.sharding else whole)
