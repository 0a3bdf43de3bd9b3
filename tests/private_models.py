"""Small real models for `make_private`, and a way to measure how far one record moves a step."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import opake_compile as oc
from opake_compile.privacy.ledger import Ledger

RECORDS, BATCH, TOKENS, WORDS = 24, 8, 6, 30


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def randint(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def plain(model, criterion, x, y):
    return criterion(model(x), y)


@dataclass
class Task:
    """A model with its data. `loss` is the training loop's line that gives the loss."""

    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    loss: Callable = plain
    criterion: Callable = field(default_factory=nn.CrossEntropyLoss)


def mlp(*middle, outputs=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))
    return Task(model, 3 * randn(RECORDS, 5), randint(3, RECORDS))


def cnn(**conv):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1, **conv),
        nn.GroupNorm(2, 4),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(36, 3),
    )
    return Task(model, randn(RECORDS, 1, 6, 6), randint(3, RECORDS))


def bert_loss(model, criterion, x, y):
    positions = torch.arange(x.shape[1]).expand_as(x)
    return criterion(model(input_ids=x, position_ids=positions).logits, y)


def bert(lora=False):
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=WORDS,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=24,
        max_position_embeddings=TOKENS,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.3,
        num_labels=3,
    )
    model = transformers.BertForSequenceClassification(config)
    if lora:
        import peft

        adapters = peft.LoraConfig(
            task_type="SEQ_CLS", r=2, target_modules=["query", "value"], init_lora_weights=False
        )
        model = peft.get_peft_model(model, adapters)
    return Task(
        model.train(), 1 + randint(WORDS - 1, RECORDS, TOKENS), randint(3, RECORDS), bert_loss
    )


def lora():
    return bert(lora=True)


class Run:
    """A task under `make_private`, with plain SGD at a rate of 1 and noise that replays."""

    def __init__(self, task, mode="hooks", opt=None, loader=None, wrap=lambda m: m, **options):
        self.task, self.bare = task, copy.deepcopy(task.model)
        options = {
            "max_grad_norm": 0.1,
            "key": 0,
            "epochs": 2,
            "delta": 1e-5,
            "noise_multiplier": 1.0,
            "grad_sample_mode": mode,
        } | options
        if mode == "ghost":
            options.setdefault("criterion", task.criterion)
        loader = DataLoader(TensorDataset(task.x, task.y), BATCH, **loader or {})
        opt = opt or oc.optimizers.sgd(1.0, backend="eager")
        self.model, self.optimizer, *criterion, self.loader = oc.make_private(
            wrap(self.bare), opt, loader, **options
        )
        self.criterion = criterion[0] if criterion else task.criterion
        self.forward = self.model if isinstance(self.model, nn.Module) else self.bare

    def backward(self, batch):
        self.task.loss(self.forward, self.criterion, *batch).backward()

    def step(self, batch):
        self.optimizer.zero_grad()
        self.backward(batch)
        self.optimizer.step()

    def train(self, steps=1):
        for _, batch in zip(range(steps), self.loader, strict=False):
            self.step(batch)
        return self

    def weights(self):
        return torch.cat([p.detach().flatten() for p in self.bare.parameters() if p.requires_grad])


@contextlib.contextmanager
def drawing(*batches):
    """Make the sampler draw these batches, in a circle."""

    def batch(self, step):
        return torch.tensor(batches[step % len(batches)], dtype=torch.int64)

    with mock.patch.object(Ledger, "batch", batch):
        yield


def clipped_sum(task, indices, *args, train=Run.train, **options):
    """What one step on these records adds up: its move, less the move of its noise alone."""
    weights = []
    for batch in ([], list(indices)):
        with drawing(batch):
            train(run := Run(task, *args, **options))
        weights.append(run.weights().double())
    is_mean = options.get("loss_reduction", "mean") == "mean"
    return (weights[0] - weights[1]) * (BATCH if is_mean else 1)


def shift(task, *args, bound=0.1, others=range(1, RECORDS), **options):
    """How far adding record 0 to the others moves the clipped sum, over the bound."""
    sums = [clipped_sum(task, batch, *args, **options) for batch in (others, [0, *others])]
    return float((sums[1] - sums[0]).norm() / bound)


def by_hand(task, indices, bound=0.1):
    """The clipped sum, from one backward pass for each record. A list gives bounds by layer."""
    params, total = [p for p in task.model.parameters() if p.requires_grad], 0
    for at in indices:
        loss = task.loss(task.model, task.criterion, task.x[at : at + 1], task.y[at : at + 1])
        grads = torch.autograd.grad(loss.sum(), params, materialize_grads=True)
        parts = [grad.flatten().double() for grad in grads]
        parts, bounds = (parts, bound) if type(bound) is list else ([torch.cat(parts)], [bound])
        pairs = zip(parts, bounds, strict=True)
        total = total + torch.cat([g * min(1, c / (float(g.norm()) + 1e-6)) for g, c in pairs])
    return total


def opacus_shift(task, mode="hooks", bound=0.1, before=lambda model: None, **options):
    """The same shift under Opacus alone, which shows that a set-up is faulty without our guards."""
    from opacus import PrivacyEngine

    sums = []
    for first in (1, 0):
        bare = copy.deepcopy(task.model)
        model, optimizer, *criterion, _ = PrivacyEngine().make_private(
            module=bare,
            optimizer=torch.optim.SGD(bare.parameters(), 0.0),
            data_loader=DataLoader(TensorDataset(task.x, task.y), BATCH),
            criterion=task.criterion,
            noise_multiplier=0.0,
            max_grad_norm=bound,
            grad_sample_mode=mode,
            **options,
        )
        before(bare)
        criterion = criterion[0] if criterion else task.criterion
        task.loss(model, criterion, task.x[first:], task.y[first:]).backward()
        optimizer.step()
        sums.append(torch.cat([p.summed_grad.flatten().double() for p in optimizer.params]))
    return float((sums[1] - sums[0]).norm() / bound)
