"""The definition of per-record clipping, and short ways to call ours."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import opake_compile as oc
from opake_compile.privacy import sampling

BOUND = 0.1


def refused(text):
    return pytest.raises((oc.ConfigurationError, oc.InputTypeError), match=text)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def slices(batch):
    return [tuple(t[at : at + 1].clone() for t in batch) for at in range(len(batch[0]))]


def by_definition(model, loss, records, bound=BOUND):
    """A backward pass for each record. A list of bounds has one for each parameter."""
    params, total = [p for p in model.parameters() if p.requires_grad], 0
    for record in records:
        grads = torch.autograd.grad(loss(model, record), params, materialize_grads=True)
        grads = [grad.to_dense().double() for grad in grads]
        if isinstance(bound, list):
            total += flat(g * min(1, b / g.norm()) for g, b in zip(grads, bound, strict=True))
        else:
            total += flat(grads) * min(1, bound / flat(grads).norm())
    return total


@contextlib.contextmanager
def route(is_captured):
    """Fail unless the loss takes this route."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    said = [str(each.message) for each in caught if "cannot be captured" in str(each.message)]
    assert len(said) == (not is_captured), said


def uncaptured(loss):
    def with_a_break(model, batch):
        torch._dynamo.graph_break()
        return loss(model, batch)

    return with_a_break


def clipper(loss, bound=BOUND, **options):
    grad = oc.clipped_grad(loss, max_grad_norm=bound, normalize_by=1, **options)
    return lambda model, batch: flat(grad(model, batch).pytree.values()).double()


def error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


def check(model, loss, batch, is_captured=True, tolerance=1e-4, bound=BOUND, **options):
    with route(is_captured):
        got = clipper(loss, bound, **options)(model, batch)
    assert error(got, by_definition(model, loss, slices(batch), bound)) < tolerance


def mlp(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, outputs))


def points(count=24):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 5, generator=generator), torch.randint(
        3, (count,), generator=generator
    )


def private(model=None, data=None, loss=classify, opt=None, size=8, loader=(), **options):
    settings = {"max_grad_norm": BOUND, "noise_multiplier": 1.0, "delta": 1e-5, "key": 1}
    settings |= {} if "epochs" in options else {"steps": 6}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "key= makes")
        return oc.make_private(
            mlp() if model is None else model,
            opt or oc.optimizers.sgd(1.0, backend="eager"),
            DataLoader(TensorDataset(*points()) if data is None else data, size, **dict(loader)),
            loss=loss,
            **settings | options,
        )


def train(model, optimizer, loader, steps=None):
    for _, batch in zip(range(steps or len(loader)), loader, strict=False):
        optimizer.step(batch)
    return flat(model.parameters())


def drawing(indices):
    """Make every batch these records."""
    return mock.patch.object(sampling, "poisson", lambda _, members, rate: members[list(indices)])


def stepped_sum(model, data, loss, indices, **options):
    """The clipped sum that a step of make_private takes, with next to no noise."""
    before = flat(p for p in model.parameters() if p.requires_grad).double()
    model, optimizer, loader = private(model, data, loss, noise_multiplier=1e-9, **options)
    with drawing(indices):
        train(model, optimizer, loader, 1)
    after = flat(p for p in model.parameters() if p.requires_grad).double()
    return (before - after) * optimizer.plan.batch_size
