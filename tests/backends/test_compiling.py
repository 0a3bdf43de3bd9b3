"""What is compiled, how often, and what a step allocates."""

import functools
import math
from unittest import mock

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
    python,
    same,
    scratch_bytes,
    tensors,
    train,
)
from opake_compile.backends import per_leaf
from opake_compile.optimizers import adafactor, adamw, clip21_sgd2m, schedule_free
from opake_compile.runtime.schedule import Schedule
from rules import lamb


def test_numbers_that_change_compile_nothing(compiles):
    runs = [
        InPlace(adamw(update_rms_clip=1.0, **CORRECTED, **more), tensors(0)) for more in ({}, EAGER)
    ]
    for step in range(12):
        for run in runs:
            numbers = {
                "lr": step % 3,
                "betas": (step / 12, 0.5),
                "weight_decay": step % 2,
                "eps": 1,
            }
            run.optimizer.param_groups[0].update(numbers, update_rms_clip=1 / (1 + step))
            run.step(noised(step).pytree, noise_stddev=step % 4)
        if step == 0:
            first = compiles()
    assert compiles() == first
    close(runs[0].params, runs[1].params)


def test_a_number_that_a_rule_takes_out_of_the_graph_is_still_not_compiled_in(compiles):
    @oc.rule
    def plain(g, p, state, lr):
        return -float(lr) * g

    params = {"w": torch.zeros(4)}
    optimizer = oc.compile(plain(1.0), params)
    for lr in (1.0, 2.0, 4.0):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step(grads={"w": torch.ones(4)})
    assert (params["w"] == -7).all() and compiles() <= 1


def test_a_second_process_uses_its_own_number_and_imports_no_compiler():
    script = (
        "import sys, torch, opake_compile as oc; p = torch.zeros(3); "
        "oc.compile(oc.optimizers.sgd(float(sys.argv[1])), [p]).step(grads=[torch.ones(3)]); "
        "print(p[0].item(), 'torch._inductor.graph' in sys.modules)"
    )
    assert python("-c", script, 0.5).startswith("-0.5")
    assert python("-c", script, 0.25).split() == ["-0.25", "False"]


@pytest.mark.parametrize("rule", [adamw, pytest.param(adafactor, marks=pytest.mark.slow)])
def test_fifty_models_all_run_compiled(rule, compiles, monkeypatch):
    def run(size, **more):
        shapes = {"a": (size, size + 1), "b": (size, size), "c": (200, 180 + size), "d": (size,)}
        ours = InPlace(rule(lr=size / 100, **CORRECTED, **more), tensors(size, shapes))
        return train(ours, 2, lambda step: noised(step, shapes)).params

    expected = [run(size, **EAGER) for size in range(2, 52)]
    monkeypatch.setattr(per_leaf, "_operands", None)
    close(run(2), expected[0])
    first = compiles()
    close([run(size) for size in range(3, 52)], expected[1:])
    assert compiles() == first


def test_two_thousand_leaves_take_one_call_a_stage():
    params = [torch.ones(1 + at % 50, 1 << at % 8) for at in range(2000)]
    optimizer = oc.compile(adamw(update_rms_clip=1.0), params)
    optimizer.step(grads=[p.clone() for p in params])
    cost = oc.explain(optimizer).cost
    assert (cost.kernels, cost.launches) == (2, 2) and all((param < 1).all() for param in params)


@pytest.mark.parametrize("front", FRONTS)
def test_gradients_that_come_and_go_take_no_new_plan(front):
    """A mixture of experts. The leaves' step counts drift apart for good."""
    shapes = {f"w{at}": (30 + at,) for at in range(40)} | {"long": (70_001,)}

    def grads(step):
        torch.manual_seed(step)
        own = tensors(step, shapes).items()
        return {name: g if not step or torch.rand(()) < 0.5 else None for name, g in own}

    with mock.patch.object(
        Schedule, "__init__", autospec=True, side_effect=Schedule.__init__
    ) as plans:
        ours = train(front(adamw(0.1), tensors(9, shapes)), 12, grads)
    assert plans.call_count == 1
    params = tensors(9, shapes)
    theirs = torch.optim.AdamW(params.values(), 0.1)
    for step in range(12):
        for name, grad in grads(step).items():
            params[name].grad = grad
        theirs.step()
    close(ours.params, params)


def test_a_group_for_each_leaf_is_traced_once_and_each_has_its_own_numbers():
    from opake_compile.tracing import tracer

    def run(make):
        params = list(tensors(0, {f"w{at}": (5,) for at in range(60)}).values())
        optimizer = make([{"params": [p], "lr": 0.1 / (1 + at)} for at, p in enumerate(params)])
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1 / n for n in range(1, 61)], 9)
        for _ in range(4):
            for param in params:
                param.grad = param.cos()
            optimizer.step()
            scheduler.step()
        return params

    with mock.patch.object(tracer, "_run_once", side_effect=tracer._run_once) as traces:
        ours = run(lambda groups: oc.compile(adamw(), groups))
    assert traces.call_count <= 4
    close(ours, run(torch.optim.AdamW))


@pytest.mark.parametrize(
    "opt",
    [adamw(update_rms_clip=0.1), adafactor(), lamb(), clip21_sgd2m(0.1, 0.5, 0.5, 1.0, 1.0, key=1)],
    ids=lambda opt: opt.config.name,
)
def test_results_do_not_depend_on_the_threads(opt, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    shapes, results = {"a": (700, 501), "b": (300, 200), "c": (99, 7)}, []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        ours = InPlace(opt, tensors(0, shapes, torch.float32))
        results.append(train(ours, 3, lambda step: tensors(step + 1, shapes, torch.float32)).params)
    same(results[0], results[1])
    same(results[0], results[2])


@pytest.mark.parametrize("shape", [(3000, 4001), (12_000_003,)])
def test_long_float32_sums_keep_their_precision(shape):
    opt = oc.rule(lambda g, p, state: g * 0 + oc.global_sum(g) / g.sum(0).mean())()
    grads = [torch.full(shape, 0.1)]
    close(opt.update(grads, opt.init(grads))[0][0].max().item(), math.prod(shape[1:]) * 1.0, 1e-4)


@pytest.mark.parametrize("front", FRONTS)
def test_bfloat16_gradients_with_float32_state(front):
    def run(convert, **more):
        ours = front(adamw(lr=0.1, **more), tensors(0, dtype=torch.float32))
        return train(
            ours,
            5,
            lambda step: {k: convert(g) for k, g in tensors(step, dtype=torch.bfloat16).items()},
        )

    close(run(lambda g: g).params, run(lambda g: g.float(), **EAGER).params, 1e-5)


@pytest.mark.parametrize(
    "opt",
    [
        adamw(update_rms_clip=1.0, **CORRECTED),
        adafactor(**CORRECTED),
        schedule_free(adamw(**CORRECTED)),
    ],
    ids=lambda opt: opt.config.name,
)
def test_a_step_in_place_allocates_nothing_the_size_of_a_leaf(opt):
    shapes = {"w": (400, 500)}
    ours, grads = (
        train(InPlace(opt, tensors(0, shapes)), 2, lambda s: noised(s, shapes)),
        noised(3, shapes),
    )
    assert allocated(lambda: ours.step(grads)) < 100_000
    assert scratch_bytes(opt, shapes, "cpu") < 100_000


def allocated(work):
    from opake_compile.runtime.allocation import Pool

    with (
        mock.patch.object(Pool, "allocate", autospec=True, side_effect=Pool.allocate) as pooled,
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        work()
    ours = sum(math.prod(call.args[1]) * call.args[2].itemsize for call in pooled.call_args_list)
    return ours + sum(max(0, event.self_cpu_memory_usage) for event in profile.events())


def test_a_temporary_that_is_planted_is_found():
    opt, shapes = oc.rule(lambda g, p, state: g + p.flip(0))(), {"w": (400, 500)}
    ours, grads = InPlace(opt, tensors(0, shapes)), tensors(1, shapes)
    ours.step(grads)
    assert allocated(lambda: ours.step(grads)) >= 400 * 500 * 8
    assert scratch_bytes(opt, shapes, "cpu") >= 400 * 500 * 4  # it explains a float32 model


def test_adafactor_keeps_no_factors_of_convolutions_between_stages():
    shapes = {f"conv{at}": (32, 48, 3, 3) for at in range(40)}
    ours = train(
        InPlace(adafactor(**CORRECTED), tensors(0, shapes)), 1, lambda s: noised(s, shapes)
    )
    grads = noised(1, shapes)
    assert allocated(lambda: ours.step(grads)) < sum(p.nbytes for p in ours.params.values()) / 10
    assert scratch_bytes(adafactor(**CORRECTED), {"w": (32, 48, 3, 3)}, "cpu") < 3 * 32 * 48 * 9 * 4


def test_a_rule_that_compiles_for_each_shape_says_so(caplog):
    caplog.set_level("INFO", "opake_compile")
    opt = oc.rule(lambda g, p, state: g - g.reshape(6, -1).mean(0).repeat(6).reshape(g.shape))()
    assert any("each shape" in note for note in oc.explain(opt, [torch.zeros(4, 9)]).notes)
    assert not oc.explain(adafactor(), [torch.zeros(4, 9)]).notes
