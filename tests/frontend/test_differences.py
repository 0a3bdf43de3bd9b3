"""Where we differ from Opake on purpose. `None` gradients and bfloat16 have files of their own."""

import opake.optimizers
import pytest
import torch
import torchopt

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    Functional,
    close,
    noised,
    paired,
    same,
    tensors,
    train,
)
from opake_compile import optimizers

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("front", FRONTS)
def test_a_none_gradient_keeps_the_momentum_buffer(front):
    ours, params = front(optimizers.sgd(0.1, 0.9, weight_decay=0.1), tensors(0)), tensors(0)
    oracle = torch.optim.SGD(params.values(), 0.1, 0.9, weight_decay=0.1)
    for step in range(6):
        grads = tensors(step) | ({"wide": None, "large": None} if step in (0, 3) else {})
        for name, param in params.items():
            param.grad = grads[name]
        ours.step(grads)
        oracle.step()
    close(ours.params, params)


@pytest.mark.parametrize("front", FRONTS)
def test_an_unpaired_step_after_a_paired_one_uses_the_fallback(front):
    ours = front(optimizers.rmsprop(lr=1.0, alpha=0.5, eps=0.1), {"w": torch.zeros(2)})
    ours.step({"w": torch.zeros(2)}, noisy_squared_grads={"w": torch.tensor([-100.0, 28.0])})
    saved = ours.save()
    ours = front(optimizers.rmsprop(lr=1.0, alpha=0.5, eps=0.1), ours.params)
    ours.load(saved)
    ours.step({"w": torch.tensor([2.0, 2.0])})  # v is −23 and 9
    close(ours.params["w"], torch.tensor([-2 / 2.1, -2 / 3.1]))


def test_adafactors_phi_decays_at_a_step_without_sigma():
    ours = train(Functional(optimizers.adafactor(**CORRECTED, **EAGER), tensors(0)), 3)
    oracle = train(Functional(opake.optimizers.adafactor(**CORRECTED), tensors(0)), 3)
    for step in range(3):
        ours.step(tensors(step))
        oracle.step(opake.types.NoisedPytree(tensors(step), 1.0, 0.0))
    close(ours.params, oracle.params)


@pytest.mark.parametrize("front", FRONTS)
def test_schedule_free_over_torchopt_takes_a_noised_pytree(front):
    ours = train(
        front(optimizers.schedule_free(torchopt.adamw(0.1), warmup_steps=2), tensors(0)), 8
    )
    oracle = Functional(
        opake.optimizers.schedule_free(torchopt.adamw(0.1), warmup_steps=2), tensors(0)
    )
    close(ours.params, train(oracle, 8, lambda step: noised(step).pytree).params)
    with pytest.raises(oc.ConfigurationError, match=r"\.noisy_grads"):
        ours.step(paired(0))


def test_sgd_keeps_its_first_step_in_the_state():
    opt = optimizers.sgd(0.1, 0.9, 0.5, **EAGER)
    first, second = train(Functional(opt, tensors(0)), 4), train(Functional(opt, tensors(0)), 2)
    resumed = Functional(opt, second.params)
    resumed.load(second.save())
    same(train(resumed, range(2, 4)).params, first.params)


@pytest.mark.parametrize(
    "name", ["adam", "radam", "ademamix", "rmsprop", "adagrad", "adadelta", "adafactor"]
)
def test_zero_float16_gradients_give_no_nan(name):
    params = tensors(0, dtype=torch.float16)
    ours = Functional(getattr(optimizers, name)(**EAGER), params)
    same(train(ours, 7, lambda _: tensors(0, dtype=torch.float16, scale=0.0)).params, params)


@pytest.mark.parametrize("front", FRONTS)
def test_an_empty_leaf_is_left_out(front):
    def run(shapes):
        ours = front(optimizers.adafactor(**CORRECTED, **EAGER), tensors(0, shapes))
        return train(ours, 3, lambda step: noised(step, shapes)).params

    same(run({"w": (4, 3), "z": (0, 3)}), run({"w": (4, 3)}) | {"z": torch.zeros(0, 3)})


def test_names_with_dots_both_survive_a_checkpoint():
    params = {"a": {"w": torch.zeros(2)}, "a.w": torch.zeros(2)}
    ours, resumed = (Functional(optimizers.adam(**EAGER), params) for _ in range(2))
    ours.step({"a": {"w": torch.ones(2)}, "a.w": -torch.ones(2)})
    resumed.load(ours.save())
    same(resumed.state.mu, ours.state.mu)
    assert resumed.state.mu["a"]["w"][0] > 0 > resumed.state.mu["a.w"][0]
