"""`soap`, beside a plain loop."""

import pytest
import torch

import opake_compile as oc
from bench.plain_soap import PlainSoap
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    InPlace,
    close,
    fit,
    loss_at,
    mlp,
    same,
    tensors,
    train,
)
from opake_compile.optimizers import soap

# The first Gram matrix of a longer side is singular, so rounding would choose its eigenvectors.
# Here each longer side is above the limit, and stays as it is.
SHAPES = {"scalar": (), "bias": (5,), "square": (6, 6), "twin": (6, 6), "conv": (4, 1, 2, 2)}
SHAPES |= {"wide": (4, 9), "tall": (9, 4), "unrotated": (8, 9)}


def grads_at(step, shapes=SHAPES):
    """One leaf starts late and misses steps, so it follows a count of its own."""
    grads = tensors(step + 1, shapes)
    return grads | ({"twin": None} if step in (0, 1, 5) else {})


def compare(front, shapes, every, backend):
    ours = front(soap(0.1, (0.8, 0.9), 1e-8, 0.2, every, 6, backend=backend), tensors(0, shapes))
    params = tensors(0, shapes)
    theirs = PlainSoap(params.values(), 0.1, (0.8, 0.9), 0.2, every, most=6)
    for step in range(11):
        ours.step(grads_at(step, shapes))
        for name, grad in grads_at(step, shapes).items():
            params[name].grad = grad
        theirs.step()
    close(ours.params, params)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("every", [1, 3])
def test_it_matches_the_loop(front, every):
    compare(front, SHAPES, every, "eager")


def test_the_kernels_match_the_loop():
    compare(InPlace, {"square": (6, 6), "twin": (6, 6)}, 3, "inductor")


def test_turning_the_gradients_turns_the_steps():
    """What sets SOAP apart from Adam, with no oracle."""
    left, right = (torch.linalg.qr(x).Q for x in tensors(9, {"l": (6, 6), "r": (6, 6)}).values())
    start = {"w": torch.zeros(6, 6, dtype=torch.float64)}
    plain, turned = (InPlace(soap(0.1, precondition_frequency=2, **EAGER), start) for _ in range(2))
    for step in range(6):
        plain.step(grads := tensors(step, {"w": (6, 6)}))
        turned.step({"w": left @ grads["w"] @ right})
    assert plain.params["w"].norm() > 0.1
    close(turned.params["w"], left @ plain.params["w"] @ right)


def test_it_trains_in_float32_with_singular_gram_matrices():
    model = mlp(torch.float32)
    before = loss_at(model, 0).item()
    fit(model, oc.compile(soap(0.03, **EAGER), model), [0] * 60)
    assert loss_at(model, 0).item() < before / 4


def test_it_resumes_within_a_period():
    opt = soap(0.1, precondition_frequency=3, **EAGER)
    unbroken = train(InPlace(opt, tensors(0, SHAPES)), 4, grads_at)
    resumed = InPlace(opt, unbroken.params)
    resumed.load(unbroken.save())
    same(*(train(run, range(4, 8), grads_at).params for run in (resumed, unbroken)))


def test_refusals():
    with pytest.raises(oc.RuleError, match="cannot be derived.*matmul"):
        oc.compile(soap(**CORRECTED), torch.nn.Linear(3, 2))
    for every in (0, 2.5):
        with pytest.raises(oc.ConfigurationError, match="precondition_frequency must be a whole"):
            soap(precondition_frequency=every)


@pytest.mark.parametrize("front", FRONTS)
def test_a_solver_that_fails_names_its_leaf(front, capsys):
    ours, grads = front(soap(**EAGER), tensors(0)), tensors(1)
    grads["twin"][0, 0] = torch.nan
    with pytest.raises(oc.ConfigurationError, match="soap failed on 'twin'.*skip_nonfinite=True"):
        ours.step(grads)
    assert not capsys.readouterr().err
    close(train(ours, 3).params, train(front(soap(**EAGER), tensors(0)), 3).params)
