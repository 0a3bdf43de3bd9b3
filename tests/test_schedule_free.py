"""Moving a schedule-free model between `y` and `x`."""

import pytest
import torch

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    Functional,
    InPlace,
    clone,
    close,
    differ,
    same,
    tensors,
    through_disk,
    train,
)
from opake_compile.optimizers import adamw, schedule_free

OPT = schedule_free(adamw(0.1, **CORRECTED, **EAGER))


def test_eval_shows_x_and_train_undoes_it_exactly():
    ours, pure = (train(front(OPT, tensors(0)), 5) for front in (InPlace, Functional))
    y = clone(ours.params)
    for _ in range(2):
        ours.optimizer.eval()
        close(ours.params, pure.state.x)
    with pytest.raises(oc.ConfigurationError, match=r"Call train\(\) first"):
        train(ours, 1)
    for _ in range(2):
        ours.optimizer.train()
        same(ours.params, y)


def test_other_rules_ignore_the_modes():
    ours = train(InPlace(adamw(**EAGER), tensors(0)), 2)
    before = clone(ours.params)
    ours.optimizer.eval()
    same(ours.params, before)
    assert differ(train(ours, 1).params, before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_checkpoint_in_either_mode_resumes(mode, dtype):
    unbroken = train(InPlace(OPT, tensors(0, dtype=dtype)), 4)
    getattr(unbroken.optimizer, mode)()
    resumed = InPlace(OPT, unbroken.params)
    resumed.load(through_disk(unbroken.save()))
    for run in (unbroken, resumed):
        run.optimizer.train()
        train(run, range(4, 8))
    same(resumed.params, unbroken.params)


def test_a_scheduler_reaches_the_base_and_may_start_at_zero():
    ours = InPlace(OPT, tensors(0))
    scheduler = torch.optim.lr_scheduler.LambdaLR(ours.optimizer, lambda step: step / 4)
    for step in range(5):
        train(ours, [step])
        scheduler.step()
    expected = Functional(
        schedule_free(adamw(lambda step: step / 40, **CORRECTED, **EAGER)), tensors(0)
    )
    close(ours.params, train(expected, 5).params)


def test_it_shares_its_bases_kernel():
    report = oc.explain(schedule_free(adamw(**CORRECTED)), tensors(0))
    assert report.cost.kernels == 1 and report.kernels[0].source.count('extern "C"') == 1
