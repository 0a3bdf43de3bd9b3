"""`weight_ema`, beside `torch.optim.swa_utils`."""

import pytest
import torch
import torchopt
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    Functional,
    InPlace,
    clone,
    close,
    fit,
    mlp,
    same,
    tensors,
    through_disk,
    train,
)
from opake_compile.optimizers import adam, adamw, weight_ema


def torchs(steps, decay):
    model = mlp()
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    weights = fit(model, optimizer, steps, lambda: averaged.update_parameters(model))
    return weights, dict(averaged.module.state_dict())


@pytest.mark.usefixtures("float64")  # TorchOpt takes its powers in the default dtype
@pytest.mark.parametrize(
    ("base", "decay", "backend"),
    [
        (adam, 0.8, "inductor"),
        (adam, 0.0, "eager"),
        (adam, 1.0, "eager"),
        (torchopt.adam, 0.8, "eager"),
    ],
)
def test_eval_publishes_torchs_average_and_train_undoes_it(base, decay, backend):
    model, (weights, average) = mlp(), torchs(6, decay)
    optimizer = oc.compile(weight_ema(base(0.1), decay, backend=backend), model)
    ours = clone(fit(model, optimizer, 6))
    close(ours, weights)
    optimizer.eval()
    close(dict(model.state_dict()), average)
    optimizer.train()
    same(dict(model.state_dict()), ours)


def test_it_resumes_from_eval_mode():
    model, opt = mlp(), weight_ema(adam(0.1), 0.8, **EAGER)
    fit(model, first := oc.compile(opt, model), 3)
    first.eval()
    second = oc.compile(opt, model)
    second.load_state_dict(through_disk(first.state_dict()))
    second.train()
    fit(model, second, range(3, 6))
    second.eval()
    close(dict(model.state_dict()), torchs(6, 0.8)[1])


def test_the_base_keeps_its_correction_and_its_clip():
    base = adamw(0.1, update_rms_clip=0.5, **CORRECTED, **EAGER)
    ours, plain = Functional(weight_ema(base, 0.5), tensors(0)), InPlace(base, tensors(0))
    first = clone(train(plain, 1).params)
    close(train(ours, 2).params, train(plain, [1]).params)
    close(ours.state.average, {name: (first[name] + plain.params[name]) / 2 for name in first})


@pytest.mark.filterwarnings("error")
def test_eval_warns_of_a_group_with_no_average():
    def trained(rule):
        model = mlp()
        named = list(model.named_parameters())
        groups = [{"params": named[::2], "rule": rule}, {"params": named[1::2]}]
        fit(model, optimizer := oc.compile(weight_ema(adamw(), **EAGER), groups), 2)
        return optimizer

    with pytest.warns(UserWarning, match="leaves '0.weight', '2.weight' unchanged") as caught:
        trained(adam()).eval()
    assert caught[0].filename == __file__
    trained(weight_ema(adam())).eval()


def test_a_decay_out_of_range_is_refused():
    with pytest.raises(oc.ConfigurationError, match=r"decay must lie in \[0, 1\]; got 1.5"):
        weight_ema(adam(), 1.5)
