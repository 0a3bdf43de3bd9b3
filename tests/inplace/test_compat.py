"""What stacks and users do to a `torch.optim.Optimizer` behind its back."""

import copy
import functools
import json
import math

import cloudpickle
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.optim import ZeroRedundancyOptimizer

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    Functional,
    InPlace,
    close,
    fit,
    mlp,
    noised,
    tensors,
    through_disk,
    train,
)
from opake_compile.optimizers import adafactor, adamw, schedule_free


def ours(params, **options):
    return oc.compile(adamw(**options, **EAGER), params)


def swap_parameters(optimizer, model):
    fresh = mlp()
    optimizer.param_groups[0]["params"] = list(fresh.parameters())
    return fresh


def append_a_group(optimizer, model):
    first = optimizer.param_groups[0]
    settings = {key: value for key, value in first.items() if not key.startswith("opake_")}
    first["params"], rest = first["params"][:2], first["params"][2:]
    optimizer.param_groups.append(settings | {"params": rest, "lr": 0.1})


def replace_the_groups(optimizer, model):
    optimizer.param_groups = [
        {key: value for key, value in group.items() if not key.startswith("opake_")} | {"lr": 0.1}
        for group in optimizer.param_groups
    ]


EDITS = [
    append_a_group,
    replace_the_groups,
    lambda optimizer, _: optimizer.param_groups[0].update(maximize=True),
    lambda optimizer, _: optimizer.state.clear(),
    lambda optimizer, model: optimizer.state.pop(model[0].weight) and None,
    lambda optimizer, _: optimizer.load_state_dict(optimizer.state_dict() | {"state": {}}),
]


@pytest.mark.parametrize(("edit", "before"), [(swap_parameters, 0), *((edit, 2) for edit in EDITS)])
def test_an_edit_does_what_it_does_in_torch_also_through_a_checkpoint(edit, before):
    def run(make):
        optimizer = make((model := mlp()).parameters())
        fit(model, optimizer, before)
        model = edit(optimizer, model) or model
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
        fit(model, optimizer, range(2, 4))
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
        return fit(model, optimizer, range(4, 6))

    close(run(ours), run(torch.optim.AdamW))


@pytest.mark.parametrize("key", ["nesterov", "momentum", "capturable", "differentiable"])
def test_a_key_of_torchs_that_the_rule_lacks_is_refused_whenever_it_is_set(key):
    optimizer = ours(model := mlp())
    optimizer.param_groups[0][key] = False
    fit(model, optimizer, 1)
    optimizer.param_groups[0][key] = True
    with pytest.raises(oc.ConfigurationError, match=f"cannot honour {key}"):
        fit(model, optimizer, 1)


def test_state_under_torchs_name_is_refused():
    fit(model := mlp(), optimizer := ours(model), 1)
    optimizer.state[model[2].bias]["exp_avg"] = torch.zeros(3)
    with pytest.raises(oc.ConfigurationError, match="'2.bias' has 'exp_avg'"):
        fit(model, optimizer, 1)


def test_names_come_from_named_groups_or_from_the_module():
    model = mlp()
    optimizer = ours(model[0].named_parameters("0"))
    optimizer.add_param_group({"params": model[2].named_parameters("2")})
    names = list(dict(model.named_parameters()))
    assert list(oc.explain(optimizer).shapes) == names
    assert list(oc.explain(ours([{"params": model.parameters()}]), model).shapes) == names


@pytest.mark.parametrize(
    "settings",
    [
        OmegaConf.create("{lr: 0.01, betas: [0.75, 0.5]}"),
        json.loads('{"lr": 0.01, "betas": [0.75, 0.5]}'),
        {"lr": np.float64(0.01), "betas": np.float32([0.75, 0.5]), "maximize": np.False_},
        {"lr": np.array(0.01), "betas": torch.tensor([0.75, 0.5])},
    ],
)
@pytest.mark.parametrize("later", [False, True])
def test_numbers_from_other_libraries(settings, later):
    model, twin = mlp(), mlp()
    optimizer = ours(model, **{} if later else settings)
    optimizer.param_groups[0].update(settings if later else {})
    close(
        fit(model, optimizer, 3),
        fit(twin, torch.optim.AdamW(twin.parameters(), 0.01, (0.75, 0.5)), 3),
    )
    assert type(through_disk(optimizer.state_dict())["param_groups"][0]["lr"]) is float


def test_a_lazy_module():
    def run(make):
        torch.manual_seed(0)
        model = torch.nn.LazyLinear(3, dtype=torch.float64)
        optimizer = make(model.parameters())
        optimizer.load_state_dict(optimizer.state_dict())
        model(torch.zeros(1, 6, dtype=torch.float64))
        return fit(model, optimizer, 3)

    close(run(ours), run(torch.optim.AdamW))


BY_LABEL = oc.by_label(
    {"weight": oc.optimizers.muon(), "bias": adamw(**EAGER)},
    {name: name.partition(".")[2] for name in mlp().state_dict()},
)


@pytest.mark.parametrize(
    "opt",
    [
        adamw(**EAGER),
        schedule_free(adamw(**EAGER)),
        adamw(lambda step: 0.5**step, **EAGER),
        BY_LABEL,
    ],
)
def test_a_flattened_distributed_checkpoint(opt):
    options = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    fit(a := mlp(), first := oc.compile(opt, a), 2)
    second = oc.compile(opt, b := copy.deepcopy(a))
    saved = dcp.get_optimizer_state_dict(a, first, options=options)
    dcp.set_optimizer_state_dict(b, second, saved, options=options)
    close(fit(b, second, 2), fit(a, first, 2))


def test_the_place_of_a_groups_code_is_not_loaded():
    params = [torch.zeros(2)]
    saved = oc.compile(adamw(), [{"params": params, "rule": adamw(lambda step: 0.5)}]).state_dict()
    (plain := oc.compile(adamw(0.25), params)).load_state_dict(saved)
    assert plain.param_groups[0]["lr"] == 0.25 and "rule" not in plain.param_groups[0]


def test_a_rule_from_a_notebook_goes_through_cloudpickle():
    scope = {"oc": oc, "__name__": "__main__"}
    exec("@oc.rule\ndef plain(g, p, state, lr=0.1):\n    return -lr * g", scope)
    model, twin = mlp(), mlp()
    pair = cloudpickle.loads(cloudpickle.dumps((model, oc.compile(scope["plain"](**EAGER), model))))
    close(fit(*pair, 2), fit(twin, torch.optim.SGD(twin.parameters(), 0.1), 2))


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5),
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 100),
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9),
    ],
)
def test_a_schedule_function_under_a_scheduler(scheduler):
    optimizer = ours(model := mlp(), lr=lambda step: 0.1)
    with pytest.raises(oc.ConfigurationError, match="Choose one"):
        fit(model, optimizer, 1, scheduler(optimizer).step)


@pytest.mark.parametrize("value", [None, math.nan, -1.0])
def test_a_damaged_noise_variance(value):
    opt = adamw(**CORRECTED, **EAGER)
    saved, flat = (train(front(opt, tensors(0)), 1).save() for front in (InPlace, Functional))
    for holder, key in ((saved["state"][0], "nu_phi"), (flat, "state/nu_phi/bias")):
        holder.pop(key) if value is None else holder.update({key: value})
    with pytest.raises(oc.CheckpointError, match="'nu_phi' of 'bias'"):
        InPlace(opt, tensors(0)).load(saved)
    with (
        pytest.raises(oc.CheckpointError, match="nu_phi/bias")
        if value is not None
        else pytest.warns(match="nu_phi/bias")
    ):
        Functional(opt, tensors(0)).load(flat)


def test_a_checkpoint_from_just_after_the_correction_was_turned_on():
    first = InPlace(adamw(**EAGER), tensors(0))
    first.step(tensors(1))
    first.optimizer.param_groups[0].update(CORRECTED)
    first.step(noised(0).pytree | {"bias": None}, noise_stddev=1.0)
    second = InPlace(adamw(**CORRECTED, **EAGER), first.params)
    second.load(first.save())
    close(train(second, 2).params, train(first, 2).params)


@pytest.mark.parametrize(
    ("floor", "share"), [({"relative_floor": 1.0}, 0.5), ({"variance_floor": 13.0}, 0.75)]
)
def test_the_floored_share_counts_the_floor_in_force(floor, share):
    run = InPlace(adamw(**floor, **CORRECTED, **EAGER), [torch.zeros(4)])
    run.step([torch.tensor([1.0, 2.5, 4.0, 5.0])], noise_stddev=2.0)  # v − φ: −3, 2.25, 12, 21
    assert run.optimizer.diagnostics()["floored_share"] == share


def under_zero():
    def make(model, **options):
        return ZeroRedundancyOptimizer(
            model.parameters(), oc.optim.AdamW, lr=0.1, **options, **EAGER
        )

    with pytest.raises(oc.ConfigurationError, match="under ZeroRedundancyOptimizer"):
        make(mlp(), update_rms_clip=0.1)
    fit(model := mlp(), first := make(model), 2)
    first.consolidate_state_dict()
    saved = [first.state_dict() if torch.distributed.get_rank() == 0 else None]
    torch.distributed.broadcast_object_list(saved)
    (second := make(model)).load_state_dict(saved[0])
    close(
        fit(model, second, range(2, 4)),
        fit(twin := mlp(), torch.optim.AdamW(twin.parameters(), 0.1), 4),
    )


def under_fsdp1():
    def wrap(model, use_orig_params):
        return FSDP(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params)

    for opt, message in ((adafactor(), "flattened"), (adamw(update_rms_clip=1.0), "whole model")):
        with pytest.raises(oc.ConfigurationError, match=message):
            oc.compile(opt, wrap(mlp(), True).parameters())

    def resumed(make, use_orig_params):
        model = wrap(mlp(), use_orig_params)
        fit(model, first := make(model.parameters(), lr=0.1), 2)
        saved, second = FSDP.optim_state_dict(model, first), make(model.parameters(), lr=0.1)
        second.load_state_dict(FSDP.optim_state_dict_to_load(model, second, saved))
        return fit(model, second, range(2, 4))

    for use_orig_params in (True, False):
        corrected = functools.partial(ours, **CORRECTED)
        close(resumed(corrected, use_orig_params), resumed(torch.optim.AdamW, use_orig_params))


@pytest.mark.parametrize("body", [under_zero, under_fsdp1])
def test_ranks_that_each_step_a_part_of_the_model(ranks, body):
    ranks(2, body)
