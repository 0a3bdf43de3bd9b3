"""`oc.make_private` as a training loop uses it. The faults of the clipping have their own file."""

import copy
import importlib.util
import math
from unittest import mock

import pytest
import torch
from opacus.optimizers import DPOptimizer
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import opake_compile as oc
from helpers import EAGER, close, through_disk
from private_models import (
    BATCH,
    RECORDS,
    Run,
    bert,
    by_hand,
    clipped_sum,
    cnn,
    drawing,
    lora,
    mlp,
    shift,
)

pytestmark = pytest.mark.filterwarnings("ignore:key= makes", "ignore:Full backward hook")
MODES = ["hooks", "ghost"]
refused = lambda text: pytest.raises(oc.ConfigurationError, match=text)  # noqa: E731


def split(run, size=3):
    return BatchMemoryManager(
        data_loader=run.loader, max_physical_batch_size=size, optimizer=run.optimizer
    )


def one_batch_in_parts(run):
    with split(run) as loader:
        for batch in loader:
            run.step(batch)
            if run.optimizer.param_groups[0]["opake_step"]:
                break


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", [mlp, cnn, bert, lora])
def test_a_step_takes_the_clipped_sum_and_one_record_moves_it_by_the_bound(task, mode):
    task = task()
    close(clipped_sum(task, range(9), mode), by_hand(task, range(9)), 2e-5)
    assert 0.999 < shift(task, mode, others=range(1, 9)) < 1.001


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "functorch"},
        {"wrap_model": False},
        {"mode": "ghost", "wrap_model": False},
        {"train": one_batch_in_parts},
        {"mode": "ghost", "train": one_batch_in_parts},
        {"clipping": "per_layer", "max_grad_norm": [0.1, 0.02, 30.0, 0.05]},
        {"loss_reduction": "sum", "max_grad_norm": 3.0},
        {"mode": "ghost", "loss_reduction": "sum", "max_grad_norm": 3.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_opacus_options_pass_through(options):
    task = mlp()
    task.criterion.reduction = options.get("loss_reduction", "mean")
    expected = by_hand(task, range(11), options.get("max_grad_norm", 0.1))
    close(clipped_sum(task, range(11), **options), expected, 5e-5)


@pytest.mark.parametrize("mode", MODES)
def test_a_model_that_is_one_layer(mode):
    task = mlp()
    task.model = nn.Linear(5, 3)
    close(clipped_sum(task, range(7), mode), by_hand(task, range(7)), 2e-5)
    with refused("itself a trained layer"):
        Run(task, wrap_model=False)


@pytest.mark.parametrize("mode", MODES)
def test_records_along_the_second_axis(mode):
    task = mlp()
    task.x = task.x[:, None].expand(-1, 4, -1) * torch.arange(4.0)[:, None]
    task.loss = lambda model, criterion, x, y: criterion(model(x.transpose(0, 1)).mean(0), y)
    close(clipped_sum(task, range(7), mode, batch_first=False), by_hand(task, range(7)), 2e-5)


@pytest.mark.parametrize(
    "options, sigma",
    [
        ({}, 1.5 * 0.1 / BATCH),
        ({"mode": "ghost"}, 1.5 * 0.1 / BATCH),
        ({"loss_reduction": "sum"}, 1.5 * 0.1),
        ({"clipping": "per_layer", "max_grad_norm": [1, 2, 2, 4]}, 1.5 * 5 / BATCH),
    ],
)
def test_an_empty_batch_is_a_step_of_noise_alone(options, sigma):
    task = mlp(outputs=2000)
    task.criterion.reduction = options.get("loss_reduction", "mean")
    run = Run(task, noise_multiplier=1.5, **options)
    before = run.weights()
    with drawing([]):
        run.train()
    assert float((run.weights() - before).std()) == pytest.approx(sigma, rel=0.03)
    assert run.optimizer.epsilon() == run.optimizer.plan.epsilon(1) > 0


@pytest.mark.parametrize("mode", MODES)
def test_the_dummy_row_of_an_empty_batch_counts_as_zero(mode):
    first, second = bert(), bert()
    second.x, second.y = second.x.flip(0), (second.y + 1) % 3
    with drawing([]):
        assert torch.equal(
            Run(first, mode).train(2).weights(), Run(second, mode).train(2).weights()
        )


@pytest.mark.parametrize("noise", [None, oc.privacy.banded(2), oc.privacy.lambda_cgd(0.5)], ids=str)
def test_the_whole_loop_spends_its_epsilon_and_stops(noise):
    opt = oc.optimizers.adamw(0.01, **EAGER)
    run = Run(mlp(), opt=opt, noise=noise, noise_multiplier=None, epsilon=3.0)
    assert isinstance(run.optimizer, DPOptimizer) and run.optimizer.epsilon() == 0
    seen = []
    run.optimizer.attach_step_hook(lambda optimizer: seen.append(optimizer.epsilon()))
    assert [sum(run.step(b) is None for b in run.loader) for _ in range(3)] == [3, 3, 0]
    assert len(run.loader) == 3 and seen == sorted(seen) and 2.99 < seen[-1] <= 3
    with refused("6 steps are taken"):
        run.optimizer.step()
    assert "one record added or removed" in oc.explain(run.optimizer).privacy


def test_groups_and_a_scheduler_reach_the_step():
    task, moves = mlp(), []
    model = task.model
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
    loader = DataLoader(TensorDataset(task.x, task.y), BATCH)
    settings = {
        "max_grad_norm": 1.0,
        "epochs": 1,
        "delta": 1e-5,
        "noise_multiplier": 1.0,
        "params": groups,
    }
    wrapped, optimizer, loader = oc.make_private(
        model, oc.optimizers.sgd(1.0, **EAGER), loader, **settings
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step % 2)
    for x, y in loader:
        before = copy.deepcopy(model.state_dict())
        optimizer.step(lambda x=x, y=y: task.criterion(wrapped(x), y).backward())
        scheduler.step()
        moves.append([k for k, v in model.state_dict().items() if not v.equal(before[k])])
    assert moves == [[], ["2.weight", "2.bias"], []]


@pytest.mark.parametrize("mode", MODES)
def test_a_resumed_run_takes_what_is_left(mode):
    def start():
        opt = oc.optimizers.adamw(0.01, **EAGER)
        return Run(mlp(), mode, opt, noise=oc.privacy.banded(3))

    unbroken, first, second = start().train(3).train(3), start().train(2), start()
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(through_disk(first.optimizer.state_dict()))
    assert [sum(second.step(b) is None for b in second.loader) for _ in range(3)] == [1, 3, 0]
    assert torch.equal(second.weights(), unbroken.weights())
    assert second.optimizer.epsilon() == unbroken.optimizer.epsilon()


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_step_t_takes_batch_t_however_far_the_loader_fetches_ahead(workers, in_parts):
    def start():
        task = mlp()
        task.x, task.y = task.x.repeat(3, 1), task.y.repeat(3)
        run = Run(task, loader={"num_workers": workers})
        return run, split(run, 2).__enter__() if in_parts else run.loader

    with drawing([0, 1, 2, 3], [4, 5, 6, 7]):  # of one size, so that the rows give nothing away
        (run, loader), (other, others_loader) = start(), start()
        next(batches := iter(loader))
        with refused("never stepped"):
            run.step(next(batches))
        run.step(batch := next(stale := iter(loader)))
        with refused("has no batch"):
            run.step(batch)
        next(iter(loader))
        with refused("void"):
            list(stale)
        for batch in loader:
            run.step(batch)
        with refused("has no batch"):
            run.step(batch)
        for batch in others_loader:
            other.step(batch)
    assert run.optimizer.param_groups[0]["opake_step"] == 9
    assert torch.equal(run.weights(), other.weights())


@pytest.mark.parametrize("mode", MODES)
def test_leaving_a_batch_half_way_counts_no_record_twice(mode):
    def train(run):
        with split(run) as loader:
            batches = iter(loader)
            if len((batch := next(batches))[0]) > 1:
                run.step(batch)
                next(batches)
        run.train()

    close(clipped_sum(mlp(), range(9), mode, train=train), by_hand(mlp(), range(9)), 2e-5)


@pytest.mark.parametrize("setting", ["lr", "momentum"])
def test_a_scheduler_that_counts_physical_batches_is_refused(setting):
    run = Run(mlp())
    with drawing(range(9)), split(run) as loader, refused("secret sizes"):
        for batch in loader:
            run.step(batch)
            run.optimizer.param_groups[0][setting] += 0.1


@pytest.mark.parametrize("mode", MODES)
def test_evaluating_copying_and_unwrapping_the_model(mode):
    run, other = Run(mlp(), mode).train(), Run(mlp(), mode).train(2)
    with torch.no_grad():
        run.model(run.task.x)
    run.model.eval()(run.task.x)
    copy.deepcopy(run.model)(run.task.x)
    run.model.train()
    assert torch.equal(run.train().weights(), other.weights())
    bare = run.model.to_standard_module()
    assert type(bare(run.task.x)) is torch.Tensor
    for module in bare.modules():
        assert not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


@pytest.mark.parametrize("mode", MODES)
def test_an_interrupted_forward_pass_leaves_nothing_behind(mode):
    run = Run(mlp(), mode)
    with mock.patch.object(nn.Tanh, "forward", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            run.train()
        nn.BatchNorm1d(5)(run.task.x)
    assert torch.equal(run.train().weights(), Run(mlp(), mode).train().weights())


def test_a_watched_output_acts_as_any_tensor():
    run = Run(mlp())
    output = run.model(run.task.x)
    loss = run.criterion(output, run.task.y)
    assert f"{loss:.2f}" == f"{loss.item():.2f}" and repr(output).startswith("tensor(")
    assert type(output.argmax(1)) is type(output.detach()) is torch.Tensor
    assert through_disk(loss) == loss.item()
    assert torch.cat([output, output]).shape == (2 * RECORDS, 3)


def test_a_grad_scaler_is_refused():
    run, scaler = Run(mlp()), torch.amp.GradScaler("cpu")
    x, y = next(iter(run.loader))
    scaler.scale(run.criterion(run.model(x), y)).backward()
    with refused("GradScaler"):
        scaler.step(run.optimizer)


@pytest.mark.parametrize(
    "options, text",
    [
        ({"clipping": "adaptive"}, "does not cover"),
        ({"mode": "ew"}, "does not cover"),
        ({"mode": "ghost", "clipping": "per_layer"}, "with ghost clipping"),
        ({"poisson_sampling": False}, "takes no poisson_sampling"),
        ({"noise_generator": torch.Generator()}, "takes no noise_generator"),
        ({"clipping": "per_layer"}, "each of the 4 trained"),
        ({"max_grad_norm": math.inf}, "finite"),
        ({"max_grad_norm": 0}, "above 0"),
        ({"epochs": 1.5}, "epochs must be an integer"),
        ({"epsilon": 1.0}, "got both"),
        ({"noise": oc.privacy.banded(4)}, "at most 3 bands"),
        ({"params": [nn.Parameter(torch.ones(1))]}, "no parameter of the model"),
        ({"criterion": nn.CrossEntropyLoss(reduction="sum")}, "Make them the same"),
        ({"wrap": nn.Module.eval}, "eval mode"),
        ({"wrap": nn.DataParallel}, "DataParallel"),
    ],
)
def test_what_the_plan_does_not_cover_is_refused(options, text):
    with refused(text):
        Run(mlp(), **options)


def test_a_refusal_leaves_the_model_usable_and_a_second_call_is_refused():
    task = mlp()
    data = Subset(TensorDataset(task.x, task.y), range(16))
    settings = {"max_grad_norm": 1.0, "epochs": 1, "delta": 1e-5, "noise_multiplier": 1.0}
    model, opt, loader = (
        task.model,
        oc.optimizers.sgd(1.0, **EAGER),
        DataLoader(data, 4, shuffle=True),
    )
    with pytest.raises(oc.InputTypeError, match="a rule that was called"):
        oc.make_private(model, torch.optim.SGD(model.parameters()), loader, **settings)
    with refused("'2.weight' requires grad, but params= leaves it out"):
        oc.make_private(model, opt, loader, params=model[0].parameters(), **settings)
    assert oc.make_private(model, opt, loader, **settings)[1].plan.records == 16
    with refused("hooks already"):
        oc.make_private(model, opt, loader, **settings)


def test_without_opacus_the_error_gives_the_install_command():
    absent = mock.patch.object(importlib.util, "find_spec", lambda name: None)
    with absent, pytest.raises(ImportError, match=r"pip install .opake-compile\[opacus\]"):
        Run(mlp())
