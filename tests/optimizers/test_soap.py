"""`soap`, beside a plain loop."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opake_compile as oc
from bench.plain_soap import PlainSoap
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    ROOT,
    InPlace,
    clone,
    close,
    differ,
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
    return grads | ({"twin": None} if step in (0, 1, 5) and "twin" in shapes else {})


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


def test_filters_match_the_loop():
    compare(InPlace, {"filter": (5, 4, 3, 3), "long": (3, 9, 2)}, 3, "eager")


def test_the_kernels_match_the_loop():
    compare(InPlace, {"square": (6, 6), "twin": (6, 6)}, 3, "inductor")


@pytest.mark.slow
def test_the_kernels_of_a_filter_match_the_loop():
    compare(InPlace, {"filter": (5, 4, 3, 3), "twin": (6, 5, 1, 1)}, 3, "inductor")


def test_the_bases_are_refreshed_at_steps_11_21_and_so_on():
    ours, refreshed, basis = InPlace(soap(**EAGER), tensors(0, {"w": (3, 3)})), [], torch.eye(3)
    for step in range(1, 23):
        ours.step(tensors(step, {"w": (3, 3)}))
        before, basis = basis, ours.save()["state"][0]["left_basis"]
        refreshed += [step] * differ(before.double(), basis)
    assert refreshed == [1, 11, 21]


def test_a_filter_has_a_basis_for_each_axis():
    state = soap().init({"w": torch.empty(512, 512, 3, 3, device="meta")})
    saved = oc.serialization.state_dict(state).values()
    shapes = sorted(tuple(value.shape) for value in saved if torch.is_tensor(value))
    assert shapes == [(3, 3)] * 4 + [(512, 512)] * 4 + [(512, 512, 3, 3)] * 2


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


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_solver_that_fails_on_the_last_axis_of_the_last_leaf_leaves_no_trace(backend):
    shapes = {"square": (6, 6), "twin": (6, 6)}
    ours = InPlace(soap(0.1, (0.8, 0.9), 1e-8, 0.2, 3, 6, backend=backend), tensors(0, shapes))
    train(ours, 2, lambda step: grads_at(step, shapes))
    before = clone(ours.params), ours.save()
    with FailingSolver(after=1), pytest.raises(torch.linalg.LinAlgError, match="on 'twin'"):
        ours.step(grads_at(2, shapes))
    same((ours.params, ours.save()), before)


def test_a_solver_that_fails_in_float32_is_no_obstacle():
    ours, exact = (
        InPlace(soap(0.1, **EAGER), tensors(0, {"w": (6, 6)}, dtype))
        for dtype in (torch.float32, torch.float64)
    )
    with FailingSolver(after=math.inf):
        train(ours, 3, lambda step: tensors(step + 1, {"w": (6, 6)}, torch.float32))
    train(exact, 3, lambda step: tensors(step + 1, {"w": (6, 6)}))
    close(ours.params["w"].double(), exact.params["w"], 1e-4)


class FailingSolver(TorchDispatchMode):
    """`eigh` fails in float32, and after some calls also in float64."""

    def __init__(self, after):
        super().__init__()
        self.left = after

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "eigh" in func.__name__ and args[0].is_cpu:
            self.left -= 1
            if self.left < 0 or args[0].dtype == torch.float32:
                raise torch.linalg.LinAlgError("it did not converge")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("kind", ["plain", "wrapped", "8-bit"])
def test_state_that_was_saved_with_filters_as_matrices_opens(kind, front):
    """The fixture is of release a25f94b. Its momentum and its Gram matrices carry over exactly."""
    old = torch.load(ROOT / "tests/fixtures/soap_flattened.pt", weights_only=True)
    saved, params = (old[f"{kind} {front.__name__}"][key] for key in ("saved", "params"))
    options = {"max_precond_dim": 16, "state_dtype": torch.int8} if kind == "8-bit" else {}
    opt = soap(0.1, precondition_frequency=3, **{"max_precond_dim": 12} | options, **EAGER)
    driver = front(oc.optimizers.weight_ema(opt) if kind == "wrapped" else opt, params)
    driver.load(saved)
    state = driver.save() if front is not InPlace else oc.serialization.state_dict(driver.optimizer)
    assert state["step"] == 8
    if kind != "8-bit":
        flat, head = old[f"{kind} Functional"]["saved"], "state/" + "inner." * (kind == "wrapped")
        close(state[f"{head}mu/filter"].flatten(1), flat[f"{head}mu/filter"])
        close(state[f"{head}axis0/filter"], flat[f"{head}left/filter"])
        close(state[f"{head}axis1/filter"].trace(), flat[f"{head}right/filter"].trace(), 1e-6)
        close(state[f"{head}nu/filter"].sum(), flat[f"{head}nu/filter"].sum(), 1e-6)
        close(state[f"{head}right_basis/matrix"], flat[f"{head}right_basis/matrix"])
    driver.step({name: torch.ones_like(param) for name, param in params.items()})
    assert all(0 < (driver.params[name] - params[name]).abs().max() < 1 for name in params)
