"""Every optimizer, through every option, against Opake."""

import inspect

import opake.optimizers
import optree
import pytest
import torch

import opake_compile as oc
from helpers import FRONTS, SHAPES, Functional, close, no_sync, noised, paired, tensors, train
from table import COMPILED, EVERY_PRODUCT, TABLE

pytestmark = pytest.mark.usefixtures("float64")
STEPS = 30


def moved(grads, device):
    if hasattr(grads, "noisy_grads"):
        return oc.SecondMomentNoiseOutput(*(moved(stream, device) for stream in grads))
    return oc.NoisedPytree(
        optree.tree_map(lambda t: t.to(device), grads.pytree), 1.0, grads.noise_stddev
    )


def compare(case, backend, device):
    params = tensors(0, SHAPES)
    grads = [(paired if case.pair else noised)(step, SHAPES) for step in range(STEPS)]
    oracle = train(Functional(case.make(opake.optimizers), params), STEPS, grads.__getitem__)
    params = {name: param.to(device) for name, param in params.items()}
    grads = [moved(step, device) for step in grads]
    for front in FRONTS:
        ours = front(case.make(oc.optimizers, backend=backend), params)
        ours.step(grads[0])  # on a GPU, it compares each new kernel with eager
        with no_sync(device):
            train(ours, range(1, STEPS), grads.__getitem__)
        close(ours.params, oracle.params)
        if front is Functional and case.wrapper is not None:
            close(ours.state.x, oracle.state.x)


@pytest.mark.parametrize("case", COMPILED, ids=str)
def test_compiled_matches_opake(case, device):
    compare(case, "inductor", device)


@pytest.mark.parametrize("case", EVERY_PRODUCT, ids=str)
def test_eager_matches_opake(case, device):
    compare(case, "eager", device)


@pytest.mark.parametrize("name", [*(row.name for row in TABLE), "schedule_free"])
def test_a_call_of_opakes_is_a_call_of_ours(name):
    ours = inspect.signature(getattr(oc.optimizers, name)).parameters
    for at, theirs in enumerate(
        inspect.signature(getattr(opake.optimizers, name)).parameters.values()
    ):
        assert ours[theirs.name].default == theirs.default
        if theirs.kind != theirs.KEYWORD_ONLY:
            assert (list(ours)[at], ours[theirs.name].kind) == (theirs.name, theirs.kind)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("kind", ["tensor", "per group"])
def test_sigma_as_a_tensor_or_per_group(front, kind):
    params = {
        "head": tensors(0, {"w": (3, 4), "b": (4,)}),
        "body": [torch.ones(5), torch.ones(60, 40)],
    }
    groups = {("head", "w"): "a", ("head", "b"): "b", ("body", 0): "a", ("body", 1): "b"}

    def grads(step):
        torch.manual_seed(step)
        sigma = torch.tensor(0.5 + step / 20)
        if kind == "per group":
            sigma = opake.types.PerGroup(groups, {"a": 0.3 + step / 20, "b": 1.2 - step / 20})
        return opake.types.NoisedPytree(optree.tree_map(torch.randn_like, params), 1.0, sigma)

    options = {
        "noise_bias_correction": True,
        "update_rms_clip": 0.5,
        "decoupled_weight_decay": False,
    }
    oracle = train(Functional(opake.optimizers.adamw(**options), params), 10, grads)
    close(train(front(oc.optimizers.adamw(**options), params), 10, grads).params, oracle.params)
