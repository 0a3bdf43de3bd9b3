"""`oc.gaussian`: its distribution, its tails, and that it never repeats."""

import math

import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

import opake_compile as oc
from helpers import EAGER, FRONTS, Functional, clone, close, differ, same, tensors
from opake_compile.runtime import noise

KEY = bytes(range(32))


@oc.rule
def pure_noise(g, p, state, stddev=1.0):
    return oc.worker_mean(oc.gaussian(g, stddev)) - p


def draw(count, dtype=torch.float32, key=KEY):
    noise.fill(out := torch.empty(count, dtype=dtype), key)
    return out.double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_distribution_and_its_tails(dtype):
    x = draw(count := 20_000_001, dtype)
    assert stats.kstest(x[::10].numpy(), "norm").pvalue > 1e-3
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs((x**power).mean() - mean) < 4 * math.sqrt(variance / count)
    for bound in (2, 3, 4, 4.5):
        for tail in (x > bound, x < -bound):
            assert stats.binomtest(int(tail.sum()), count, stats.norm.sf(bound)).pvalue > 1e-3


@pytest.mark.parametrize("lag", [1, 16, noise._BLOCK // 2, noise._BLOCK])
def test_samples_are_independent_also_the_two_of_one_transform(lag):
    x = draw(4_000_000)
    for values in (x, x * x, x.sign()):
        assert abs(
            torch.corrcoef(torch.stack([values[:-lag], values[lag:]]))[0, 1]
        ) < 4 / math.sqrt(len(x) - lag)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.float64, 64)])
def test_it_is_box_muller_over_aes_256(dtype, bits):
    data = (
        Cipher(algorithms.AES256(KEY), modes.CTR((2).to_bytes(16)))
        .encryptor()
        .update(bytes(250 * bits))
    )
    words = torch.frombuffer(bytearray(data), dtype=getattr(torch, f"int{bits}")).double()
    u, turn = ((words + 0.5) / 2 ** (bits - 1)).chunk(2)
    radius, angle = (-2 * u.abs().log()).sqrt(), turn * math.pi / 2
    expected = torch.cat([u.sign() * radius * angle.cos(), radius * angle.sin()])
    close(draw(2000, dtype), expected, 1e-5 if bits == 32 else 1e-12)


@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 6.66), (torch.float64, 9.42)])
def test_the_extreme_integers_give_the_documented_reach(dtype, reach):
    limits = torch.iinfo(kind := torch.int32 if dtype == torch.float32 else torch.int64)
    radial, out = (
        torch.tensor([0, -1, limits.max, limits.min], dtype=kind),
        torch.empty(2, 4, dtype=dtype),
    )
    noise._box_muller(radial, torch.zeros_like(radial), *out)
    assert out[0].tolist() == pytest.approx([reach, -reach, 0, 0], abs=0.005)


def test_every_byte_of_the_key_counts():
    keys = [KEY, *(KEY[:at] + b"\xff" + KEY[at + 1 :] for at in range(32))]
    assert len({float(draw(2, key=key)[0]) for key in keys}) == 33


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("key", [None, 3])
def test_no_two_steps_leaves_or_calls_share_noise(front, key):
    @oc.rule
    def two_calls(g, p, state):
        return oc.gaussian(g, 1.0) - oc.gaussian(g, 1.0) - p

    shapes = {"a": (50,), "b": (50,), "c": (40_000,), "d": (40_000,)}
    ours, seen = front(two_calls(key=key), tensors(0, shapes)), []
    for _ in range(3):
        torch.manual_seed(0)
        ours.step(tensors(0, shapes))
        seen += clone(ours.params).values()
    everything = torch.cat(seen)
    assert everything.std() == pytest.approx(math.sqrt(2), rel=0.02)
    assert torch.pdist(torch.stack([values[:50] for values in seen])).min() > 5


def test_a_key_gives_the_same_noise_however_leaves_are_packed():
    runs = [
        front(pure_noise(key=5, **more), tensors(0)) for front in FRONTS for more in ({}, EAGER)
    ]
    alone = Functional(pure_noise(key=5), {"wide": tensors(0)["wide"]})
    other = Functional(pure_noise(key=6), tensors(0))
    for run in (*runs, alone, other):
        run.step(run.params)
    for run in runs:
        close(run.params, runs[0].params, 1e-12)
    close(alone.params["wide"], runs[0].params["wide"], 1e-12)
    assert differ(other.params, runs[0].params)


def test_noise_that_two_stages_use_is_drawn_once():
    @oc.rule
    def normalized(g, p, state):
        omega = oc.gaussian(g, 3.0)
        return omega / oc.global_norm(omega) - p

    shapes = {"a": (50,), "c": (40_000,), "d": (40_000,)}
    ours = Functional(normalized(**EAGER), tensors(0, shapes))
    ours.step(ours.params)
    close(torch.cat(list(ours.params.values())).norm().item(), 1.0)


def test_it_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    Functional(pure_noise(), tensors(0)).step(tensors(0))
    same(torch.get_rng_state(), before)


def test_vmap_is_refused_since_it_would_share_the_noise():
    opt, params = pure_noise(), [torch.zeros(3)]
    with pytest.raises(oc.ConfigurationError, match="Use workers="):
        torch.vmap(lambda g: opt.update([g], opt.init(params), params=params)[0])(torch.zeros(2, 3))
