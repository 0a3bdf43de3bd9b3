"""`diagnostics()`, beside closed forms."""

import pytest
import torch

from helpers import CORRECTED, EAGER, InPlace, same, tensors, train
from opake_compile.optimizers import adafactor, adamw, clip21_sgd2m, lion, schedule_free, sgd


@pytest.mark.parametrize("wrap", [lambda opt: opt, schedule_free])
def test_the_shares_of_each_leaf_and_of_the_model(wrap):
    ours = InPlace(wrap(adamw(**CORRECTED, **EAGER)), {"a": torch.zeros(2), "b": torch.zeros(6)})
    ours.step({"a": torch.tensor([1.0, 3.0]), "b": torch.full((6,), 4.0)}, noise_stddev=2.0)
    before, figures = ours.save(), ours.optimizer.diagnostics()
    shares = [
        (f["noise_share"], f["floored_share"]) for f in (figures, *figures["leaves"].values())
    ]
    assert sum(shares, ()) == pytest.approx((32 / 106, 1 / 8, 8 / 10, 1 / 2, 4 / 16, 0))
    assert figures["rms"] is None
    same(ours.save(), before)


@pytest.mark.parametrize("rule", [adamw, adafactor])
def test_pure_noise_reads_as_noise(rule):
    shapes = {"w": (300, 300)}
    ours = InPlace(rule(**CORRECTED, **EAGER), tensors(0, shapes))
    for step in range(20):
        ours.step(tensors(step, shapes), noise_stddev=1.0)
    figures = ours.optimizer.diagnostics()
    assert figures["noise_share"] == pytest.approx(1, abs=0.01)
    assert figures["floored_share"] == pytest.approx(0.5, abs=0.1)


def test_the_last_rms_and_clip_factor():
    ours = InPlace(
        sgd(0.1, update_rms_clip=0.5, **EAGER), {"a": torch.zeros(1), "b": torch.zeros(3)}
    )
    assert ours.optimizer.diagnostics()["rms"] is None
    ours.step({"a": torch.tensor([4.0]), "b": torch.zeros(3)})
    figures = ours.optimizer.diagnostics()
    assert (figures["rms"], figures["clip_factor"]) == pytest.approx((2.0, 0.25))


@pytest.mark.parametrize("opt", [lion(**EAGER), clip21_sgd2m(0.1, 0.5, 0.5, 1.0, 1.0, **EAGER)])
def test_nothing_is_made_up_and_a_workers_norm_is_not_shown(opt):
    figures = train(InPlace(opt, tensors(0)), 2).optimizer.diagnostics()
    assert {value for leaf in figures.pop("leaves").values() for value in leaf.values()} == {None}
    assert set(figures.values()) == {None}
