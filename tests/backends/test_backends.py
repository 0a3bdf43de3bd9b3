"""The three back ends, and that nothing around them stops a training run."""

import os
import threading
import warnings
from unittest import mock

import pytest
import torch

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    SHAPES,
    Functional,
    InPlace,
    close,
    noised,
    python,
    tensors,
    train,
)
from opake_compile.backends import cache, cpu, lowering, per_leaf, selector, trial
from opake_compile.optimizers import adafactor, adamw, clip21_sgd2m, sgd


@pytest.fixture
def fresh(monkeypatch):
    """Nothing is known yet of the kernels or the warnings."""
    monkeypatch.setattr(lowering, "_CODE", {})
    monkeypatch.setattr(selector, "_warned", set())


def run(**options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = train(InPlace(sgd(0.1, 0.9, **options), tensors(0)), 3)
    close(ours.params, train(InPlace(sgd(0.1, 0.9, **EAGER), tensors(0)), 3).params)
    return ours, [str(w.message) for w in caught if str(w.message).startswith("opake_compile")]


def clipped_adamw(**more):
    return adamw(update_rms_clip=0.1, **CORRECTED, **more)


@pytest.mark.filterwarnings("error:opake_compile")
@pytest.mark.parametrize(
    ("front", "make", "shapes"),
    [
        (InPlace, clipped_adamw, SHAPES),
        pytest.param(Functional, clipped_adamw, SHAPES, marks=pytest.mark.slow),
        (InPlace, adafactor, {"a": (5, 7), "b": (9, 11)}),
        (
            InPlace,
            lambda **more: clip21_sgd2m(0.1, 0.5, 0.5, 1.0, 1.0, key=1, **more),
            {"a": (5, 7)},
        ),
    ],
)
def test_torch_compile_matches_eager(front, make, shapes):
    ours, eager = (
        train(front(make(backend=backend), tensors(0, shapes)), 3, lambda s: noised(s, shapes))
        for backend in ("torch.compile", "eager")
    )
    close(ours.params, eager.params)


@pytest.mark.filterwarnings("error:opake_compile")
@pytest.mark.parametrize("inside", sorted({False, per_leaf._COMPILES_STORES}))
def test_stores_of_torch_compile_keep_the_old_values(monkeypatch, inside):
    @oc.rule
    def delayed(g, p, state):
        newer, older = state.read("newer"), state.read("older")
        state.write("newer", g)
        state.write("older", newer)
        return older

    monkeypatch.setattr(per_leaf, "_COMPILES_STORES", inside)
    monkeypatch.setattr(per_leaf, "_COMPILED", {})
    ones = {"w": torch.ones(5)}
    ours = InPlace(delayed(backend="torch.compile"), ones)
    train(ours, 4, lambda step: {"w": torch.full((5,), 10.0 ** (step + 1))})
    close(ours.params, {"w": torch.full((5,), 111.0)})


def test_torch_compile_takes_over_from_a_torch_that_has_changed(fresh):
    with mock.patch.object(cache, "fetch", side_effect=ImportError("cannot import name 'moved'")):
        ours, (warning,) = run()
        assert "'moved'" in warning and "slower torch.compile" in warning and run()[1] == []
    report = oc.explain(ours.optimizer)
    assert report.backend == "torch.compile" and "'moved'" in str(report)


def test_eager_takes_over_where_torch_compile_fails(fresh, monkeypatch):
    def broken(*_, **__):
        return mock.Mock(side_effect=OSError("no luck"))

    monkeypatch.setattr("opake_compile.backends.per_leaf._COMPILED", {})
    monkeypatch.setattr(torch, "compile", broken)
    ours, (warning,) = run(backend="torch.compile")
    assert "no luck" in warning and oc.explain(ours.optimizer).backend == "eager"


def test_without_triton_the_cause_is_named(fresh, monkeypatch):
    monkeypatch.setattr(
        "opake_compile.backends.inductor.code_device", lambda _: torch.device("cuda")
    )
    monkeypatch.setattr("opake_compile.backends.gpu.find_spec", lambda _: None)
    monkeypatch.setattr(selector, "_torch_compile_works", lambda _: False)
    assert "Triton is not installed" in run()[1][0]


def test_on_an_untested_torch_a_wrong_kernel_is_caught_before_it_runs(fresh, monkeypatch):
    monkeypatch.setattr(trial, "TESTED", set())
    monkeypatch.setattr(selector, "_torch_compile_works", lambda _: False)
    assert run()[1] == []
    source = cpu.source
    monkeypatch.setattr(lowering, "_CODE", {})
    monkeypatch.setattr(cpu, "source", lambda code: source(code).replace(" * tmp", " + tmp"))
    assert "other numbers than eager" in run()[1][0]


def test_code_that_calls_a_library_has_a_trial_too(fresh, monkeypatch):
    def step():
        monkeypatch.setattr(lowering, "_CODE", {})
        ours = InPlace(oc.rule(lambda g, p, state: g @ g.T @ g)(), {"w": torch.zeros(3, 5)})
        ours.step({"w": torch.ones(3, 5)})
        close(ours.params, {"w": torch.full((3, 5), 15.0)})

    def wrong(code, build=cpu.library_call):
        call = build(code)
        return lambda args: (call(list(args)), args[-1].neg_())

    monkeypatch.setattr(trial, "TESTED", set())
    monkeypatch.setattr(selector, "_torch_compile_works", lambda _: False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "opake_compile")
        step()
    monkeypatch.setattr(cpu, "library_call", wrong)
    with pytest.warns(UserWarning, match="other numbers than eager"):
        step()


def test_a_passing_failure_of_inductor_is_not_remembered(fresh, monkeypatch, tmp_path):
    from opake_compile._torch import codegen

    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(selector, "_torch_compile_works", lambda _: False)
    with (
        mock.patch.object(codegen, "write_code", side_effect=RuntimeError("out of memory")),
        pytest.warns(UserWarning, match="out of memory"),
    ):
        oc.explain(sgd(0.1), tensors(0))
    report = oc.explain(sgd(0.1), tensors(0))
    assert report.backend == "inductor" and not report.notes and len(report.kernels) == 1


@pytest.mark.filterwarnings("error:opake_compile")
@pytest.mark.parametrize("less", [0, 1])
def test_a_trial_does_not_fail_on_a_divisor_of_its_own_making(fresh, monkeypatch, less):
    if less and torch.__version__ < "2.12":
        pytest.skip("Inductor of torch 2.11 also divides the lanes beyond a tensor's end")

    @oc.rule
    def rule(g, p, state):
        count = state.read("count", torch.full_like(p, 4, dtype=torch.int64))
        state.write("count", count + 1)
        return g * (torch.full_like(count, 12) // (count - less))

    monkeypatch.setattr(trial, "TESTED", set())
    ours = InPlace(rule(), {"w": torch.zeros(5)})
    ours.step({"w": torch.ones(5)})
    close(ours.params, {"w": torch.full((5,), 12.0 // (4 - less))}, 0)


def test_a_damaged_cache_entry_is_made_again(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    path, _ = cache.fetch("key", ".so", lambda: b"first" * 50)
    assert cache.fetch("key", ".so", lambda: b"second")[1] == b"first" * 50
    for damage in (lambda data: data[:100], lambda data: b"", lambda data: b"?" + data[1:]):
        path.write_bytes(damage(path.read_bytes()))
        assert cache.fetch("key", ".so", lambda: b"third" * 50)[1] == b"third" * 50
        assert path.read_bytes().startswith(b"third" * 50)


STEP = """
import warnings, torch, opake_compile as oc
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    p = {"w": torch.zeros(5000)}
    optimizer = oc.compile(oc.optimizers.sgd(1.0, update_rms_clip=9.0), p)
    for _ in range(2):
        optimizer.step(grads={"w": torch.ones(5000)})
assert p["w"].eq(-2).all()
print([str(w.message) for w in caught if str(w.message).startswith("opake_compile")])
"""


def test_a_cache_that_a_killed_job_left_damaged(tmp_path):
    python("-c", STEP)
    (tmp_path / "opake_compile").mkdir()
    for file in cache.folder().glob("*.*"):
        copy = tmp_path / "opake_compile" / file.name
        if file.suffix in (".so", ".code"):
            with file.open("rb") as whole:
                copy.write_bytes(whole.read(5000)[:-1])
        else:
            os.symlink(file, copy)
    assert python("-c", STEP, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).strip() == "[]"


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    out = python("-c", STEP, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "file/cache"))
    assert out.count("cannot be written") == 1


def test_without_a_compiler_it_warns_once_and_runs():
    out = python("-c", STEP, CXX="/nowhere/c++")
    assert out.count("back end cannot run") == 1 and "no C++ compiler" in out and "eager" in out


def test_the_import_and_a_step_survive_private_names_that_have_moved():
    prelude = """
import pkgutil
def gone(name): raise AttributeError(name)
pkgutil.resolve_name = gone
"""
    assert python("-c", "import torch" + prelude + STEP).strip() == "[]"


def test_the_users_settings_do_not_reach_our_kernels(monkeypatch, tmp_path):
    from torch._inductor import config

    def source():
        monkeypatch.setattr(lowering, "_CODE", {})
        with mock.patch.object(cache, "fetch", lambda key, suffix, make: (None, make())):
            return oc.explain(sgd(0.1), tensors(0)).kernels[0].source

    plain = source()
    with config.patch({"cpp.simdlen": 1, "cpp.threads": 5, "cpp_wrapper": True}):
        assert source() == plain and config.cpp.simdlen == 1


def test_another_thread_never_sees_our_changes_to_inductor():
    from torch._dynamo.convert_frame import compile_lock

    from opake_compile._torch.session import replaced, session

    class Owner:
        def answer(self):
            return "theirs"

    seen = []

    def look():
        seen.extend([Owner().answer(), compile_lock.acquire(blocking=False)])

    with session(), replaced(Owner, "answer", lambda _: "ours"):
        (other := threading.Thread(target=look)).start()
        other.join()
        assert (Owner().answer(), seen) == ("ours", ["theirs", False])
    assert Owner().answer() == "theirs"
