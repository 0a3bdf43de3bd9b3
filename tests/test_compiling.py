"""What is compiled, how often, and what a step allocates."""

import math
import warnings
from unittest import mock

import pytest
import torch

import opake_compile as oc
from helpers import CORRECTED, EAGER, FRONTS, SHAPES, InPlace, close, noised, python, tensors, train
from opake_compile import _torch
from opake_compile.compiler import kernels, lowering
from opake_compile.optimizers import adafactor, adamw, schedule_free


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


def test_a_second_process_with_a_warm_cache_uses_its_own_number():
    script = (
        "import sys, torch, opake_compile as oc; p = torch.zeros(3); "
        "oc.compile(oc.optimizers.sgd(float(sys.argv[1])), [p]).step(grads=[torch.ones(3)]); "
        "print(p[0].item())"
    )
    assert [float(python("-c", script, lr)) for lr in (0.5, 0.25)] == [-0.5, -0.25]


@pytest.mark.parametrize("rule", [adamw, adafactor])
def test_fifty_models_all_run_compiled(rule, compiles, monkeypatch):
    def run(size, **more):
        shapes = {"a": (size, size + 1), "b": (size, size), "c": (200, 180 + size), "d": (size,)}
        ours = InPlace(rule(lr=size / 100, **CORRECTED, **more), tensors(size, shapes))
        return train(ours, 2, lambda step: noised(step, shapes)).params

    expected = [run(size, **EAGER) for size in range(2, 52)]
    monkeypatch.delattr(lowering.Function, "uncompiled")
    close(run(2), expected[0])
    first = compiles()
    close([run(size) for size in range(3, 52)], expected[1:])
    assert compiles() == first


def test_two_thousand_leaves_share_three_kernels_also_from_a_warm_cache(compiles):
    params = [torch.ones(1 + at % 50, 1 << at % 8) for at in range(2000)]
    for _ in range(2):
        with mock.patch.dict(kernels._FUNCTIONS, clear=True):
            oc.compile(adamw(update_rms_clip=1.0), params).step(grads=[p.clone() for p in params])
    assert compiles() == 2 * 3 and all((param < 1).all() for param in params)


@pytest.mark.parametrize("front", FRONTS)
def test_short_leaves_that_share_a_call(front):
    shapes = {f"w{at}": (1030 + at,) for at in range(71)}

    def grads(step):
        return tensors(step, shapes) | ({"w5": None} if step == 1 else {})

    close(
        *(train(front(adamw(**more), tensors(9, shapes)), 3, grads).params for more in ({}, EAGER))
    )
    assert oc.explain(adamw(), tensors(9, shapes)).cost.launches == 17 + 3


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
    ids=lambda opt: opt.recipe.name,
)
def test_a_step_in_place_allocates_nothing_the_size_of_a_leaf(opt):
    shapes = {"w": (400, 500)}
    ours, grads = (
        train(InPlace(opt, tensors(0, shapes)), 2, lambda s: noised(s, shapes)),
        noised(3, shapes),
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        ours.step(grads)
    assert 0 <= sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < 100_000
    for kernel in oc.explain(ours.optimizer).kernels:
        sizes = [
            line.split("(")[2]
            for line in kernel.source.splitlines()
            if "= empty_strided_cpu(" in line
        ]
        assert all(size.count("s") < 2 for size in sizes), sizes


def test_without_a_compiler_it_warns_once_and_runs(monkeypatch, request, compiles):
    monkeypatch.setattr(_torch, "has_cpp_compiler", lambda: False)
    lowering.can_compile.cache_clear()
    request.addfinalizer(lowering.can_compile.cache_clear)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = [
            train(InPlace(adamw(**more), tensors(0, SHAPES)), 3, lambda s: noised(s, SHAPES))
            for more in ({}, EAGER)
        ]
    assert ["no C++ compiler" in str(warning.message) for warning in caught] == [True]
    close(runs[0].params, runs[1].params)
    assert compiles() == 0
