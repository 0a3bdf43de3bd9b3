"""`prodigy`, beside `prodigyopt`."""

import inspect

import prodigyopt
import pytest
import torch

import opake_compile as oc
from helpers import CORRECTED, EAGER, FRONTS, InPlace, close, differ, same, tensors, train
from opake_compile.optimizers import prodigy

SHAPES = {"bias": (7,), "wide": (5, 7), "cube": (2, 3, 4)}


def grads_at(params, step):
    """Those of a noisy quadratic. They depend on the parameters, so `d` grows and settles."""
    goal, noise = tensors(99, SHAPES), tensors(step + 1, SHAPES, scale=0.3)
    return {name: params[name] - goal[name] + noise[name] for name in params}


def compare(front, settings, backend="eager", grads_at=grads_at, lr=lambda step: 1.0):
    ours = front(prodigy(lr, **settings, backend=backend), tensors(0, SHAPES))
    params = tensors(0, SHAPES)
    theirs = prodigyopt.Prodigy(params.values(), **settings)
    for step in range(30):
        ours.step(grads_at(ours.params, step))
        for name, grad in grads_at(params, step).items():
            params[name].grad = grad
        theirs.param_groups[0]["lr"] = lr(step)
        theirs.step()
    assert theirs.param_groups[0]["d"] > 10 * theirs.param_groups[0]["d0"]
    close(ours.params, params, 1e-8)


def test_the_arguments_are_prodigyopts():
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
        for f in (prodigy, prodigyopt.Prodigy)
    )
    assert ours[: len(theirs) - 1] == theirs[1:]


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_decay": 0.1, "use_bias_correction": True, "d0": 1e-3, "betas": (0.8, 0.9)},
        {"weight_decay": 0.1, "decouple": False, "safeguard_warmup": True, "beta3": 0.9},
        {"betas": (0.0, 0.9), "d_coef": 2.0, "growth_rate": 1.3, "eps": 0.01, "d0": 1e-3},
        {"slice_p": 3},
    ],
)
def test_it_matches(front, settings):
    compare(front, settings, lr=lambda step: 1 - step / 60)


def test_the_kernels_match():
    compare(InPlace, {"weight_decay": 0.1}, "inductor")


def test_it_waits_through_zero_gradients_and_a_rate_of_zero():
    def late(params, step):
        return {name: (step > 2) * grad for name, grad in grads_at(params, step).items()}

    settings = {"weight_decay": 0.1, "use_bias_correction": True, "d0": 1e-3}
    compare(InPlace, settings, grads_at=late, lr=lambda step: float(step not in (0, 3, 20)))


@pytest.mark.parametrize("front", FRONTS)
def test_a_leaf_that_misses_gradients_shares_the_models_estimate(front):
    def patchy(params, step):
        return grads_at(params, step) | ({"bias": None} if step < 9 or step % 3 else {})

    compare(front, {"use_bias_correction": True, "d0": 1e-3}, grads_at=patchy)


@pytest.mark.parametrize("front", FRONTS)
def test_it_resumes(front):
    def go(run, steps):
        return train(run, steps, lambda step: grads_at(run.params, step))

    unbroken = go(front(prodigy(**EAGER), tensors(0, SHAPES)), 8)
    resumed = front(prodigy(**EAGER), unbroken.params)
    resumed.load(unbroken.save())
    same(*(go(run, range(8, 12)).params for run in (resumed, unbroken)))


def test_an_absolute_floor_is_refused():
    with pytest.raises(oc.ConfigurationError, match="cannot honour variance_floor"):
        prodigy(variance_floor=1e-8, **CORRECTED)


def test_the_correction_follows_d():
    """Where every |g| is 2σ, a quarter of the second moment is noise, whatever `d` has been."""
    start = {"w": torch.zeros(5, dtype=torch.float64)}
    run = InPlace(prodigy(**CORRECTED, **EAGER), start)
    plain = InPlace(prodigy(**EAGER), start)
    for driver in (run, plain):
        train(driver, 10, lambda _: oc.NoisedPytree({"w": start["w"] + 1}, 1.0, 0.5))
    assert run.optimizer.diagnostics()["noise_share"] == pytest.approx(0.25)
    assert differ(run.params, plain.params)


@pytest.mark.parametrize("settings", [{"d0": 0.0}, {"beta3": 1.0}, {"slice_p": 1.5}])
def test_a_value_out_of_range_is_refused(settings):
    with pytest.raises(oc.ConfigurationError, match=f"{next(iter(settings))} must"):
        prodigy(**settings)


def test_a_wrapper_that_moves_the_start_is_refused():
    with pytest.raises(oc.ConfigurationError, match=r"schedule_free\(prodigy\) cannot run.*alone"):
        oc.optimizers.schedule_free(prodigy())
