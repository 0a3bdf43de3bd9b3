"""What can be proved of the GPU path without a GPU."""

import multiprocessing
import os
import re
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    Functional,
    InPlace,
    close,
    scratch_bytes,
    tensors,
    train,
    without_trials,
)
from opake_compile.backends import lowering, table
from opake_compile.cli.models import gpt2, lora, resnet50
from opake_compile.optimizers import adafactor, adamw, clip21_sgd2m, muon, soap
from private_runs import plan
from table import EVERYTHING_ON
from test_noise import check_the_longer_radius, check_the_shortest_radius

triton_on_cpu = pytest.importorskip("triton_on_cpu", reason="needs triton")


@oc.rule
def noisy(g, p, state):
    return oc.gaussian(g, 1.0) - p


@oc.rule
def noisy_rows(g, p, state):
    omega = oc.gaussian(g, 1.0)
    return omega - omega.mean(-1, keepdim=True) - p


MAKERS = {
    str(case): lambda case=case, **more: case.make(oc.optimizers, **more) for case in EVERYTHING_ON
}
MAKERS["clip21_sgd2m"] = lambda **more: clip21_sgd2m(0.1, 0.5, 0.5, 1.0, 0.5, key=1, **more)
OTHERS = {
    "noisy": lambda **more: noisy(key=1, **more),
    "noisy_rows": lambda **more: noisy_rows(key=1, **more),
}
ADAMW = str(EVERYTHING_ON[2])
SHAPES = {"bias": (7,), "wide": (5, 7), "large": (64, 80), "odd": (71, 67)}


def meta(shapes, dtype=torch.float32):
    return {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def interpreter():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        yield lambda function, *args: pool.apply_async(function, args).get(400)


def interpreted(name, front, dtype):
    shapes = {"bias": (7,), "wide": (5, 7), "large": (2, 80)} if name == "noisy_rows" else SHAPES

    def run(**more):
        ours = front((MAKERS | OTHERS)[name](**more), tensors(0, shapes, dtype))
        for step in range(2):  # the signal dominates, so no coordinate sits where v = φ
            grads = {k: 5 + g for k, g in tensors(step, shapes, dtype).items()}
            grads["large"] = torch.cat([grads["bias"][:step], grads["large"].flatten()])[step:]
            grads["large"], before = grads["large"].view(-1, 80), seen.launches  # now unaligned
            ours.step(grads | {"wide": None} if step else grads, noise_stddev=0.5)
        return ours, seen.launches - before

    with triton_on_cpu.interpret() as seen, warnings.catch_warnings():
        warnings.filterwarnings("error", "opake_compile")
        ours, launches = run()
        report = oc.explain((MAKERS | OTHERS)[name](), ours.params, inplace=front is InPlace)
    assert launches == sum(kernel.launches for kernel in report.kernels)
    tolerance = {torch.float64: 1e-12, torch.float32: 1e-6, torch.bfloat16: 2**-7}[dtype]
    close(ours.params, run(**EAGER)[0].params, tolerance)
    return seen.sources, launches


@pytest.mark.parametrize(
    ("name", "front", "dtype"),
    [
        *((name, InPlace, torch.float32) for name in [*MAKERS, "noisy"]),
        pytest.param("noisy_rows", InPlace, torch.float32, marks=pytest.mark.slow),
        pytest.param("noisy", InPlace, torch.float64, marks=pytest.mark.slow),
        (ADAMW, Functional, torch.float32),
        (ADAMW, InPlace, torch.bfloat16),
    ],
    ids=str,
)
def test_the_source_matches_eager_and_builds_for_sm_90(interpreter, name, front, dtype):
    sources, launches = interpreter(interpreted, name, front, dtype)
    assert launches
    for source in sources:
        for binary in triton_on_cpu.build(source):
            assert binary.asm["cubin"] and ".target sm_90" in binary.asm["ptx"]
            assert not binary.metadata.enable_fp_fusion


def in_8_bits():
    """The interpreter takes a maximum one element at a time, so this is one small step."""
    shapes, codes = {"rows": (16, 256), "odd": (3, 60)}, dict.fromkeys(["mu", "nu"], torch.int8)
    options = {
        "privacy": plan(),
        "key": 0,
        "relative_floor": 0.1,
        "state_dtype": codes,
        **CORRECTED,
    }
    ours, eager = (
        InPlace(adamw(0.01, **options, **more), tensors(0, shapes, torch.float32))
        for more in ({}, EAGER)
    )
    eager.step(tensors(1, shapes, torch.float32), max_norm=0.3)
    ours.load(eager.save())
    for name, param in ours.params.items():
        param.copy_(eager.params[name])
    grads = tensors(2, shapes, torch.float32)
    grads["rows"][0, 0] = torch.inf
    eager.step(grads, max_norm=0.3)
    with triton_on_cpu.interpret() as seen, warnings.catch_warnings(), without_trials():
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.filterwarnings("error", "opake_compile")
        ours.step(grads, max_norm=0.3)
    torch.testing.assert_close(ours.params, eager.params, rtol=0, atol=1e-6, equal_nan=True)
    for mine, theirs in zip(*(run.save()["state"].values() for run in (ours, eager)), strict=True):
        for name in ("mu:signed", "nu:excess", "mu:scales", "nu:scales"):
            assert (mine[name] != theirs[name]).float().mean() < 0.002  # ties may fall either way
    return seen.sources


def test_8_bit_state_matches_eager_and_builds_for_sm_90(interpreter):
    sources = interpreter(in_8_bits)
    assert sources and all(b.asm["cubin"] for s in sources for b in triton_on_cpu.build(s))


def with_a_library(name, shape):
    make = {"muon": partial(muon, bfloat16=False), "soap": partial(soap, precondition_frequency=2)}

    def run(**more):
        ours = InPlace(make[name](0.1, **more), tensors(0, {"w": shape}))
        return train(ours, 4, lambda step: tensors(step + 1, {"w": shape})).params

    with triton_on_cpu.interpret() as seen, warnings.catch_warnings():
        warnings.filterwarnings("error", "opake_compile")
        close(run(), run(**EAGER), 1e-6)
    return seen.launches


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape"), [("muon", (9, 5)), ("soap", (5, 5))])
def test_the_source_around_a_librarys_calls_matches_eager(interpreter, name, shape):
    assert interpreter(with_a_library, name, shape)


def private_filter():
    def run(**more):
        opt = adafactor(0.1, privacy=plan(), key=0, **more)
        ours = InPlace(opt, tensors(0, {"w": (5, 4, 3, 3)}, torch.float32))
        ours.step(tensors(1, {"w": (5, 4, 3, 3)}, torch.float32), max_norm=1.0)
        return ours.params

    with triton_on_cpu.interpret() as seen, without_trials():
        close(run(), run(**EAGER), 1e-5)
    return seen.launches


@pytest.mark.slow
def test_sums_of_noise_over_a_filters_window_match_eager(interpreter):
    assert interpreter(private_filter)


def long_rows():
    opt, grads = (
        oc.rule(lambda g, p, state: g / g.norm())(),
        tensors(1, {"w": (2100,)}, torch.float32),
    )
    with (
        triton_on_cpu.interpret() as seen,
        mock.patch.object(lowering, "SHORT_ROW", 0),
        without_trials(),
    ):
        updates = opt.update(grads, opt.init(grads))[0]
    close(updates["w"], grads["w"] / grads["w"].norm(), 1e-6)
    return seen.launches


def test_many_blocks_share_the_sum_over_a_long_leaf(interpreter):
    assert interpreter(long_rows) == 3


def extreme_radii():
    with triton_on_cpu.interpret() as seen, without_trials():
        check_the_longer_radius()
        check_the_shortest_radius()
    return seen.launches


def test_the_longest_and_the_shortest_radii_keep_their_bits(interpreter):
    assert interpreter(extreme_radii) == 4


def test_aligned_leaves_are_loaded_and_stored_128_bits_at_a_time():
    for kernel in oc.explain(MAKERS[ADAMW](), meta(SHAPES), target="cuda").kernels:
        (binary,) = triton_on_cpu.build(kernel.source)
        assert re.search(r"ld\.global\S*\.v4\.b32", binary.asm["ptx"])
    assert re.search(r"st\.global\S*\.v4\.b32", binary.asm["ptx"])


def channels_last(params):
    layout = torch.channels_last
    return {k: p.contiguous(memory_format=layout) if p.ndim == 4 else p for k, p in params.items()}


def a_group_each(params):
    return [{"params": [p], "lr": 1 / (1 + at)} for at, p in enumerate(params.values())]


@pytest.mark.parametrize(
    "params",
    [meta(gpt2()), meta(lora()), channels_last(meta(resnet50())), a_group_each(meta(lora()))],
    ids=["gpt2", "lora", "channels_last", "groups"],
)
@pytest.mark.parametrize(("options", "launches"), [({}, 1), ({"update_rms_clip": 1.0}, 3)])
def test_launches_of_an_elementwise_rule(params, options, launches):
    cost = oc.explain(
        adamw(**CORRECTED, **options),
        [*map(dict, params)] if type(params) is list else params,
        target="cuda",
    ).cost
    assert (cost.launches, cost.uploads) == (launches, 1)


def test_launches_with_8_bit_state():
    report = oc.explain(adamw(state_dtype=torch.int8, **CORRECTED), meta(gpt2()), target="cuda")
    assert report.cost.launches <= 8 and not report.notes


def test_one_launch_for_each_dtype():
    params = meta(lora()) | meta(gpt2(), torch.bfloat16)
    assert oc.explain(adamw(**CORRECTED), params, target="cuda").cost.launches == 2


@pytest.mark.parametrize("shapes", [gpt2(), lora()], ids=["gpt2", "lora"])
def test_launches_of_adafactor(shapes):
    report = oc.explain(adafactor(**CORRECTED), meta(shapes), target="cuda")
    assert report.cost.launches <= 20 and not report.notes


@pytest.mark.parametrize("name", MAKERS)
def test_no_stage_has_a_temporary_the_size_of_a_leaf(name):
    most = 768 * 3072 * 4 // 20 if "adafactor" in name else 0
    assert scratch_bytes(MAKERS[name](), {"w": (768, 3072)}, "cuda") <= most


def test_a_temporary_that_is_planted_is_found():
    opt = oc.rule(lambda g, p, state: g + p.flip(0))()
    assert scratch_bytes(opt, {"w": (768, 3072)}, "cuda") >= 768 * 3072 * 4


def test_a_leaf_past_32_bits():
    """Chunks need no long index. A leaf that is one row gets code of its own."""
    flat = [oc.explain(adamw(), meta({"w": (n,)}), target="cuda") for n in (100, 2**31 + 16)]
    assert flat[0].kernels[0].source == flat[1].kernels[0].source
    opt = oc.rule(lambda g, p, state: g / g.abs().amax(0))()
    small, huge = (
        oc.explain(opt, meta({"w": (n, 2**16)}), target="cuda").kernels[0].source
        for n in (2**10, 2**15 + 1)
    )
    assert "block.to(tl.int64)" in huge and "block.to(tl.int64)" not in small
    assert triton_on_cpu.build(huge)


class NoReads(TorchDispatchMode):
    """Meta tensors have no values, so reading one raises. This also catches a copy to the host."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_cpu:
            assert not any(torch.is_tensor(arg) and arg.is_meta for arg in args), func
        return result


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_a_step_reads_nothing_on_the_host_and_uploads_once(name, on_device, front):
    number = torch.empty((), device="meta") if on_device else 0.1
    opt = MAKERS[name]()
    if on_device and name != "clip21_sgd2m":
        case = next(case for case in EVERYTHING_ON if str(case) == name)
        opt = case._replace(options=case.options | {"lr": number}).make(oc.optimizers)
    ours = front(opt, meta(SHAPES))
    with (
        mock.patch.object(table, "upload", side_effect=table.upload) as upload,
        NoReads(),
    ):
        for _ in range(3):
            ours.step(meta(SHAPES), noise_stddev=number)
    assert upload.call_count == 3


def test_each_upload_pins_memory_of_its_own():
    """The host may be steps ahead, so it must never write where an earlier copy still reads."""
    host, device = mock.Mock(), mock.Mock(is_cuda=True)
    table.upload(host, device)
    device.copy_.assert_called_once_with(host.pin_memory.return_value, non_blocking=True)


def test_capture_in_a_cuda_graph_is_refused():
    from opake_compile.runtime import leaves

    describe, ours = leaves.describe, InPlace(adamw(), tensors(0))
    with (
        mock.patch.object(
            leaves, "describe", lambda *a: describe(*a)._replace(device=triton_on_cpu.GPU)
        ),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
        pytest.raises(oc.ConfigurationError, match="captured in a CUDA graph"),
    ):
        ours.step(tensors(1))
    close(ours.params, tensors(0), 0)


def test_a_model_on_several_devices_has_one_rms():
    """`cpu:0` and `cpu:1` stand in for two devices: the plan keeps their leaves apart."""
    from opake_compile.runtime import leaves

    def run():
        ours = InPlace(adamw(0.1, update_rms_clip=0.1, **EAGER), tensors(0))
        for step in range(3):
            ours.step(tensors(step + 1))
        return ours.params

    expected, describe = run(), leaves.describe

    def spread(name, *rest):
        return describe(name, *rest)._replace(device=torch.device("cpu", len(name) % 2))

    with mock.patch.object(leaves, "describe", spread):
        close(run(), expected, 1e-14)
        assert oc.explain(adamw(**EAGER), tensors(0)).cost.uploads == 2
