"""`grad_norm_clip` and `skip_nonfinite`."""

import math

import pytest
import torch
import torchopt

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    InPlace,
    clone,
    close,
    noised,
    same,
    tensors,
    through_disk,
    train,
)
from opake_compile.optimizers import (
    adafactor,
    adamw,
    clip21_sgd2m,
    prodigy,
    schedule_free,
    sgd,
    soap,
)

BOTH = {"grad_norm_clip": 30.0, "skip_nonfinite": True}


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    "make",
    [
        lambda **more: adamw(0.1, variance_floor=0.01, **CORRECTED, **more),
        lambda **more: adafactor(0.1, **CORRECTED, **more | EAGER),
    ],
)
def test_the_clip_is_torchs_and_scales_sigma(front, make):
    ours, plain = front(make(grad_norm_clip=45.0), tensors(0)), front(make(**EAGER), tensors(0))
    factors = []
    for step in range(5):
        ours.step(given := noised(step))
        holders = tensors(0)
        for name, holder in holders.items():
            holder.grad = given.pytree[name].clone()
        norm = torch.nn.utils.clip_grad_norm_(holders.values(), 45.0)
        factors.append(min(1.0, 45.0 / (norm.item() + 1e-6)))
        grads = {name: holder.grad for name, holder in holders.items()}
        plain.step(grads, noise_stddev=given.noise_stddev * factors[-1])
    close(ours.params, plain.params)
    assert min(factors) < max(factors) == 1
    assert oc.explain(make(grad_norm_clip=1.0, **EAGER), tensors(0)).cost.state_bytes == (
        oc.explain(make(**EAGER), tensors(0)).cost.state_bytes
    )


def spoilt(value):
    given = noised(9)
    given.pytree["twin"][2, 3] = value
    return given


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    "make",
    [
        lambda **more: adamw(0.1, update_rms_clip=0.5, grad_norm_clip=30.0, **CORRECTED, **more),
        lambda **more: schedule_free(adafactor(0.1, **CORRECTED), **more | EAGER),
        lambda **more: soap(precondition_frequency=2, **more | EAGER),
        lambda **more: prodigy(**more | EAGER),
    ],
    ids=["adamw", "schedule_free", "soap", "prodigy"],
)
def test_a_skipped_step_leaves_no_trace(front, make):
    ours, plain = front(make(skip_nonfinite=True), tensors(0)), front(make(**EAGER), tensors(0))
    for step, value in enumerate([math.nan, math.inf, -math.inf]):
        before = clone(ours.params)
        ours.step(spoilt(value))
        same(ours.params, before)
        saved, ours = through_disk(ours.save()), front(make(skip_nonfinite=True), ours.params)
        ours.load(saved)
        for run in (ours, plain):
            run.step(noised(step))
    close(ours.params, plain.params)
    if front is InPlace:
        assert ours.optimizer.diagnostics()["skipped"] == 3
        assert {state["step"] for state in ours.optimizer.state.values()} == {3}


def test_a_large_gradient_is_finite_and_the_option_can_be_turned_on_later():
    first = train(
        InPlace(sgd(1e-30, 0.5, **EAGER), [torch.zeros(3)]), 1, lambda _: [torch.zeros(3)]
    )
    ours = InPlace(sgd(1e-30, 0.5, skip_nonfinite=True, **EAGER), first.params)
    ours.load(first.save())
    ours.step([torch.full((3,), 1e30)])
    close(ours.params, [-torch.ones(3)], 1e-6)


@pytest.mark.parametrize("front", FRONTS)
def test_the_guards_read_nothing_back_from_a_device(front):
    """Meta tensors have no values, so reading one raises."""
    params = {name: param.to("meta") for name, param in tensors(0).items()}
    ours = front(adamw(**CORRECTED, **BOTH), params)
    for _ in range(3):
        ours.step(params, noise_stddev=0.1)
    steps = (
        ours.state.steps.values()
        if front is not InPlace
        else [s["step"] for s in ours.optimizer.state.values()]
    )
    assert all(step.is_meta for step in steps)


def test_both_add_one_stage():
    assert len(oc.explain(adamw(**CORRECTED, **BOTH, **EAGER), tensors(0)).graphs[0].stages) == 2


@pytest.mark.filterwarnings("ignore:.*not private")
@pytest.mark.parametrize("noise", [None, oc.privacy.banded(3), oc.privacy.lambda_cgd(0.5)])
def test_under_privacy_a_skip_spends_its_step_and_the_noise_goes_on(noise):
    plan = oc.privacy.plan(
        records=30, batch_size=3, steps=4, delta=0.1, noise_multiplier=2.0, noise=noise
    )

    def moves(values, **options):
        ours, result = (
            InPlace(sgd(1.0, privacy=plan, key=1, **options, **EAGER), [torch.zeros(50)]),
            [],
        )
        for value in values:
            ours.params[0].zero_()
            ours.step([torch.full((50,), value)], max_norm=1.0)
            result.append(ours.params[0].clone())
        return ours, result

    (ours, skipping), (_, plain) = (
        moves([math.nan, 0.0, math.nan, 0.0], skip_nonfinite=True),
        moves([0.0] * 4),
    )
    close(skipping, [0 * plain[0], plain[1], 0 * plain[2], plain[3]], 1e-6)
    with pytest.raises(oc.ConfigurationError):
        ours.step([torch.zeros(50)], max_norm=1.0)
    close(moves([0.0], grad_norm_clip=0.5)[1][0], 0.5 * plain[0] / plain[0].norm(), 1e-6)


@pytest.mark.parametrize("option", [{"grad_norm_clip": 1.0}, {"skip_nonfinite": True}])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda **more: schedule_free(torchopt.sgd(0.1), **more), "from another library"),
        (lambda **more: clip21_sgd2m(0.1, 0.5, 0.5, 1.0, workers=2, **more), "cannot take workers"),
    ],
)
def test_what_a_guard_cannot_reach_is_refused(option, make, message):
    with pytest.raises(oc.ConfigurationError, match=message):
        make(**option).init(tensors(0))


@pytest.mark.parametrize("bound", [0, -1.0, math.nan, True, "1"])
def test_a_bound_out_of_range(bound):
    with pytest.raises(oc.ConfigurationError, match="grad_norm_clip must be a number above 0"):
        adamw(grad_norm_clip=bound)
