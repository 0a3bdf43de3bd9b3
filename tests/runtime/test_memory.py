"""Tensors that share, change or lose their memory, and steps that are interrupted."""

import _thread
import gc
import signal
import weakref
from unittest import mock

import pytest
import torch

import opake_compile as oc
from helpers import EAGER, InPlace, clone, close, fit, mlp, same, tensors
from opake_compile.optimizers import adamw, sgd
from opake_compile.runtime.planning import RunStage


def test_two_parameters_on_one_storage():
    """What `load_state_dict(assign=True)` makes of tied weights."""
    weights = torch.zeros(40)
    pair = [torch.nn.Parameter(weights), torch.nn.Parameter(weights)]
    pair[0].grad, pair[1].grad = torch.ones(40), torch.ones(40)
    for given in (pair, [{"params": pair}]):
        with pytest.raises(oc.ConfigurationError, match="'1' share"):
            oc.compile(sgd(1.0), given).step()
    assert not weights.any()


@pytest.mark.parametrize(
    "parts",
    [
        lambda w: [w[:30], w[20:]],
        lambda w: [w, w.view(5, 8).T],
        lambda w: [w[::2], w[::3]],
        lambda w: [w[::2], w[30:]],
        lambda w: [w[:1].expand(5)],
    ],
)
def test_parameters_that_overlap_are_refused(parts):
    params = parts(weights := torch.zeros(40))
    with pytest.raises(oc.ConfigurationError, match="share memory"):
        oc.compile(sgd(1.0), params).step(grads=[torch.ones(p.shape) for p in params])
    assert not weights.any()


@pytest.mark.parametrize("parts", [lambda w: w.split(8), lambda w: w.view(8, 5).unbind(1)])
def test_parameters_that_only_lie_side_by_side(parts):
    params = list(parts(weights := torch.zeros(40)))
    oc.compile(sgd(1.0), params).step(grads=[torch.ones(8)] * 5)
    assert weights.eq(-1).all()


def test_a_gradient_that_is_another_leafs_parameter():
    a, b = torch.ones(50), torch.full((50,), 3.0)
    oc.compile(sgd(1.0), [a, b]).step(grads=[b, a])
    assert a.eq(-2).all() and b.eq(2).all()


@pytest.mark.parametrize(
    "edit",
    [
        lambda state, m, v: state[m].t_(),
        lambda state, m, v: state[m].set_(state[m].flip(0)),
        lambda state, m, v: setattr(state[m], "data", 2 * state[m].T),
        lambda state, m, v: state.update({m: torch.stack([state[m]] * 2, -1)[..., 1]}),
        lambda state, m, v: state.update(step=torch.tensor(7.0)),
    ],
)
def test_state_that_is_edited_between_steps(edit):
    def run(make, *names):
        p = tensors(0, {"w": (16, 16)})["w"]
        optimizer = make([p])
        for step in range(4):
            p.grad = tensors(step, {"w": (16, 16)})["w"]
            optimizer.step()
            edit(optimizer.state[p], *names)
        return p

    close(
        run(lambda p: oc.compile(adamw(), p), "mu", "nu"),
        run(torch.optim.AdamW, "exp_avg", "exp_avg_sq"),
        1e-8,
    )


def test_one_tensor_put_in_for_two_states():
    runs = [InPlace(adamw(), tensors(0)) for _ in range(2)]
    for run, second in zip(runs, (lambda t: t, torch.clone), strict=True):
        run.step(tensors(1))
        for param, state in run.optimizer.state.items():
            state["mu"] = torch.zeros_like(param)
            state["nu"] = second(state["mu"])
        run.step(tensors(2))
    same(runs[0].params, runs[1].params)


def test_a_storage_that_was_freed():
    ours, grads = InPlace(adamw(), tensors(0)), tensors(1)
    ours.step(grads)
    before = clone(ours.params)
    grads["wide"].untyped_storage().resize_(0)
    with pytest.raises(oc.ConfigurationError, match="gradient of 'wide' has no memory"):
        ours.step(grads)
    same(ours.params, before)


@pytest.mark.parametrize("options", [{}, EAGER])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("after", range(4))
def test_a_signal_leaves_a_whole_step_or_none(options, number, after, request):
    """Two buckets read and then write. The signal comes after each of those four in turn."""
    old = signal.signal(number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, old))
    params = {"a": torch.zeros(9), "b": torch.zeros(9, dtype=torch.float64)}
    optimizer, calls, call = (
        oc.compile(sgd(1.0, update_rms_clip=9.0, **options), params),
        [],
        RunStage.__call__,
    )

    def interrupted(entry):
        calls.append(call(entry))
        if len(calls) == after + 1:
            _thread.interrupt_main(number)

    with mock.patch.object(RunStage, "__call__", interrupted), pytest.raises(KeyboardInterrupt):
        optimizer.step(grads={name: torch.ones_like(p) for name, p in params.items()})
    counts = [state["step"] for state in optimizer.state.values()]
    counts += [optimizer.param_groups[0]["opake_step"], *(-p[0].item() for p in params.values())]
    assert set(counts) == {after >= 2} and signal.getsignal(number) is signal.default_int_handler


def test_a_dropped_optimizer_frees_its_state_at_once_and_a_live_one_holds_no_gradient(request):
    model = mlp()
    optimizer = oc.compile(adamw(update_rms_clip=1.0), model)
    gc.disable()
    request.addfinalizer(gc.enable)
    fit(model, optimizer, 2)
    state, grad = map(weakref.ref, (optimizer.state[model[0].weight]["mu"], model[0].weight.grad))
    optimizer.zero_grad()
    assert grad() is None
    del optimizer
    assert state() is None
