"""`muon`, beside `torch.optim.Muon`."""

import inspect
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opake_compile as oc
from helpers import CORRECTED, EAGER, FRONTS, InPlace, close, tensors, through_disk, train
from opake_compile.optimizers import muon

SHAPES = {"tall": (12, 5), "wide": (5, 12), "square": (6, 6), "row": (1, 4)}


def torchs(steps, shapes=SHAPES, dtype=torch.float64, **settings):
    params = tensors(0, shapes, dtype)
    optimizer = torch.optim.Muon(params.values(), **settings)
    for step in range(steps):
        for name, grad in tensors(step + 1, shapes, dtype).items():
            params[name].grad = grad
        optimizer.step()
    return params, optimizer


@pytest.fixture
def unrounded(monkeypatch):
    """Without torch's cast to bfloat16, the two can be compared closely."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def test_the_arguments_are_torchs():
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
        for f in (muon, torch.optim.Muon)
    )
    assert ours[: len(theirs) - 1] == theirs[1:]


@pytest.mark.usefixtures("unrounded")
@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lr": 0.1, "nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"},
        {"lr": 0.1, "ns_coefficients": (1.5, -0.5, 0.1), "ns_steps": 2, "eps": 0.9},
    ],
)
def test_in_full_precision_it_matches(front, settings):
    ours = front(muon(**settings, bfloat16=False, **EAGER), tensors(0, SHAPES))
    train(ours, 4, lambda step: tensors(step + 1, SHAPES))
    close(ours.params, torchs(4, **settings)[0])


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_in_bfloat16_it_errs_about_as_much_as_torchs(backend, monkeypatch):
    shapes = {"w": (96, 48)}
    ours = InPlace(muon(1.0, 0.0, backend=backend), tensors(0, shapes, torch.float32))
    train(ours, 3, lambda step: tensors(step + 1, shapes, torch.float32))
    theirs = torchs(3, shapes, torch.float32, lr=1.0, weight_decay=0.0)[0]
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    exact = torchs(3, shapes, lr=1.0, weight_decay=0.0)[0]["w"]
    errors = [(params["w"] - exact).norm() for params in (ours.params, theirs)]
    assert 0.1 < errors[0] / errors[1] < 2


@pytest.mark.usefixtures("unrounded")
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("scale", [None, "match_rms_adamw"])
def test_a_filter_is_a_matrix_with_a_row_for_each_output_channel(backend, scale):
    shapes = {"1d": (5, 3, 2), "2d": (8, 3, 3, 3), "tall": (20, 2, 2, 2), "3d": (4, 1, 2, 3, 2)}
    params = tensors(0, shapes)
    params["2d"] = params["2d"].contiguous(memory_format=torch.channels_last)
    ours = InPlace(muon(0.1, adjust_lr_fn=scale, bfloat16=False, backend=backend), params)
    train(ours, 3, lambda step: tensors(step + 1, shapes))
    matrices = {name: (shape[0], math.prod(shape[1:])) for name, shape in shapes.items()}
    theirs = torchs(3, matrices, lr=0.1, adjust_lr_fn=scale)[0]
    close({name: param.flatten(1) for name, param in ours.params.items()}, theirs)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_cpu_without_bfloat16_instructions_multiplies_in_float32(backend, monkeypatch):
    def run(found, backend):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found, raising=False)
        ours = InPlace(muon(1.0, backend=backend), tensors(0, {"w": (96, 48)}, torch.float32))
        ours.step(grads := tensors(1, {"w": (96, 48)}, torch.float32))
        with Products() as seen:
            ours.step(grads)
        return seen.dtypes, ours.params

    narrow, expected = run({"amx_bf16": True}, "eager")
    wide, params = run({"avx2": True, "amx_bf16": False}, backend)
    assert (narrow, wide) == ([torch.bfloat16] * 15, [torch.float32] * 15)
    close(params, expected, 0.05)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.dtypes += [args[0].dtype] if func.overloadpacket is torch.ops.aten.mm else []
        return func(*args, **(kwargs or {}))


@pytest.mark.usefixtures("unrounded")
def test_it_resumes_from_torchs_checkpoint():
    params, theirs = torchs(2, lr=0.1, momentum=0.7)
    ours = InPlace(muon(bfloat16=False, **EAGER), params)
    ours.load(through_disk(theirs.state_dict()))
    train(ours, [2, 3], lambda step: tensors(step + 1, SHAPES))
    close(ours.params, torchs(4, lr=0.1, momentum=0.7)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ns_steps": 2.5}, "ns_steps must be a whole number"),
        ({"ns_steps": 100}, "ns_steps must be a whole number below 100"),
        ({"ns_coefficients": (1.0, 2.0)}, "ns_coefficients must be 3 numbers"),
        ({"adjust_lr_fn": "rms"}, "adjust_lr_fn must be one of"),
        (CORRECTED, "muon cannot honour noise_bias_correction"),
        ({}, "(?s)muon takes only matrices.*'bias'"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(oc.ConfigurationError, match=message):
        oc.compile(muon(**settings), torch.nn.Linear(2, 2))
