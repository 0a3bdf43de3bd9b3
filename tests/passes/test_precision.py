"""16-bit parameters and state."""

import math

import pytest
import torch

import opake_compile as oc
from helpers import EAGER, FRONTS, Functional, InPlace, close, same, tensors, through_disk, train
from opake_compile.optimizers import adamw, sgd

BF16 = torch.bfloat16


def state_of(ours, name):
    return ours.optimizer.state[ours.params[0]][name]


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_state_is_float32_and_updates_are_in_the_parameters_dtype(dtype):
    opt, params = adamw(**EAGER), tensors(0, dtype=dtype)
    updates, state = opt.update(params, opt.init(params), params=params)
    assert (state.mu["wide"].dtype, state.nu["wide"].dtype, updates["wide"].dtype) == (
        torch.float32,
    ) * 2 + (dtype,)


@pytest.mark.parametrize("state_dtype", [None, BF16])
def test_3000_steps_track_float32(state_dtype):
    def run(dtype, **more):
        ours = InPlace(adamw(1e-4, weight_decay=0.1, **more), [torch.ones(4096, dtype=dtype)])
        torch.manual_seed(0)
        for step in range(3000):
            ours.step([((0.5 + torch.randn(4096)) * (step < 1500)).to(BF16).to(dtype)])
        return 1 - ours.params[0].float().mean().item(), state_of(ours, "nu").float().mean().item()

    expected = run(torch.float32)
    assert run(BF16, state_dtype=state_dtype) == pytest.approx(expected, rel=0.02)
    assert run(BF16, state_dtype=state_dtype, stochastic_rounding=False)[0] < 0.01 * expected[0]


def test_a_tiny_decay_shrinks_the_weights():
    ours = InPlace(adamw(1e-3, weight_decay=1e-2), [torch.ones(20_000, dtype=BF16)])
    train(ours, 1000, lambda _: [torch.zeros(20_000, dtype=BF16)])
    assert 1 - ours.params[0].float().mean() == pytest.approx(1 - (1 - 1e-5) ** 1000, rel=0.03)


@pytest.mark.parametrize("backend", ["inductor", "eager"])
@pytest.mark.parametrize("sign", [1, -1])
def test_each_element_rounds_to_a_neighbour_without_bias_or_memory(backend, sign):
    shares = torch.linspace(0, 1, 65)[:-1]
    ours, ups = InPlace(sgd(1.0, backend=backend), [torch.zeros(64, dtype=BF16)]), []
    for _ in range(2000):
        ours.params[0].fill_(sign)
        ours.step([-sign * shares / 128])
        ups.append((sign * ours.params[0].float() - 1) * 128)
    ups = torch.stack(ups)
    assert set(ups.unique().tolist()) == {0, 1} and not ups[:, 0].any()
    assert ((ups.mean(0) - shares).abs() <= 4 * (shares * (1 - shares) / 2000).sqrt()).all()
    assert abs(torch.corrcoef(torch.stack([ups[1:, 32], ups[:-1, 32]]))[0, 1]) < 4 / math.sqrt(2000)


def test_two_stores_of_one_element_round_independently():
    @oc.rule
    def twice(g, p, state):
        state.write("a", g)
        state.write("b", g)
        return g - p

    ours, stored = InPlace(twice(state_dtype=BF16, **EAGER), [torch.zeros(1, dtype=BF16)]), []
    for _ in range(1500):
        ours.step([torch.tensor([1 + 1 / 256])])
        stored.append(torch.cat([ours.params[0], state_of(ours, "a"), state_of(ours, "b")]).float())
    close(torch.corrcoef(torch.stack(stored).T), torch.eye(3), 4 / math.sqrt(1500))


def test_compiled_rounding_is_eager_rounding_and_keeps_special_values():
    specials = torch.tensor([math.inf, -math.inf, math.nan, -math.nan, 0.0, 1e-39])
    grads = [torch.cat([specials, torch.randn(5000)])]
    results = [
        train(
            InPlace(sgd(1.0, **more), [torch.zeros(5006, dtype=BF16)]), 1, lambda _: grads
        ).params[0]
        for more in ({}, EAGER)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(results[0][:5].float(), -specials[:5], equal_nan=True)


@pytest.mark.parametrize("front", FRONTS)
def test_rounding_resumes_and_ignores_torchs_seed(front):
    opt = adamw(state_dtype=BF16, **EAGER)
    unbroken = train(front(opt, tensors(0, dtype=BF16)), 3)
    resumed = front(opt, unbroken.params)
    resumed.load(through_disk(unbroken.save()))
    for seed, run in enumerate((unbroken, resumed)):
        torch.manual_seed(seed)
        train(run, 3)
    same((resumed.params, resumed.save()), (unbroken.params, unbroken.save()))


def test_rounding_does_not_depend_on_the_key_of_the_noise():
    @oc.rule
    def quiet(g, p, state):
        return g + 0 * oc.gaussian(g, 1.0)

    same(
        *(
            train(InPlace(quiet(key=key, **EAGER), tensors(0, dtype=BF16)), 3).params
            for key in (1, None)
        )
    )


def test_float32_follows_float64_where_the_signal_dominates():
    def run(dtype):
        ours = Functional(
            adamw(0.01, noise_bias_correction=True, update_rms_clip=0.5), tensors(0, dtype=dtype)
        )
        for step in range(20):
            ours.step({k: 5 + g for k, g in tensors(step, dtype=dtype).items()}, noise_stddev=0.1)
        return {name: param.double() for name, param in ours.params.items()}

    close(run(torch.float32), run(torch.float64), 1e-5)
