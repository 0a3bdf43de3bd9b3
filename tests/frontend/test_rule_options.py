"""The arguments that Opake's rules lack, with the correction and with older checkpoints."""

import pytest
import torch

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    InPlace,
    close,
    noised,
    paired,
    same,
    sigma_at,
    tensors,
    train,
)
from opake_compile.cli.inputs import BUILT_IN
from opake_compile.optimizers import adagrad, adam, adamw, radam, rmsprop, schedule_free

MATRICES = {"wide": (5, 7), "tall": (7, 5)}
FLOORED = CORRECTED | {"relative_floor": 0.5} | EAGER


def made(name):
    if name in ("schedule_free", "weight_ema"):
        return BUILT_IN[name](adamw(0.1), **EAGER)
    return BUILT_IN[name](0.1, *(0.5, 0.5, 1.0) * (name == "clip21_sgd2m"), **EAGER)


@pytest.mark.parametrize("name", BUILT_IN)
def test_maximize_in_a_group_is_descent_on_the_negated_gradient(name):
    ascent, descent = (InPlace(made(name), tensors(0, MATRICES)) for _ in range(2))
    for run in (ascent, descent):
        (group,) = run.optimizer.param_groups
        group.update(
            {"weight_decay": 0.1} if "weight_decay" in group else {}, maximize=run is ascent
        )
    train(ascent, 3, lambda step: tensors(step + 1, MATRICES))
    train(descent, 3, lambda step: tensors(step + 1, MATRICES, scale=-1.0))
    same(ascent.params, descent.params)


def by_hand(update, decay):
    """Ten steps of a plain loop. `update` gets the corrected and floored moment, with no hat."""
    params = tensors(0)
    for name in params:
        v = phi = 0
        kept = {"m": 0, "top": torch.zeros(())}
        for t in range(1, 11):
            g, weights = -noised(t - 1).pytree[name], (decay, 1 - decay) if decay else (1, 1)
            v = weights[0] * v + weights[1] * g**2
            phi = weights[0] * phi + weights[1] * sigma_at(t - 1) ** 2
            params[name] -= 0.1 * update(g, (v - phi).clamp_min(0.5 * phi), t, kept)
    return params


def amsgrad_step(g, v, t, kept):
    kept.update(m=0.9 * kept["m"] + 0.1 * g, top=torch.maximum(kept["top"], v))
    return kept["m"] / (1 - 0.9**t) / ((kept["top"] / (1 - 0.6**t)).sqrt() + 1e-8)


def momentum_step(g, v, t, kept):
    kept["m"] = 0.7 * kept["m"] + g / (v.sqrt() + 1e-8)
    return kept["m"]


def decaying_step(g, v, t, kept):
    return g / (v.sqrt() + 1e-10) / (1 + 0.3 * (t - 1))


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    ("rule", "settings", "update", "decay"),
    [
        (adam, {"betas": (0.9, 0.6), "amsgrad": True}, amsgrad_step, 0.6),
        (adamw, {"betas": (0.9, 0.6), "amsgrad": True, "weight_decay": 0.0}, amsgrad_step, 0.6),
        (rmsprop, {"alpha": 0.6, "momentum": 0.7}, momentum_step, 0.6),
        (adagrad, {"lr_decay": 0.3}, decaying_step, None),
    ],
)
def test_with_the_correction(front, rule, settings, update, decay):
    ours = front(rule(0.1, maximize=True, **settings, **FLOORED), tensors(0))
    close(train(ours, 10).params, by_hand(update, decay))


def test_centering_refuses_the_correction_however_it_comes():
    refused = pytest.raises(oc.ConfigurationError, match="centered=True cannot take")
    with refused:
        rmsprop(centered=True, **CORRECTED)
    with refused:
        schedule_free(rmsprop(centered=True), **CORRECTED)
    run = InPlace(rmsprop(**FLOORED), tensors(0))
    run.optimizer.param_groups[0]["centered"] = True
    with refused:
        train(run, 1)


@pytest.mark.parametrize(
    ("rule", "settings"), [(rmsprop, {"alpha": 0.5, "centered": True}), (adam, {"amsgrad": True})]
)
def test_a_paired_stream_leaves_them_finite(rule, settings):
    run = InPlace(rule(**settings, **EAGER), tensors(0))
    assert all(p.isfinite().all() for p in train(run, 6, paired).params.values())


@pytest.mark.parametrize("rule", [adam, adamw, radam, rmsprop, adagrad])
def test_a_checkpoint_from_before_these_arguments_loads(rule):
    unbroken = train(InPlace(rule(0.1, **EAGER), tensors(0)), 6)
    resumed, saved = InPlace(rule(**EAGER), unbroken.params), unbroken.save()
    later = ["maximize", "amsgrad", "debias_eps", "momentum", "centered", "lr_decay"]
    for key in later + ["decoupled_weight_decay"] * (rule is adam):
        saved["param_groups"][0].pop(key, None)
    resumed.load(saved)
    same(*(train(run, range(6, 9)).params for run in (resumed, unbroken)))


@pytest.mark.parametrize(("rule", "name"), [(rmsprop, "momentum"), (adagrad, "lr_decay")])
def test_a_negative_value_is_refused(rule, name):
    with pytest.raises(oc.ConfigurationError, match=f"{name} must be at least 0; got -0.5"):
        rule(**{name: -0.5})
