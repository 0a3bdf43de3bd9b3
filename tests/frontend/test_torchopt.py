"""Inside TorchOpt's wrappers, and under autograd and vmap."""

import pytest
import torch
import torchopt

from helpers import CORRECTED, EAGER, SMALL, Functional, close, fit, loss_at, mlp, tensors, train
from opake_compile import optimizers

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("inplace", [False, True])
def test_in_a_chain(inplace):
    def run(adamw):
        opt = torchopt.chain(torchopt.clip_grad_norm(1.0), adamw, torchopt.transform.scale(0.5))
        params = tensors(0)
        state = opt.init(params)
        for step in range(4):
            updates, state = opt.update(tensors(step + 1), state, params=params, inplace=inplace)
            params = torchopt.apply_updates(params, updates)
        return params

    close(run(optimizers.adamw(0.1)), run(torchopt.adamw(0.1)))


def test_in_torchopts_optimizer():
    model, twin = mlp(), mlp()
    ours = fit(model, torchopt.Optimizer(model.parameters(), optimizers.adamw(0.1)), 5)
    close(ours, fit(twin, torch.optim.AdamW(twin.parameters(), 0.1), 5))


def test_in_a_meta_optimizer():
    def hypergradient(opt):
        model, weight = mlp(), torch.tensor(1.5, requires_grad=True)
        optimizer = torchopt.MetaOptimizer(model, opt)
        for step in range(3):
            optimizer.step(weight * loss_at(model, step) + model[0].bias.square().sum())
        return torch.autograd.grad(model(torch.ones(6)).sum(), weight)[0]

    close(
        hypergradient(optimizers.adam(0.1)),
        hypergradient(torchopt.adam(0.1, moment_requires_grad=True)),
    )


MAKERS = {
    "sgd": lambda lr, beta: optimizers.sgd(lr, beta),
    "adamw": lambda lr, beta: optimizers.adamw(lr, (beta, 0.9), update_rms_clip=0.5, **CORRECTED),
    "radam": lambda lr, beta: optimizers.radam(lr, (0.9, beta)),
    "adadelta": lambda lr, beta: optimizers.adadelta(lr, beta, 0.01, **CORRECTED),
    "adafactor": lambda lr, beta: optimizers.adafactor(lr, beta, **CORRECTED),
    "schedule_free": lambda lr, beta: optimizers.schedule_free(optimizers.adam(lr), beta=beta),
    "clip21_sgd2m": lambda lr, beta: optimizers.clip21_sgd2m(lr, beta, 0.5, 0.3, 0.1, key=1),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_hypergradient_matches_finite_differences(name):
    def final(lr, beta, start):
        opt, params = MAKERS[name](lr, beta), {"w": start}
        state = opt.init(params)
        for step in range(7 if name == "radam" else 4):
            grads = {"w": params["w"].sin() + tensors(step, {"w": (2, 3)})["w"]}
            # Finite differences take the same graphs, uncompiled.
            grads["w"].requires_grad_()
            with torch.enable_grad():
                updates, state = opt.update(grads, state, params=params, noise_stddev=0.05)
            params = {"w": params["w"] + updates["w"]}
        return params["w"]

    inputs = torch.tensor(0.1), torch.tensor(0.8), torch.randn(2, 3)
    assert torch.autograd.gradcheck(final, [x.requires_grad_() for x in inputs])


def test_parameters_that_merely_require_grad_leave_no_history():
    opt, params = (
        optimizers.schedule_free(optimizers.adamw()),
        {"w": torch.nn.Parameter(torch.ones(3))},
    )
    updates, state = opt.update({"w": torch.ones(3)}, opt.init(params), params=params)
    assert not any(t.requires_grad for t in torchopt.pytree.tree_leaves((updates, state)))


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_an_ensemble_under_vmap(name):
    opt = getattr(optimizers, name)(0.1, update_rms_clip=0.5, **EAGER)
    params, grads = tensors(0, lead=(3,)), [tensors(step + 1, lead=(3,)) for step in range(3)]
    state, start = torch.vmap(opt.init)(params), params
    for step in grads:
        updates, state = torch.vmap(lambda g, s, p: opt.update(g, s, params=p))(step, state, params)
        params = {key: params[key] + updates[key] for key in SMALL}

    def second(tree):
        return {key: value[1] for key, value in tree.items()}

    close(
        second(params), train(Functional(opt, second(start)), 3, lambda s: second(grads[s])).params
    )
