"""Ranks that each hold the whole model: DDP, Opake's pattern, and ranks as workers."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import opake_compile as oc
from helpers import (
    EAGER,
    FRONTS,
    SMALL,
    InPlace,
    clone,
    close,
    differ,
    loss_at,
    mlp,
    same,
    tensors,
    through_disk,
    train,
)
from opake_compile.optimizers import adamw, clip21_sgd2m
from ranks import everyones
from table import EVERYTHING_ON


def under_ddp():
    opts = [(case.make(oc.optimizers, **EAGER), torch.float32) for case in EVERYTHING_ON]
    for opt, dtype in [*opts, (adamw(0.01, state_dtype=torch.bfloat16), torch.bfloat16)]:
        model = torch.nn.parallel.DistributedDataParallel(mlp(dtype))
        optimizer = oc.compile(opt, model)
        torch.manual_seed(dist.get_rank())
        for step in range(5):
            optimizer.zero_grad()
            loss_at(model, 10 * step + dist.get_rank()).backward()
            optimizer.step(noise_stddev=0.01)
        same(*everyones((dict(model.state_dict()), optimizer.state_dict())))
        assert differ(list(model.parameters()), list(mlp(dtype).parameters()))


def test_ddp_ranks_stay_bit_identical(ranks):
    ranks(2, under_ddp)


def in_opakes_pattern():
    from opake.distributed import sum_gradients
    from opake.dpsgd.noise import gaussian_noise
    from opake.random import key
    from opake.types import ClippedPytree

    for case in EVERYTHING_ON:
        optimizer = oc.compile(case.make(oc.optimizers, **EAGER), model := mlp())
        shapes = {name: param.shape for name, param in model.named_parameters()}
        noise, noise_state = gaussian_noise(noise_multiplier=2.0, key=key(0))
        for step in range(3):
            own = ClippedPytree(tensors(10 * step + dist.get_rank(), shapes), 1.0)
            grads, noise_state = noise(sum_gradients(own), noise_state)
            optimizer.step(grads=grads)
        same(*everyones((dict(model.state_dict()), optimizer.state_dict())))


def test_ranks_in_opakes_pattern_stay_bit_identical(ranks):
    ranks(2, in_opakes_pattern)


def stacked(step):
    return tensors(step + 1, lead=(dist.get_world_size(),))


def own(step):
    return {name: grad[dist.get_rank()] for name, grad in stacked(step).items()}


def as_workers(front, noise, backend):
    options = {"lr": 0.1, "beta1": 0.5, "beta2": 0.5, "tau": 5.0, **noise}
    ours = train(
        front(clip21_sgd2m(**options, process_group=dist.group.WORLD, backend=backend), tensors(0)),
        5,
        own,
    )
    alone = train(
        front(clip21_sgd2m(**options, workers=dist.get_world_size(), **EAGER), tensors(0)),
        5,
        stacked,
    )
    close(ours.params, alone.params)
    same(*everyones(ours.params)[:2])


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    ("noise", "backend"), [({}, "inductor"), ({"noise_stddev": 1.0, "key": 4}, "eager")]
)
def test_ranks_as_workers_agree_with_one_process(ranks, front, noise, backend):
    ranks(3, as_workers, front, noise, backend)


def what_leaves_a_worker(key):
    shapes, sent, all_reduce = SMALL | {"huge": (300, 200)}, [], dist.all_reduce
    opt = clip21_sgd2m(0.1, 1.0, 1.0, 1e-3, 2.0, process_group=dist.group.WORLD, key=key, **EAGER)
    ours = InPlace(opt, tensors(0, shapes))
    report = oc.explain(ours.optimizer)

    def spy(tensor, **more):
        sent.append(tensor.flatten().clone())
        all_reduce(tensor, **more)

    torch.manual_seed(0)
    with mock.patch.object(dist, "all_reduce", spy), torch.profiler.profile() as profile:
        ours.step(tensors(1, shapes, scale=100.0))
    collectives = [event for event in profile.events() if event.name.startswith("c10d::")]
    assert len(collectives) == len(sent) == len(report.buckets) == report.cost.collectives == 1
    messages = torch.stack(everyones(torch.cat(sent)))
    close(torch.cov(messages), 4 * torch.eye(2, dtype=torch.float64), 0.06)


@pytest.mark.parametrize("key", [None, 1])
def test_only_a_noised_message_leaves_a_worker_and_ranks_share_no_noise(ranks, key):
    ranks(2, what_leaves_a_worker, key)


def resuming_workers():
    opt = clip21_sgd2m(0.1, 0.5, 0.5, 1.0, process_group=dist.group.WORLD, **EAGER)
    for front in FRONTS:
        unbroken = train(front(opt, tensors(0)), 3, own)
        resumed, saved = front(opt, unbroken.params), everyones(through_disk(unbroken.save()))
        with pytest.raises(oc.CheckpointError, match="@"):
            resumed.load(saved[1 - dist.get_rank()])
        resumed.load(saved[dist.get_rank()])
        same(train(resumed, 3, own).params, train(unbroken, 3, own).params)


def test_each_worker_resumes_from_its_own_checkpoint(ranks):
    ranks(2, resuming_workers)


def leaks():
    opt, model = clip21_sgd2m(0.1, 0.5, 0.5, 1.0, 1.0, process_group=dist.group.WORLD), mlp()
    ddp = torch.nn.parallel.DistributedDataParallel(mlp())
    for wrapped in (ddp, torch.compile(ddp)):
        with pytest.raises(oc.ConfigurationError, match="Pass the bare model"):
            oc.compile(opt, wrapped)
    for front in FRONTS:
        ours = front(opt, params := clone(dict(model.named_parameters())))
        with pytest.raises(oc.ConfigurationError, match="'0.bias' has no gradient"):
            ours.step(params | {"0.bias": None})


def test_what_would_leak_is_refused(ranks):
    ranks(2, leaks)
