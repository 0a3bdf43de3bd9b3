"""Private runs on either front, over made-up gradients."""

import contextlib

import torch

import opake_compile as oc
from helpers import SMALL, InPlace, clone, same, tensors
from opake_compile.privacy.mechanisms import BufferedToeplitz

NOISES = {
    "independent": None,
    "banded": oc.privacy.banded(4, [1, 1 / 2, 3 / 8, 5 / 16]),
    "own bands": oc.privacy.banded(2, [2, -1]),
    "lambda_cgd": oc.privacy.lambda_cgd(0.7),
    "blt": BufferedToeplitz((0.375, 0.125), (0.5, 0.9375)),
}
_PLAN = {
    "records": 200,
    "batch_size": 20,
    "steps": 8,
    "delta": 1e-5,
    "noise_multiplier": 1.5,
    "ranks": None,
}


def plan(noise="independent", **changes):
    return oc.privacy.plan(**_PLAN | changes, noise=NOISES[noise])


def private(front, noise="independent", rule=None, shapes=SMALL, dtype=torch.float64, **options):
    """A driver, by default of SGD at a rate of 1. `options` go to the plan or to the rule."""
    made = plan(noise, **{name: options.pop(name) for name in _PLAN if name in options})
    options = {"lr": 1.0, "key": 0, "backend": "eager"} | options
    driver = front((rule or oc.optimizers.sgd)(privacy=made, **options), tensors(0, shapes, dtype))
    driver.plan = made
    return driver


def clipped(step, shapes=SMALL, dtype=torch.float64, max_norm=1.0):
    return oc.ClippedPytree(tensors(100 + step, shapes, dtype), max_norm)


def batches(driver):
    is_in_place = isinstance(driver, InPlace)
    return driver.optimizer.batches() if is_in_place else driver.opt.batches(driver.state)


def epsilon(driver):
    is_in_place = isinstance(driver, InPlace)
    return driver.optimizer.epsilon() if is_in_place else driver.opt.epsilon(driver.state)


def seen_noise(driver, max_norm=1.0):
    """Step SGD with no gradient, and give the noise that moved it."""
    before = clone(driver.params)
    driver.step(oc.ClippedPytree({k: torch.zeros_like(p) for k, p in before.items()}, max_norm))
    return torch.cat([(p.double() - driver.params[k]).flatten() for k, p in before.items()])


@contextlib.contextmanager
def unchanged(driver):
    before = clone(driver.params), driver.save()
    yield
    same((driver.params, driver.save()), before)
