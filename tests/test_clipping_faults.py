"""Set-ups in which one record moves Opacus's clipped sum by more than the bound.

Under `make_private` each is right or refused. Where Opacus runs the set-up, the test first shows
the fault there, so that it is known to be one.
"""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from opacus.schedulers import ExponentialGradClip, ExponentialNoise
from torch import nn
from torch.utils import data

import opake_compile as oc
from helpers import close
from private_models import (
    BATCH,
    RECORDS,
    TOKENS,
    WORDS,
    Run,
    Task,
    bert,
    by_hand,
    clipped_sum,
    cnn,
    drawing,
    lora,
    mlp,
    opacus_shift,
    randint,
    randn,
    shift,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:key= makes", "ignore:Full backward hook", "ignore:Secure RNG"
)
MODES = ["hooks", "ghost"]


def is_refused(text, task, mode="hooks", after=lambda run: None, **options):
    """The set-up raises, at the latest in its first step, and no weight has changed."""
    run = None
    with drawing(range(RECORDS)), pytest.raises(oc.ConfigurationError, match=text):
        after(run := Run(task, mode, **options))
        run.train()
    if run is not None:
        close(run.bare.state_dict(), task.model.state_dict(), 0)


class Net(nn.Module):
    """A few layers, and a function that runs them."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.run(self, x)


def text_task(run, **layers):
    model = Net(run, embed=nn.Embedding(WORDS, 4), **layers)
    return Task(model, randint(WORDS, RECORDS, TOKENS), randint(3, RECORDS))


@pytest.mark.parametrize("criterion", [nn.MSELoss, nn.BCEWithLogitsLoss])
def test_a_ghost_loss_in_a_column_is_squeezed(criterion):
    task = mlp(outputs=1)
    task.y, task.criterion = (task.y[:, None] > 0).float(), criterion()
    assert opacus_shift(task, "ghost") > 3
    assert shift(task, "ghost") < 1.001
    close(clipped_sum(task, range(9), "ghost"), by_hand(task, range(9)), 2e-5)


def test_a_ghost_loss_of_any_other_shape_is_refused():
    task = mlp()
    task.y, task.criterion = randn(RECORDS, 3), nn.MSELoss()
    is_refused(r"shape \[rows\]; got 2 axes", task, "ghost")


def test_a_ghost_loss_combines_only_with_numbers_and_per_record_terms():
    task = mlp()
    task.loss = lambda model, c, x, y: 1 - (-c(out := model(x), y) * 3 - out[:, 0] ** 2) / 2
    close(clipped_sum(task, range(9), "ghost"), by_hand(task, range(9)), 2e-5)
    task.loss = lambda model, c, x, y: c(out := model(x), y) + 100 * out.var(0).sum()
    task.x[0] *= 10
    task.model[1] = nn.Identity()
    assert opacus_shift(task, "ghost") > 1.5
    is_refused("ties its records together", task, "ghost")


def test_ghost_clipping_takes_no_backward_but_its_criterions():
    task = lora()
    task.loss = lambda model, _, x, y: model(input_ids=x, labels=y).loss
    task.y = task.model(input_ids=task.x).logits.argmin(1)
    assert opacus_shift(task, "ghost") > 3
    is_refused("one backward pass", task, "ghost")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("passes", ["ours ours", "ours other", "other ours", ""])
def test_a_step_takes_exactly_one_backward(mode, passes):
    run = Run(mlp(), mode)
    before, (x, y) = run.weights(), next(iter(run.loader))
    with pytest.raises(oc.ConfigurationError, match="backward"):
        for whose in passes.split():
            (run.criterion if whose == "ours" else F.cross_entropy)(run.model(x), y).backward()
        run.optimizer.step()
    assert torch.equal(run.weights(), before)


@pytest.mark.parametrize("autocast", [False, True])
def test_ghost_clipping_refuses_a_weight_that_is_used_outside_its_layer(autocast):
    def run(net, x):
        with torch.autocast("cpu", enabled=autocast):
            return 5 * F.linear(net.mix(net.embed(x).mean(1)), net.embed.weight).float()

    task = text_task(run, mix=nn.Linear(4, 4))
    task.model.embed.weight.data *= 0.01
    assert opacus_shift(task, "ghost") > 3
    is_refused("'embed.weight' is used outside", task, "ghost")
    assert shift(task, "hooks", others=range(1, 4)) < 1.01


def test_ghost_clipping_refuses_a_layer_whose_output_a_hook_takes():
    def keep(layer, args, output):
        layer.kept = output

    task = mlp()
    task.model = Net(lambda net, x: net.all(x) + 9 * net.all[0].kept[:, :3], all=task.model)
    task.model.all[0].register_forward_hook(keep)
    task.y = task.model(task.x).argmin(1)
    del task.model.all[0].kept
    assert opacus_shift(task, "ghost") > 3
    is_refused("A forward hook takes or changes the output of 'all.0'", task, "ghost")


def test_ghost_clipping_refuses_layers_whose_norm_opacus_gets_wrong():
    task = cnn(padding_mode="replicate")
    task.x[0, :, 1:-1, 1:-1] = 0
    task.model[-1].requires_grad_(False)
    assert opacus_shift(task, "ghost") > 1.05
    is_refused("padding_mode", task, "ghost")

    task = mlp()
    task.loss = lambda model, criterion, x, y: criterion(model(x[:, None, None])[:, 0, 0], y)
    is_refused("three axes at most", task, "ghost")

    def patch(model):
        model[0].forward = lambda x: 9 * F.linear(x, model[0].weight, model[0].bias)
        return model

    is_refused("forward was replaced", mlp(), "ghost", wrap=patch)

    task = text_task(lambda net, x: net.head(net.embed(x).mean(1)), head=nn.Linear(4, WORDS))
    task.model.head.weight = task.model.embed.weight
    is_refused("is also 'embed.weight'", task, "ghost")
    close(clipped_sum(task, range(9)), by_hand(task, range(9)), 2e-5)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, gain=1.0):
        return x * self.scale * gain


def test_a_layer_of_ones_own_with_a_scalar():
    task, bounds = mlp(Scale()), [0.1, 0.1, 0.01, 0.1, 0.1]
    for mode in MODES:
        close(clipped_sum(task, range(9), mode), by_hand(task, range(9)), 2e-5)
    by_layer = clipped_sum(task, range(9), clipping="per_layer", max_grad_norm=bounds)
    close(by_layer, by_hand(task, range(9), bounds), 2e-5)
    task.model = Net(lambda net, x: net.scale(x[:, :3], gain=9.0), scale=Scale())
    task.y = task.model(task.x).argmin(1)
    assert opacus_shift(task, "ghost") > 3
    is_refused("must take one tensor", task, "ghost")


@pytest.mark.parametrize("mode", MODES)
def test_the_trained_layers_cannot_change(mode):
    task = mlp()
    task.model[0].requires_grad_(False)
    if mode == "ghost":

        def unfreeze(model):
            for param in model[0].parameters():
                param.requires_grad_().summed_grad = None

        assert opacus_shift(task, mode, before=unfreeze) > 1.05
    is_refused("frozen, unfrozen", task, mode, lambda run: run.bare.requires_grad_())
    is_refused("frozen, unfrozen", mlp(), mode, lambda run: run.bare[0].requires_grad_(False))


@pytest.mark.parametrize("mode", MODES)
def test_tokens_flattened_into_rows_are_refused(mode):
    def run(net, x):
        return net.head(net.embed(x).flatten(0, 1)).view(len(x), TOKENS, 3).mean(1)

    task = text_task(run, head=nn.Linear(4, 3))
    is_refused("'embed' saw fewer rows than 'head'", task, mode)
    task.model.embed.requires_grad_(False)
    if mode == "hooks":
        assert opacus_shift(task) > 2
    is_refused("more or fewer rows|another length", task, mode)


@pytest.mark.parametrize("mode", MODES)
def test_rows_must_be_the_batchs_records(mode):
    task = mlp()
    task.loss = lambda model, criterion, x, y: criterion(model(x.repeat(2, 1)), y.repeat(2))
    is_refused("more or fewer rows", task, mode)
    task = bert()
    task.loss = lambda model, criterion, x, y: criterion(model(input_ids=x).logits, y)
    is_refused("position_embeddings' saw fewer rows.*position_ids", task, mode)


class Centred(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        self.largest.copy_(x.detach().max())
        return x


@pytest.mark.parametrize("mode", MODES)
def test_statistics_of_the_batch_are_refused(mode):
    task = mlp(nn.BatchNorm1d(8).requires_grad_(False))
    task.x[0] *= 100
    assert opacus_shift(task, mode) > 2
    is_refused("'1' uses the batch's statistics", task, mode)
    task.model[1].eval()
    assert shift(task, mode) < 1.001
    is_refused("'1' uses the batch's statistics", task, mode, lambda run: run.model.train())
    is_refused("statistics", mlp(nn.BatchNorm1d(8, 1e-5, 0.1, False, False).eval()), mode)
    is_refused("batch_norm in training", mlp(Centred()), mode)
    is_refused("changed '1.largest'", mlp(Observer()), mode)
    task = text_task(lambda net, x: net.head(net.embed(x).mean(1)), head=nn.Linear(4, 3))
    task.model.embed.requires_grad_(False).max_norm = 0.5
    is_refused("With max_norm", task, mode)


def test_a_class_weighted_mean_is_refused():
    task, weight = mlp(), torch.tensor([1e3, 1.0, 1.0])
    task.y, task.criterion = (torch.arange(RECORDS) > 0).long(), nn.CrossEntropyLoss(weight)
    assert opacus_shift(task) > 3
    is_refused("weighted mean", task)
    is_refused("weighted mean", task, "ghost")
    task.loss = lambda model, _, x, y: F.nll_loss(model(x).log_softmax(1), y, weight)
    is_refused("weighted mean", task)
    task.loss = lambda model, _, x, y: F.cross_entropy(model(x), y, weight, reduction="none").mean()
    assert shift(task) < 1.001


def language_task(loss):
    """Record 0 is long, and all others have one token."""
    torch.manual_seed(0)
    task = text_task(lambda net, x: net.head(net.embed(x)), head=nn.Linear(4, WORDS))
    task.x = randint(2, RECORDS, 200)
    task.y = torch.full_like(task.x, -100)
    task.y[0], task.y[:, 0] = 5, 1
    task.loss = lambda model, criterion, x, y: loss(criterion, model(x), y)
    return task


def token_losses(logits, y):
    return F.cross_entropy(logits.transpose(1, 2), y, reduction="none")


@pytest.mark.parametrize(
    "loss",
    [
        lambda criterion, logits, y: criterion(logits.flatten(0, 1), y.flatten()),
        lambda _, logits, y: token_losses(logits, y).sum() / (y >= 0).sum(),
        lambda criterion, logits, y: criterion(logits[y >= 0], y[y >= 0]),
        lambda _, logits, y: token_losses(logits, y)[y >= 0].mean(),
    ],
)
def test_a_mean_over_the_batchs_tokens_is_refused(loss):
    task = language_task(loss)
    assert opacus_shift(task, bound=2.0) > 3
    is_refused("average each record's own tokens", task)


def test_a_models_own_token_mean_is_refused():
    task = language_task(None)
    task.model = Net(
        lambda net, xy: F.cross_entropy(net.inner(xy[0]).transpose(1, 2), xy[1]), inner=task.model
    )
    task.loss = lambda model, _, x, y: model((x, y))
    is_refused("average each record's own tokens", task)


def test_each_records_own_token_mean_is_right():
    task = language_task(
        lambda _, logits, y: (token_losses(logits, y).sum(1) / (y >= 0).sum(1)).mean()
    )
    expected = by_hand(task, range(9))
    close(clipped_sum(task, range(9)), expected, 2e-5)
    task = language_task(lambda c, logits, y: c(logits.flatten(0, 1), y.flatten(), shape=y.shape))
    close(clipped_sum(task, range(9), "ghost"), expected, 2e-5)


def test_a_reduction_other_than_the_stated_one_is_refused():
    task = mlp()
    is_refused("The loss is a mean", task, loss_reduction="sum")
    task.criterion.reduction = "sum"
    is_refused("The loss is a sum", task)
    task.loss = lambda model, criterion, x, y: 0.02 * criterion(model(x), y) + 1
    is_refused("The loss is a sum", task)
    task.loss = lambda model, criterion, x, y: criterion(model(x), y) / len(x)
    assert shift(task) < 1.001


def test_a_loss_that_broadcasts_over_records_is_refused():
    task = mlp(outputs=1)
    task.y, task.criterion = task.y.float(), nn.MSELoss()
    is_refused("broadcasts", task)
    task.criterion = lambda output, y: ((y - output) ** 2).mean()
    is_refused("broadcasts", task)


def test_a_mean_over_a_length_that_varies_is_refused():
    run = Run(language_task(lambda _, logits, y: token_losses(logits, y).mean()))
    batches = iter(run.loader)
    run.step([part[:, :5] for part in next(batches)])
    with pytest.raises(oc.ConfigurationError, match="each record's own tokens"):
        run.step([part[:, :6] for part in next(batches)])


def test_a_loss_of_several_per_record_terms_is_right():
    def loss(model, criterion, x, y):
        terms = criterion(out := model(x), y), out.square().mean(), 0.5 * out.abs().sum() / len(x)
        return torch.stack(terms).mean() / 2 + out.softmax(1).sum() / out.numel()

    task = mlp()
    task.loss = loss
    close(clipped_sum(task, range(9), max_grad_norm=9.0), by_hand(task, range(9), 9.0), 2e-5)
    assert Run(task).train(3).optimizer.epsilon() > 0


def test_no_loss_goes_unchecked():
    task, weight = mlp(), torch.tensor([1e3, 1.0, 1.0])
    task.model = Net(lambda net, x: SimpleNamespace(logits=net.inner(x)), inner=task.model)
    task.loss = lambda model, _, x, y: F.cross_entropy(model(x).logits, y, weight)
    is_refused("weighted mean", task)
    task.loss = lambda model, _, x, y: F.cross_entropy(model.inner(x), y, weight)
    is_refused("could not be checked", task)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (2, 3, 1, 0)])
def test_images_in_any_memory_layout(mode, order):
    def loss(model, criterion, x, y):
        back = torch.tensor(order).argsort().tolist()
        return criterion(model(x.permute(order).contiguous().permute(back)), y)

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 3, 2), nn.Flatten())
    task = Task(model, randn(RECORDS, 3, 4, 4), randint(3, RECORDS), loss)
    expected = by_hand(task, range(9))
    model.to(memory_format=torch.channels_last)
    close(clipped_sum(task, range(9), mode), expected, 2e-5)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_ghost_clipping_refuses_a_hook_on_a_gradient(register):
    def hook(run):
        getattr(run.bare[0].weight, register)(lambda _: None)

    is_refused("'0.weight' has a hook on its gradient", mlp(), "ghost", hook)


def test_ghost_clipping_leaves_no_norms_on_the_model():
    assert not hasattr(Run(mlp(), "ghost").train().model, "per_sample_gradient_norms")


def test_tokens_that_cancel_do_not_hide_a_records_ghost_norm():
    def pool(net, x):
        return (net.score(x).softmax(1) * (x - x.mean(1, keepdim=True))).sum(1)

    task = Task(Net(pool, score=nn.Linear(4, 1)), 1e4 + randn(RECORDS, 8, 4), randint(4, RECORDS))
    nn.init.zeros_(task.model.score.weight)
    assert max(clipped_sum(task, [record], "ghost").norm() for record in range(8)) < 0.1
    assert opacus_shift(task, "ghost") > 2


@pytest.mark.parametrize(
    "write",
    [
        lambda layer, x: layer.counts.data.add_((x > 0).sum()),
        lambda layer, x: layer.queue[: len(x)].copy_(x),
        lambda layer, x: layer.shift.copy_(x.mean()),
        lambda layer, x: setattr(layer, "later", x.mean()),
    ],
)
def test_a_forward_pass_keeps_nothing_in_the_model(write):
    def run(net, x):
        net.cache = torch.arange(3.0)
        if net.writes:
            write(net, x)
        return net.inner(x)

    task = mlp()
    task.model = net = Net(run, inner=task.model)
    net.register_buffer("counts", torch.zeros((), dtype=torch.int64))
    net.register_buffer("queue", torch.zeros(20_000, 5))
    net.register_buffer("later", None)
    net.register_buffer("cache", None, persistent=False)
    net.shift, net.writes = nn.Parameter(torch.zeros(()), requires_grad=False), False
    (started := Run(task).train()).bare.writes = True
    with pytest.raises(oc.ConfigurationError, match="The forward pass changed"):
        started.train()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("zero_grad", [lambda run: run.model.zero_grad(), lambda run: None])
def test_a_step_consumes_the_sum(mode, zero_grad):
    run = Run(mlp(), mode)
    for batch in run.loader:
        zero_grad(run)
        run.backward(batch)
        run.optimizer.step()
        for param in run.bare.parameters():
            assert param.grad is param.grad_sample is param.summed_grad is None
    assert torch.equal(run.weights(), Run(mlp(), mode).train(3).weights())


@pytest.mark.parametrize(
    "options", [{}, {"mode": "ghost"}, {"clipping": "per_layer", "max_grad_norm": [0.05] * 4}]
)
def test_a_clip_scheduler_moves_the_clip_and_the_noise_together(options):
    def train(run):
        ExponentialGradClip(run.optimizer, gamma=0.1).step()
        run.train()

    assert 0.99 < shift(mlp(), bound=0.01, train=train, **options) < 1.001
    plain, scheduled = Run(mlp(), **options), Run(mlp(), **options)
    start = plain.weights()
    with drawing([]):
        plain.train(), train(scheduled)
    close(scheduled.weights() - start, 0.1 * (plain.weights() - start), 1e-6)
    with pytest.raises(oc.ConfigurationError, match="fixes noise_multiplier"):
        ExponentialNoise(plain.optimizer, gamma=0.5)


def test_a_bound_that_changes_after_a_ghost_backward_waits_for_the_next():
    run = Run(mlp(), "ghost")
    run.backward(next(iter(run.loader)))
    run.optimizer.max_grad_norm = 1e-3
    run.optimizer.step()
    assert torch.equal(run.weights(), Run(mlp(), "ghost").train().weights())


@pytest.mark.parametrize("mode", MODES)
def test_16_bit_parameters_are_refused(mode):
    task = mlp()
    task.model.bfloat16()
    is_refused("'0.weight' is torch.bfloat16", task, mode)


def crowd():
    """Many records that pull one way, so that any rounding which they share adds up."""
    task = mlp(nn.Linear(8, 8).requires_grad_(False))
    task.x, task.y = task.x[:1] + 0.01 * randn(1000, 5), task.y[:1].expand(1000)
    return task


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("reach", ["the model", "the loss", "the step"])
def test_autocast_keeps_the_bound(mode, reduction, reach):
    def train(run):
        with torch.autocast("cpu", enabled=reach == "the step"):
            run.train()

    task = crowd()
    task.criterion.reduction = reduction
    expected = by_hand(task, range(9))
    if reach == "the model":
        task.loss = lambda model, c, x, y: c(torch.autocast("cpu")(model)(x), y) * 1.0
    else:
        task.loss = torch.autocast("cpu")(task.loss)
    if (mode, reduction) != ("hooks", "sum"):
        assert abs(opacus_shift(task, mode, loss_reduction=reduction) - 1) > 0.2
    settings = {"loss_reduction": reduction, "train": train}
    assert 0.99 < shift(task, mode, others=range(1, 1000), **settings) < 1.002
    close(clipped_sum(task, range(9), mode, **settings), expected, 0.02)


@pytest.mark.parametrize("mode", MODES)
def test_autocast_rounds_no_record_past_the_bound(mode):
    task = mlp(nn.Linear(8, 8).requires_grad_(False))
    task.model[-1].requires_grad_(False)
    task.loss = torch.autocast("cpu")(task.loss)
    for record in range(4):
        assert float(clipped_sum(task, [record], mode).norm()) == pytest.approx(0.1, rel=1e-4)


def test_a_16_bit_mean_keeps_its_scale_or_is_refused():
    task = crowd()
    expected = by_hand(task, range(9), 100.0)
    task.loss = torch.autocast("cpu")(task.loss)
    close(clipped_sum(task, range(9), max_grad_norm=100.0), expected, 0.05)
    run = Run(task)
    torch.autograd.backward(task.loss(run.model, run.criterion, *next(iter(run.loader))))
    with pytest.raises(oc.ConfigurationError, match="could not be checked"):
        run.optimizer.step()


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda d: data.DataLoader(d, 4, sampler=data.SubsetRandomSampler(range(8))), "Subset$"),
        (lambda d: data.DataLoader(d, 4, sampler=data.RandomSampler(d, num_samples=8)), "Subset$"),
        (lambda d: data.DataLoader(d, 4, sampler=list(range(8))), "Subset$"),
        (lambda d: data.DataLoader(d, batch_sampler=[[0, 1], [2, 3]]), "Subset$"),
        (lambda d: data.DataLoader(d, 4, sampler=data.DistributedSampler(d, 2, 0)), "Drop the"),
        (lambda d: data.DataLoader(data.ChainDataset([]), 4), "a length and an index"),
    ],
)
def test_a_loader_with_a_sampler_of_its_own_is_refused(make, text):
    task, settings = mlp(), {"max_grad_norm": 1, "epochs": 1, "delta": 1e-5, "noise_multiplier": 1}
    with pytest.raises(oc.ConfigurationError, match=text.replace("$", r"\.$")):
        loader = make(data.TensorDataset(task.x, task.y))
        oc.make_private(task.model, oc.optimizers.sgd(1.0), loader, **settings)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("task", [mlp, cnn])
def test_a_record_that_is_not_finite_adds_zero(task, value, mode):
    task = task()
    task.x[3].view(-1)[2] = value
    assert math.isnan(opacus_shift(task, mode))
    close(clipped_sum(task, range(6), mode), by_hand(task, [0, 1, 2, 4, 5]), 2e-5)
    assert not clipped_sum(task, [3], mode).any()


@pytest.mark.parametrize("task", [bert, lora])
def test_a_record_whose_loss_is_not_finite_adds_zero_in_a_bert(task):
    task = task()
    task.y = F.one_hot(task.y).float()
    task.y[3] = math.inf
    close(clipped_sum(task, range(6), "ghost"), by_hand(task, [0, 1, 2, 4, 5]), 2e-5)


@pytest.mark.parametrize("mode", MODES)
def test_a_leaf_that_the_batch_never_reached_counts_as_zero(mode):
    def run(net, x):
        net.dropped(x)
        rare = (x[:, :1] > 50).float()
        return net.main(x) + (rare * net.rare(x) if rare.any() else 0)

    task = mlp()
    task.model = Net(run, main=task.model, rare=nn.Linear(5, 3), dropped=nn.Linear(5, 2))
    task.x[0, 0] = 60
    for batch in (range(BATCH), range(1, BATCH)):
        close(clipped_sum(task, batch, mode), by_hand(task, batch), 2e-5)
    with drawing(range(BATCH), range(1, 4)):
        started = Run(task, mode)
        before = started.weights()
        assert (started.train(3).weights() != before).all()


def test_a_weight_that_only_bypasses_its_layer_is_not_left_untrained():
    task = mlp()
    task.model = Net(lambda net, x: net.a(x) + x @ net.b.weight.T, a=task.model, b=nn.Linear(5, 3))
    is_refused("'b.weight' has a gradient, but not from a call of its own", task)


def one_step(loss, stepper=None):
    model, x = nn.Linear(1, 1, bias=False), torch.ones(20, 1)
    other, before = torch.optim.SGD(model.parameters(), 0.1), model.weight.detach().clone()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, 9 * x), 20)
    private, optimizer, loader = oc.make_private(
        model,
        oc.optimizers.sgd(0.1, backend="eager"),
        loader,
        max_grad_norm=1.0,
        epochs=1,
        noise_multiplier=1.0,
        delta=1e-5,
    )
    for x, y in loader:
        loss(nn.functional.mse_loss(private(x), y)).backward()
        try:
            (other if stepper == "other" else optimizer).step()
        except oc.ConfigurationError:
            assert model.weight.equal(before)
            raise
    return optimizer.epsilon()


@pytest.mark.parametrize(
    "loss",
    [
        torch.sqrt,
        torch.log,
        lambda m: m * m,
        lambda m: m**2,
        lambda m: 1 / m,
        lambda m: (1 - (-m).exp()) * m,
    ],
)
def test_a_function_of_the_batchs_mean_is_refused(loss):
    with pytest.raises(oc.ConfigurationError, match="function of a sum or mean over the batch"):
        one_step(loss)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m: 3 * m - m + 1,
        lambda m: (m.exp(), m.double())[1],
        lambda m: torch.stack([m, m]).sum() * 2,
    ],
)
def test_a_linear_function_of_it_is_not_nor_one_that_is_only_logged(loss):
    assert one_step(loss) > 0


def test_the_scripts_earlier_optimizer_is_refused():
    with pytest.raises(oc.ConfigurationError, match="A SGD is stepping 'weight'"):
        one_step(lambda mean: mean, "other")
