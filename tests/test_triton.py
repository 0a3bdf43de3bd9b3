"""What can be proved of the GPU path without a GPU."""

import math
import multiprocessing
import os
import re
from unittest import mock

import pytest
import torch
from opake_compile.runtime.machine import Machine
from torch.utils._python_dispatch import TorchDispatchMode

import opake_compile as oc
from helpers import CORRECTED, EAGER, FRONTS, Functional, InPlace, close, tensors
from opake_compile.cli.models import gpt2, lora
from opake_compile.optimizers import adamw, clip21_sgd2m
from table import EVERYTHING_ON

triton_on_cpu = pytest.importorskip("triton_on_cpu", reason="needs triton")

MAKERS = {
    str(case): lambda case=case, **more: case.make(oc.optimizers, **more) for case in EVERYTHING_ON
}
MAKERS["clip21_sgd2m"] = lambda **more: clip21_sgd2m(0.1, 0.5, 0.5, 1.0, 0.5, key=1, **more)
SHAPES = {"bias": (7,), "wide": (5, 7), "twin": (5, 7), "large": (24, 40), "its twin": (40, 16)}


def meta(shapes, dtype=torch.float32):
    return {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def interpreter():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        yield lambda *args: pool.apply_async(interpreted, args).get(400)


def interpreted(name, front, dtype):
    def run(**more):
        ours = front(MAKERS[name](**more), tensors(0, SHAPES, dtype))
        for step in range(2):  # the signal dominates, so no coordinate sits where v = φ
            ours.step({k: 5 + g for k, g in tensors(step, SHAPES, dtype).items()}, noise_stddev=0.5)
        return ours

    with triton_on_cpu.interpret() as sources:
        ours = run()
    close(ours.params, run(**EAGER).params, 1e-6 if dtype == torch.float32 else 2**-7)
    return list(sources)


def assert_builds(source):
    for name, text in triton_on_cpu.kernels_in(source).items():
        configs, binary = triton_on_cpu.build(name, text)
        assert binary.asm["cubin"] and ".target sm_90" in binary.asm["ptx"]
        assert len(configs) == 1, "choosing among several would time them, and wait for the device"
        blocks = configs[0].kwargs | dict(re.findall(r"(\w+BLOCK): tl.constexpr = (\d+)", text))
        assert math.prod(map(int, blocks.values())) <= 64 * 32 * configs[0].num_warps
        assert not binary.metadata.enable_fp_fusion


@pytest.mark.parametrize(
    ("name", "front", "dtype"),
    [
        *((name, InPlace, torch.float32) for name in MAKERS),
        (str(EVERYTHING_ON[2]), Functional, torch.float32),
        (str(EVERYTHING_ON[2]), InPlace, torch.bfloat16),
    ],
    ids=str,
)
def test_the_source_matches_eager_and_builds_for_sm_90(interpreter, name, front, dtype):
    sources = interpreter(name, front, dtype)
    assert sources
    for source in sources:
        assert_builds(source)


@pytest.mark.parametrize("name", [name for name in MAKERS if "adafactor" not in name])
def test_one_launch_for_a_bucket_and_stage_and_no_temporary(name):
    report = oc.explain(MAKERS[name](), meta(lora()), target="cuda")
    (bucket,), stages = report.buckets, report.graphs[0].stages
    assert (
        len(bucket.leaves) == 420
        and len(report.kernels) == len(stages)
        and report.cost.uploads == 1
    )
    for kernel, stage in zip(report.kernels, stages, strict=True):
        temporaries = re.findall(r"= empty_strided_cuda\(\((.*?)\)", kernel.source)
        assert (kernel.language, kernel.calls) == ("Triton", 1)
        if stage.writes:
            assert (kernel.launches, temporaries) == (1, [])
        else:  # a sum is split among blocks, and a second launch adds up their results
            assert kernel.launches == 2 and not any("s" in size for size in temporaries)


def test_adafactor_keeps_nothing_the_size_of_a_leaf():
    report = oc.explain(
        oc.optimizers.adafactor(**CORRECTED), meta({"w": (768, 3072)}), target="cuda"
    )
    assert len(report.kernels) == 2 and report.kernels[-1].launches <= 3
    for kernel in report.kernels:
        for size in re.findall(r"= empty_strided_cuda\(\((.*?)\), \(", kernel.source):
            assert len(set(re.findall(r"s\d+", size))) < 2


def test_the_large_leaves_of_gpt2_share_launches():
    report = oc.explain(adamw(**CORRECTED), meta(gpt2()), target="cuda")
    assert [len(bucket.leaves) for bucket in report.buckets] == [50, 98]  # in the model's order
    assert report.cost.launches == 6 + 1 + 1  # 50 = 6·8 + 2, and the small leaves
    assert_builds(max(report.kernels, key=lambda kernel: kernel.calls).source)


def test_a_leaf_past_32_bits_is_indexed_in_64():
    small, huge = (
        oc.explain(adamw(), meta({"w": (n,)}), target="cuda").kernels[0].source
        for n in (2**30, 2**31 + 16)
    )
    assert "tl.program_id(0).to(tl.int64)" in huge and "tl.program_id(0).to(tl.int64)" not in small
    assert_builds(huge)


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
        mock.patch.object(Machine, "upload", autospec=True, side_effect=Machine.upload) as upload,
        NoReads(),
    ):
        for _ in range(3):
            ours.step(meta(SHAPES), noise_stddev=number)
    assert upload.call_count == 3


def test_each_upload_has_memory_of_its_own():
    """The host may be steps ahead, so it must never write where an earlier copy still reads."""
    ours = InPlace(adamw(**EAGER), tensors(0))
    with mock.patch.object(Machine, "upload", autospec=True, side_effect=Machine.upload) as upload:
        for _ in range(3):
            ours.step(tensors(1))
    assert len({call.args[1].ctypes.data for call in upload.call_args_list}) == 3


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

    with (
        mock.patch.object(leaves, "describe", spread),
        mock.patch.object(Machine, "upload", autospec=True, side_effect=Machine.upload) as upload,
    ):
        close(run(), expected, 1e-14)
    assert upload.call_count == 2 * 3
