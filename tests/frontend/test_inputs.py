"""Bad arguments and gradients are refused by name, with nothing written."""

import math

import opake.types
import pytest
import torch

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    Functional,
    clone,
    close,
    mlp,
    noised,
    paired,
    same,
    tensors,
    train,
)
from opake_compile import optimizers

CLIP21 = {"lr": 0.1, "beta1": 0.5, "beta2": 0.5, "tau": 1.0}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adamw", {"lr": -1.0}, "lr must be at least 0; got -1.0"),
        ("adamw", {"lr": math.nan}, "lr must be a number; got nan"),
        ("adamw", {"lr": "1e-3"}, "lr must be a number; got '1e-3'"),
        ("adamw", {"lr": torch.ones(2)}, "lr must be one number"),
        ("adamw", {"betas": (0.9, 1.0)}, r"betas\[1\] must lie in \[0, 1\); got 1.0"),
        ("adamw", {"betas": 0.9}, "betas must be 2 numbers"),
        ("ademamix", {"betas": (0.9, 0.99)}, "betas must be 3 numbers"),
        ("ademamix", {"alpha": -1}, "alpha must be at least 0"),
        ("adam", {"eps": 0.0}, "eps must be above 0"),
        ("radam", {"weight_decay": -0.1}, "weight_decay must be at least 0"),
        ("adam", {"update_rms_clip": 0.0}, "update_rms_clip must be above 0"),
        ("adam", {"variance_floor": 1e-8}, "variance_floor needs noise_bias_correction=True"),
        ("adam", {"relative_floor": -1.0, **CORRECTED}, "relative_floor must be above 0"),
        ("adam", {"backend": "jit"}, "backend must be 'inductor', 'torch.compile' or 'eager'"),
        ("adam", {"state_dtype": torch.float16}, "state_dtype must be torch.s float64, float32"),
        ("adam", {"lr": mlp().parameters()}, "lr must be a number; got <generator.*oc.compile"),
        ("adamw", {"decoupled_weight_decay": "False"}, "must be True or False; got 'False'"),
        ("adamw", {"noise_bias_correction": "False"}, "must be a bool; got 'False'"),
        ("adam", {"workers": 2}, "its update differs between workers"),
        ("adam", {"key": 1}, "cannot honour key"),
        ("lion", CORRECTED, "cannot honour noise_bias_correction"),
        ("rmsprop", {"alpha": 1.0}, "alpha must lie in"),
        ("adadelta", {"rho": -0.1}, "rho must lie in"),
        ("adagrad", {"initial_accumulator_value": -1.0}, "initial_accumulator_value must be"),
        ("adafactor", {"decay_rate": 0.0}, "decay_rate must be below 0"),
        ("adafactor", {"eps_root": 0.0}, "eps_root must be above 0"),
        ("sgd", {"lr": 0.1, "nesterov": True}, "nesterov needs momentum"),
        ("sgd", {"lr": 0.1, "nesterov": True, "momentum": 0.9, "dampening": 0.1}, "dampening 0"),
        ("schedule_free", {"base": optimizers.adam(), "beta": 1.1}, r"beta must lie in \[0, 1\]"),
        ("schedule_free", {"base": optimizers.adam(), "warmup_steps": -1}, "warmup_steps must be"),
        ("schedule_free", {"base": optimizers.adam}, "base must be an optimizer"),
        ("clip21_sgd2m", CLIP21 | {"beta1": 0.0}, r"beta1 must lie in \(0, 1\]"),
        ("clip21_sgd2m", CLIP21 | {"noise_stddev": -1.0}, "noise_stddev must be at least 0"),
        ("clip21_sgd2m", CLIP21 | {"workers": 0}, "workers must be at least 1"),
        ("clip21_sgd2m", CLIP21 | {"update_rms_clip": 1.0}, "cannot honour update_rms_clip"),
        ("adamax", {}, "torchopt.adamax"),
    ],
)
def test_an_argument_out_of_range(name, options, message):
    with pytest.raises(oc.ConfigurationError, match=message):
        getattr(optimizers, name)(**options)


def test_a_number_that_leaves_its_range_later():
    model = mlp()
    optimizer = oc.compile(optimizers.adamw(**EAGER), model)
    grads = clone(dict(model.named_parameters()))
    optimizer.step(grads=grads)
    before, optimizer.param_groups[0]["lr"] = clone(model.state_dict()), -0.5
    with pytest.raises(oc.ConfigurationError, match="lr must be at least 0; got -0.5"):
        optimizer.step(grads=grads)
    same(model.state_dict(), before)


G, WRONG, TYPE = tensors(1), oc.ConfigurationError, oc.InputTypeError
CLIPPED = opake.types.ClippedPytree(G, 1.0)
FAULTS = {
    "missing": ({k: v for k, v in G.items() if k != "wide"}, {}, WRONG, "missing: 'wide'"),
    "unknown": (G | {"other": G["bias"]}, {}, WRONG, "unknown: 'other'"),
    "shape": (
        G | {"wide": G["wide"].T},
        {},
        WRONG,
        r"'wide' has shape \(7, 5\); expected \(5, 7\)",
    ),
    "broadcast": (G | {"wide": G["bias"]}, {}, WRONG, "'wide' has shape"),
    "device": (G | {"wide": G["wide"].to("meta")}, {}, WRONG, "'wide' is on meta"),
    "sparse": (G | {"wide": G["wide"].to_sparse()}, {}, TYPE, "'wide' is sparse"),
    "complex": (G | {"wide": G["wide"] * 1j}, {}, TYPE, "'wide' has dtype torch.complex128"),
    "integer": (G | {"wide": G["wide"].long()}, {}, TYPE, "'wide' has dtype torch.int64"),
    "number": (G | {"wide": 1.0}, {}, TYPE, "'wide' must be a tensor"),
    "clipped": (CLIPPED, {}, TYPE, "never noised"),
    "clipped first": (oc.SecondMomentNoiseOutput(CLIPPED, noised(0)), {}, TYPE, "never noised"),
    "clipped second": (oc.SecondMomentNoiseOutput(noised(0), CLIPPED), {}, TYPE, "never noised"),
    "clipped inside": (oc.NoisedPytree(CLIPPED, 1.0, 1.0), {}, WRONG, "do not match"),
    "negative σ": (
        oc.NoisedPytree(G, 1.0, -1.0),
        {},
        WRONG,
        "noise_stddev must be finite and at least 0",
    ),
    "nan σ": (G, {"noise_stddev": torch.tensor(math.nan)}, WRONG, "noise_stddev must be finite"),
    "many σ": (G, {"noise_stddev": torch.ones(3)}, WRONG, "noise_stddev must be a number"),
    "σ twice": (noised(0), {"noise_stddev": 1.0}, WRONG, "carry their σ already"),
    "σ and squares": (noised(0), {"noisy_squared_grads": G}, ValueError, "not both"),
    "both keywords": (G, {"noise_stddev": 1.0, "noisy_squared_grads": G}, ValueError, "not both"),
    "no square": (
        G,
        {"noisy_squared_grads": G | {"wide": None}},
        WRONG,
        "'wide' has a gradient, but no",
    ),
}


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_gradient(front, fault):
    grads, more, error, message = FAULTS[fault]
    ours = train(front(optimizers.adamw(**CORRECTED), tensors(0)), 2)
    before = clone(ours.params), ours.save()
    with pytest.raises(error, match=message):
        ours.step(grads, **more)
    same((ours.params, ours.save()), before)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("name", ["sgd", "lion", "adagrad", "adafactor"])
def test_a_pair_to_a_rule_that_takes_none(front, name):
    ours = front(getattr(optimizers, name)(0.1), tensors(0))
    with pytest.raises(oc.ConfigurationError, match=r"Pass `\.noisy_grads`"):
        ours.step(paired(0))
    same(ours.params, tensors(0))


@pytest.mark.parametrize("front", FRONTS)
def test_keywords_stand_for_the_wrappers(front):
    wrapped, plain = (front(optimizers.adam(**CORRECTED, **EAGER), tensors(0)) for _ in range(2))
    wrapped.step(noised(0))
    wrapped.step(paired(1))
    plain.step(noised(0).pytree, noise_stddev=noised(0).noise_stddev)
    plain.step(paired(1)[0].pytree, noisy_squared_grads=paired(1)[1].pytree)
    same(plain.params, wrapped.params)


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_update_leaves_its_inputs_and_earlier_results_alone(name):
    shapes = {"wide": (5, 7), "twin": (5, 7), "large": (400, 400)}
    opt, params = getattr(optimizers, name)(**CORRECTED), tensors(0, shapes)
    state, history = opt.init(params), []
    for step in range(5):
        grads = noised(step, shapes)
        updates, new = opt.update(grads, state, params=params)
        history.append(
            ((grads.pytree, updates, new.slots), clone((grads.pytree, updates, new.slots)))
        )
        same(opt.update(grads, state, params=params)[0], updates)
        state = new
    same(params, tensors(0, shapes))
    for now, then in history:
        same(now, then)


def test_update_in_place_gives_the_same_numbers():
    opt, params = optimizers.adamw(**CORRECTED), tensors(0)
    pure, reused = opt.init(params), opt.init(params)
    for step in range(4):
        expected, pure = opt.update(noised(step), pure, params=params)
        updates, reused = opt.update(noised(step), reused, params=params, inplace=True)
        close(updates, expected, 1e-14)


def test_update_needs_params_only_if_the_rule_uses_them():
    opt = optimizers.adam(**EAGER)
    close(opt.update(G, opt.init(G))[0], opt.update(G, opt.init(G), params=G)[0])
    opt = optimizers.adamw(**EAGER)
    with pytest.raises(oc.ConfigurationError, match="Pass params="):
        opt.update(G, opt.init(G))


def test_the_state_of_another_rule():
    with pytest.raises(oc.InputTypeError, match="must come from adam's init; got that of lion"):
        optimizers.adam().update(G, Functional(optimizers.lion(), G).state)
