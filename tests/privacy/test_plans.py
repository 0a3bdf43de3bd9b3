"""Plans: the accounting against independent accountants, and the sampling's distribution."""

import itertools
import math

import dp_accounting
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy import optimize, stats

import opake_compile as oc
from helpers import python
from opake_compile.privacy import banded, lambda_cgd, losses, sampling

SETTINGS = {"records": 6000, "batch_size": 100, "steps": 180, "delta": 1e-5}


def plan(**changes):
    return oc.privacy.plan(**SETTINGS | {"noise_multiplier": 1.2} | changes)


def gaussian_epsilon(mu, delta):
    """The exact curve of the Gaussian mechanism."""

    def excess(eps):
        far = math.exp(eps + stats.norm.logcdf(-eps / mu - mu / 2))
        return stats.norm.cdf(-eps / mu + mu / 2) - far - delta

    return optimize.brentq(excess, 0, 1e4)


@pytest.mark.parametrize(
    "bands, steps, multiplier", [(1, 180, 0.9), (1, 3000, 6.0), (4, 181, 1.5), (16, 180, 3.0)]
)
def test_epsilon_agrees_with_opacus(bands, steps, multiplier):
    noise = banded(bands) if bands > 1 else None
    ours = plan(noise=noise, steps=steps, noise_multiplier=multiplier).epsilon()
    accountant = PRVAccountant()
    accountant.history = [(multiplier, bands * 100 / 6000, math.ceil(steps / bands))]
    upper = accountant.get_epsilon(1e-5, eps_error=0.005)  # the truth is 0.005 below, give or take
    assert upper - 0.0101 <= ours <= upper + 0.002


@settings(max_examples=15)
@given(st.floats(0, 0.99), st.integers(1, 7), st.integers(1, 30), st.floats(1, 20))
def test_lambda_cgd_is_one_gaussian_for_its_worst_record(decay, groups, steps, multiplier):
    lags = np.subtract.outer(np.arange(steps), np.arange(steps))
    matrix = np.tril(decay ** np.abs(lags).astype(float))
    worst = max(np.linalg.norm(matrix[:, first::groups].sum(1)) for first in range(groups))
    settings = {
        "records": 10 * groups,
        "batch_size": 10,
        "steps": steps,
        "noise_multiplier": multiplier,
    }
    exact = gaussian_epsilon(worst / multiplier, 1e-5)
    assert exact <= plan(noise=lambda_cgd(decay), **settings).epsilon() <= 1.005 * exact


@pytest.mark.parametrize(
    "noise, epsilon", [(None, 0.2), (banded(8), 2.0), (lambda_cgd(0.9), 8.0), (banded(60), 50)]
)
def test_the_multiplier_is_the_least_that_meets_the_target(noise, epsilon):
    found = oc.privacy.plan(**SETTINGS, epsilon=epsilon, noise=noise)
    less = plan(noise=noise, noise_multiplier=found.noise_multiplier * 0.997)
    assert found.epsilon() <= epsilon < less.epsilon()
    spent = [found.epsilon(steps) for steps in (0, 1, 90, 180)]
    assert spent == sorted(spent) and spent[0] == 0 < spent[1] and spent[-1] == found.epsilon()


@pytest.mark.parametrize("steps, delta", [(1000, 1.01e-12), (30_000, 3.01e-11)])
def test_epsilon_is_an_upper_bound_at_the_smallest_delta(steps, delta):
    sizes = {"records": 10**12, "batch_size": 10**12 - 1, "steps": steps, "delta": delta}
    exact = gaussian_epsilon(2.0, delta)
    assert exact <= plan(noise_multiplier=steps**0.5 / 2, **sizes).epsilon() < 1.01 * exact


def accountants_epsilon(rate, steps, multiplier, delta, grid):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=grid)
    return accountant.compose(event, steps).get_epsilon(delta)


@pytest.mark.parametrize(
    "rate, steps, multiplier, grid",
    [
        (0.3, 20, 0.5, 3e-3),
        (0.5, 3, 0.03, 0.2),
        (1e-4, 10**5, 1.0, 4e-5),
        (1e-5, 1000, 4.0, 1e-7),
        pytest.param(1e-6, 10**6, 1.0, 3e-7, marks=pytest.mark.slow),
    ],
)
def test_epsilon_is_that_of_a_fine_grid_at_any_rate(rate, steps, multiplier, grid):
    sizes = {"records": 10**7, "batch_size": round(rate * 10**7), "steps": steps, "delta": 1e-8}
    ours = plan(noise_multiplier=multiplier, **sizes).epsilon()
    assert ours == pytest.approx(
        accountants_epsilon(rate, steps, multiplier, 1e-8, grid), rel=0.015
    )


@pytest.mark.parametrize("rate, multiplier", [(1.0, 2.0), (0.2, 0.8), (1e-3, 1.0)])
def test_a_steps_losses_give_the_true_delta_at_each_point_of_their_grid(rate, multiplier):
    outputs, width = np.linspace(-25, 25, 400_001, retstep=True)
    without = stats.norm.pdf(outputs, 0, multiplier) * width
    present = (1 - rate) * without + rate * stats.norm.pdf(outputs, 1, multiplier) * width
    pairs = (present, without), (without, present)
    for one, (upper, lower) in zip(losses.on_grid(multiplier, rate, 0.01, 1e-18), pairs):  # noqa: B905
        points = (one.lowest + np.arange(len(one.chances))) * 0.01
        assert one.chances.sum() + one.infinite == pytest.approx(1, abs=1e-13)
        for epsilon in (0.0, 0.02, 0.1, 1.0):
            ours = one.infinite + one.chances @ np.maximum(1 - np.exp(epsilon - points), 0)
            true = np.maximum(upper - math.exp(epsilon) * lower, 0).sum()
            assert ours == pytest.approx(true, rel=1e-5, abs=1e-15)


def test_coefficients_are_scaled_to_norm_1():
    assert banded(2, [4, -3]).coefficients == pytest.approx((0.8, -0.6))


def test_the_guarantee_in_words():
    text = " ".join(str(made := plan(noise=banded(4))).split())
    shown = float(text.split()[2])
    assert made.epsilon() <= shown < made.epsilon() + 0.001
    for part in (
        "δ = 1e-05",
        "added or removed",
        "one of 4 groups",
        "probability 0.06667",
        "3 copies",
        "class-weighted",
        "tokens",
        "as secret as the data",
    ):
        assert part in text
    assert "no memory" in plan().describe() and "secret as" not in plan().describe()


def test_too_little_noise_gives_no_finite_claim():
    assert plan(noise_multiplier=1e-6).epsilon() == math.inf


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda: plan(epsilon=1.0), "got both"),
        (lambda: plan(noise_multiplier=None), "got neither"),
        (lambda: plan(noise_multiplier=0), "above 0"),
        (lambda: plan(noise_multiplier=math.nan), "finite"),
        (lambda: plan(noise_multiplier=None, epsilon=math.inf), "finite"),
        (lambda: plan(noise_multiplier=None, epsilon=-1), "above 0"),
        (lambda: plan(delta=1), "below 1"),
        (lambda: plan(delta=1e-20), "at least 1e-12"),
        (lambda: plan(delta=1e-12, steps=30_000), "at least 3e-11"),
        (lambda: plan(records=6000.5), "records must be an integer"),
        (lambda: plan(steps=0), "steps must be an integer of at least 1"),
        (lambda: plan(batch_size=True), "batch_size must be an integer"),
        (lambda: plan(batch_size=6001), "at most the 6000 records"),
        (lambda: plan(noise="banded"), "noise must be None"),
        (lambda: plan(noise=banded(61)), "at most 60 bands"),
        (lambda: plan(ranks=[0, 1]), "process group"),
        (lambda: plan().epsilon(181), "at most the plan's 180"),
        (lambda: banded(0), "at least 1"),
        (lambda: banded(3, [1, 0.5]), "take 3 coefficients"),
        (lambda: banded(2, [1, 1]), "without bound"),
        (lambda: banded(3, [1, 0.1, -1.5]), "without bound"),
        (lambda: banded(2, [0, 1]), "without bound"),
        (lambda: banded(2, [1, math.nan]), "finite"),
        (lambda: lambda_cgd(1), "below 1"),
        (lambda: lambda_cgd(-0.1), "at least 0"),
    ],
)
def test_bad_plans(make, text):
    with pytest.raises(oc.ConfigurationError, match=text):
        make()


def test_the_accountant_and_opacus_load_on_first_use():
    script = """
import sys, opake_compile as oc
plan = oc.privacy.plan(records=10, batch_size=1, steps=1, delta=1e-5, noise_multiplier=1)
print("dp_accounting" in sys.modules, plan.epsilon() > 0, "dp_accounting" in sys.modules)
print("opacus" in sys.modules)
"""
    assert python("-c", script).split() == ["False", "True", "True", "False"]


def key(number):
    return number.to_bytes(32, "little")


@pytest.mark.parametrize("rate", [1e-3, 1 / 256, 0.0061, 0.5, 0.999])
def test_poisson_draws_have_their_rate_and_are_independent(rate):
    members = np.arange(0, 4_000_000, 2)
    first, second = (sampling.poisson(key(at), members, rate) for at in range(2))
    for count, chance in (
        (len(first), rate),
        (np.isin(first, second, kind="table").sum(), rate**2),
        ((np.diff(first) == 2).sum(), rate**2),
    ):
        spread = math.sqrt(3 * len(members) * chance * (1 - chance))
        assert abs(count - len(members) * chance) < 3 * spread
    assert first.dtype == np.int64 and not (first % 2).any() and (np.diff(first) > 0).all()


def test_each_record_falls_into_its_group_by_itself():
    groups = sampling.split(key(0), 1000, 7)
    assert sorted(itertools.chain(*groups)) == list(range(1000))
    for few, more in zip(groups, sampling.split(key(0), 1001, 7), strict=True):
        assert list(few) == [at for at in more if at < 1000]
    sizes = np.array([[len(g) for g in sampling.split(key(at), 1000, 7)] for at in range(500)])
    assert sizes.mean(0) == pytest.approx(1000 / 7, rel=0.02)
    assert sizes.var() == pytest.approx(1000 / 7 * 6 / 7, rel=0.1)
