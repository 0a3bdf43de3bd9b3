"""Each built-in rule, compiled to a binary for sm_90, and what can be read from that."""

import re
from functools import partial

import pytest
import torch

import opake_compile as oc
from helpers import CORRECTED
from opake_compile import optimizers
from opake_compile.optimizers import adafactor, adamw, sgd
from private_runs import plan
from table import TABLE

triton_on_cpu = pytest.importorskip("triton_on_cpu", reason="needs triton")
pytestmark = pytest.mark.filterwarnings("error:opake_compile")

RULES = {
    row.name: partial(
        getattr(optimizers, row.name),
        0.1,
        **row.numbers,
        **CORRECTED if CORRECTED in row.switches else {},
    )
    for row in TABLE
}
RULES |= {name: getattr(optimizers, name) for name in ("muon", "soap", "prodigy")}
RULES |= {
    "schedule_free": lambda **more: optimizers.schedule_free(adamw(**CORRECTED), **more),
    "weight_ema": lambda **more: optimizers.weight_ema(adamw(**CORRECTED), **more),
    "clip21_sgd2m": lambda privacy=None: optimizers.clip21_sgd2m(
        0.1, 0.5, 0.5, 1.0, 0.5 * bool(privacy)
    ),
}
VARIANTS = {
    "adamw, clipped": partial(adamw, update_rms_clip=1.0, grad_norm_clip=1.0, **CORRECTED),
    "adamw, 8 bits": partial(adamw, state_dtype=torch.int8, **CORRECTED),
    "adamw, bfloat16": partial(adamw, state_dtype=torch.bfloat16, **CORRECTED),
    "adamw, float64": partial(adamw, state_dtype=torch.float64, **CORRECTED),
}
CASES = [(name, noise) for name in RULES | VARIANTS for noise in (None, "independent")]
CASES += [
    (name, noise) for name in ("adamw", "adamw, 8 bits") for noise in ("banded", "lambda_cgd")
]
QUICK = [("adamw", "independent"), ("muon", None)]


def binaries(opt, *shapes):
    params = [torch.empty(shape, device="meta") for shape in shapes]
    report = oc.explain(opt, params, target="cuda")
    assert {kernel.language for kernel in report.kernels} == {"Triton"}
    sources = dict.fromkeys(kernel.source for kernel in report.kernels)
    return [binary for source in sources for binary in triton_on_cpu.build(source)]


def test_the_table_has_every_rule():
    others = {"adamax", "clip21_epsilon", "clip21_noise_stddev"}
    assert RULES.keys() == set(optimizers.__all__) - others


@pytest.mark.parametrize(
    ("name", "noise"),
    [pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.slow]) for case in CASES],
)
def test_it_builds_with_a_small_stack(name, noise):
    shapes = [(768, 3072)] + [(768,), (64, 64, 3, 3), (64, 3, 7, 7)] * (name == "adafactor")
    built = binaries((RULES | VARIANTS)[name](**{"privacy": plan(noise)} if noise else {}), *shapes)
    assert all(".target sm_90" in binary.asm["ptx"] for binary in built)
    assert max(map(triton_on_cpu.stack_bytes, built)) <= 256


@pytest.mark.parametrize(
    "shape",
    [(1,), *(pytest.param(s, marks=pytest.mark.slow) for s in [(), (1, 1), (1, 5), (5, 1)])],
    ids=str,
)
def test_every_store_has_a_mask_or_a_single_lane(shape):
    """Lanes that all update one element would race, and a late one would apply the step again."""
    code = "".join(binary.asm["ttir"] for binary in binaries(adafactor(), shape))
    stores = re.findall(r"tt\.store ([^:]*): (tensor<[\dx]*)?", code)
    assert stores
    for operands, lanes in stores:
        assert operands.count("%") == 3 or re.fullmatch(r"(tensor<(1x)+)?", lanes)


def test_triton_debug_does_not_take_the_ciphers_wrap_around_for_a_fault(monkeypatch):
    options = triton_on_cpu.gpu.OPTIONS
    monkeypatch.setattr(triton_on_cpu.gpu, "OPTIONS", options | {"debug": True})
    (binary,) = binaries(sgd(0.1, privacy=plan()), (64,))
    assert binary.metadata.debug and "overflow" not in binary.asm["ttir"]
