"""Layouts, ties and changes of the parameters."""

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
    fit,
    mlp,
    noised,
    same,
    tensors,
    train,
)
from opake_compile.optimizers import adafactor, adamw

LAYOUTS = {
    "contiguous": torch.clone,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "sliced": lambda t: torch.stack([t, t], -1)[..., 1],
    "offset": lambda t: torch.cat([t, t])[len(t) :],
}
SHAPES = {"small": (4, 3, 2, 2), "large": (96, 90, 2, 2)}


@pytest.mark.parametrize(
    "rule", [adamw, lambda **more: adafactor(**more, **EAGER)], ids=["flat", "shaped"]
)
@pytest.mark.parametrize("of_grad", ["contiguous", "channels_last", "sliced"])
@pytest.mark.parametrize("of_param", LAYOUTS)
def test_a_layout_changes_no_value_and_is_kept(rule, of_param, of_grad):
    def grads(step):
        plain = noised(step, SHAPES)
        return oc.NoisedPytree(
            {k: LAYOUTS[of_grad](g) for k, g in plain.pytree.items()}, 1.0, plain.noise_stddev
        )

    opt, start = rule(**CORRECTED), tensors(0, SHAPES)
    expected = train(InPlace(opt, start), 3, lambda step: noised(step, SHAPES)).params
    params = {name: LAYOUTS[of_param](param) for name, param in start.items()}
    pure = Functional(opt, params)
    close(train(pure, 3, grads).params, expected)
    places = [(param.data_ptr(), param.stride()) for param in params.values()]
    optimizer = oc.compile(opt, params)
    for step in range(3):
        optimizer.step(grads=grads(step))
    close(params, expected)
    assert places == [(param.data_ptr(), param.stride()) for param in params.values()]


def test_a_slice_leaves_its_neighbours_alone():
    whole = torch.ones(3000, 3, dtype=torch.float64)
    oc.compile(adamw(), [whole[:, 1]]).step(grads=[torch.ones(1, dtype=torch.float64).expand(3000)])
    assert (whole[:, 1] < 1).all() and (whole[:, ::2] == 1).all()


@pytest.mark.parametrize(
    "given", [lambda m: m, lambda m: m.state_dict(keep_vars=True), lambda m: m.parameters()]
)
def test_a_tied_tensor_is_updated_once(given):
    def tied():
        model = mlp()
        model.insert(2, torch.nn.Linear(8, 8).double()).insert(3, torch.nn.Linear(8, 8).double())
        model[3].weight = model[2].weight
        return model

    model, twin = tied(), tied()
    ours = fit(model, oc.compile(adamw(), given(model)), 4)
    close(ours, fit(twin, torch.optim.AdamW(twin.parameters()), 4))


def test_a_tied_tensor_with_two_gradients_is_refused():
    weight = torch.ones(3)
    optimizer = oc.compile(adamw(**EAGER), {"a": weight, "b": weight.detach()})
    with pytest.raises(oc.ConfigurationError, match="'a' is tied"):
        optimizer.step(grads={"a": torch.ones(3), "b": torch.zeros(3)})
    assert (weight == 1).all()


def test_the_live_tensor_is_updated_after_data_is_replaced():
    model, twin = mlp(), mlp()
    runs = (model, oc.compile(adamw(), model)), (twin, torch.optim.AdamW(twin.parameters()))
    for net, optimizer in runs:
        fit(net, optimizer, 2)
        for param in net.parameters():
            param.data = 2 * param.data
    close(*(fit(*run, 2) for run in runs))


def test_the_state_follows_a_change_of_dtype():
    model, twin = mlp(), mlp()
    optimizer = oc.compile(adamw(lr=0.01), model)
    fit(model, optimizer, 2)
    ours = fit(model.float(), optimizer, range(2, 4))
    fit(twin, torch.optim.AdamW(twin.parameters(), 0.01), 4)
    close(ours, dict(twin.float().state_dict()), 1e-6)


def test_a_change_of_shape_is_refused():
    params = tensors(0)
    optimizer = oc.compile(adamw(), params)
    optimizer.step(grads=tensors(1))
    params["wide"].data = torch.ones(2, 2, dtype=torch.float64)
    before = clone(params)
    with pytest.raises(oc.ConfigurationError, match="The state 'mu' of 'wide'"):
        optimizer.step(grads=clone(params))
    same(params, before)


def test_frozen_parameters_get_no_state_and_counters_are_passed_over():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = oc.compile(adamw(), model)
    fit(model, optimizer, 1)
    assert ["mu" in optimizer.state[p] for p in model.parameters()] == [False, False, True, True]
    ours = Functional(adamw(), {"w": torch.ones(2, dtype=torch.float64), "count": torch.tensor(3)})
    ours.step({"w": torch.ones(2, dtype=torch.float64), "count": None})
    assert ours.params["count"] == 3 and (ours.params["w"] < 1).all()


def test_a_state_dict_in_place_of_the_model_warns():
    model = mlp()
    with pytest.warns(UserWarning, match="not its state_dict"):
        fit(model, oc.compile(adamw(), model.state_dict()), 1)


def test_dtypes_mix_under_one_rms():
    opt, start = adamw(lr=0.1, update_rms_clip=0.1, **CORRECTED, **EAGER), tensors(0)
    mixed = train(InPlace(opt, start | {"wide": start["wide"].float()}), 1).params
    close(mixed | {"wide": mixed["wide"].double()}, train(InPlace(opt, start), 1).params, 1e-6)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        ({torch.ones(1)}, oc.InputTypeError, "need an order"),
        ({"w": "text"}, oc.InputTypeError, "'w' must be a tensor"),
        ([], ValueError, "empty parameter list"),
    ],
)
def test_what_is_no_model(model, error, message):
    with pytest.raises(error, match=message):
        oc.compile(adamw(), model)
