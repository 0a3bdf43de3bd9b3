"""`oc.gaussian`: its distribution, its tails, and that it never repeats."""

import math
import struct
from fractions import Fraction
from unittest import mock

import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

import opake_compile as oc
from helpers import EAGER, FRONTS, Functional, InPlace, clone, close, differ, same, tensors
from opake_compile.backends import noise
from opake_compile.runtime import bucket
from opake_compile.runtime.keys import Keys

KEY = bytes(range(32))
RARE = 562103341
"""An element of the leaf "w" under KEY whose radius starts with 29 zeros, found by a search."""
NEAR_ONE = 261759325
"""One whose radius starts with 31 ones, so that its uniform rounds to 1 in float32."""


@oc.rule
def pure_noise(g, p, state, stddev=1.0):
    return oc.worker_mean(oc.gaussian(g, stddev)) - p


def draw(count, dtype=torch.float32, key=KEY, start=0, **options):
    """What a step makes for the elements of the leaf "w" from `start` on."""
    ours = InPlace(pure_noise(**options), {"w": torch.zeros(count, dtype=dtype)})
    with (
        mock.patch.object(Keys, "for_step", return_value={1: key}),
        mock.patch.object(bucket, "_start", return_value=start),
    ):
        ours.step({"w": torch.zeros(count, dtype=dtype)})
    return ours.params["w"].double()


def by_the_book(place, wide):
    """One element, in Python's own integers, from the layout in the docstring of `noise`."""
    rows = 8 if wide else 16
    tile, row, pairs = place // (16 * rows), place // 16 % rows, rows // 2

    def block(worker):
        nonce = struct.pack("<IQI", 16 * tile + place % 16, noise.leaf_number("w"), worker)
        data = Cipher(algorithms.ChaCha20(KEY, nonce), None).encryptor().update(bytes(64))
        return struct.unpack("<16I", data)[row % pairs :: pairs]

    def signed(word, bits):
        return (word - (word >> bits - 1 << bits) + 0.5) / 2**bits

    a, *others = block(0)
    if wide:
        uniform = ((a % 2**31 << 32) + others[0] + Fraction(0.5)) / 2**63
        angle = signed((others[1] << 32) + others[2], 64)
    else:
        rest = (block(2**31)[0] % 2**31 + 0.5) / 2**31 if a % 2**31 < 2**16 else 0.5
        uniform, angle = (
            ((a % 2**31 << 8) + others[0] % 256 + Fraction(rest)) / 2**39,
            signed(others[0] >> 8, 24),
        )
    radius = math.sqrt(-2 * (math.log1p(uniform - 1) if uniform > 0.5 else math.log(uniform)))
    if row < pairs:
        return (-1) ** (a >> 31) * radius * math.cos(math.pi * angle)
    return radius * math.sin(math.pi * angle)


def check_the_longer_radius(**options):
    """Without the second stream, the radius would be off by about 1e-4."""
    for start in (RARE // 256 * 256, RARE - 3):
        drawn = draw(256, start=start, **options)[[RARE - start, RARE - start + 128]]
        expected = [by_the_book(RARE + at, False) for at in (0, 128)]
        assert math.hypot(*expected) > 6.3
        assert drawn.norm().item() == pytest.approx(math.hypot(*expected), abs=3e-6)


def check_the_shortest_radius(**options):
    for start in (NEAR_ONE // 256 * 256, NEAR_ONE - 3):
        drawn = draw(256, start=start, **options)[[NEAR_ONE - start, NEAR_ONE - start + 128]]
        expected = [by_the_book(NEAR_ONE + at, False) for at in (0, 128)]
        assert math.hypot(*expected) < 2**-15
        assert drawn.tolist() == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_distribution_and_its_tails(dtype):
    x = draw(count := 20_000_001, dtype)
    assert stats.kstest(x[::10].numpy(), "norm").pvalue > 1e-3
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs((x**power).mean() - mean) < 4 * math.sqrt(variance / count)
    for bound in (2, 3, 4, 4.5):
        for tail in (x > bound, x < -bound):
            assert stats.binomtest(int(tail.sum()), count, stats.norm.sf(bound)).pvalue > 1e-3


@pytest.mark.parametrize("lag", [1, 16, 128, 256, 8192])
def test_samples_are_independent_also_the_two_of_one_transform(lag):
    x = draw(4_000_000)
    for values in (x, x * x, x.sign()):
        assert abs(
            torch.corrcoef(torch.stack([values[:-lag], values[lag:]]))[0, 1]
        ) < 4 / math.sqrt(len(x) - lag)


def test_the_cipher_is_that_of_rfc_8439():
    """Section 2.3.2, whose block has the counter 1."""
    leaf, worker = struct.unpack("<QI", bytes.fromhex("000000090000004a00000000"))
    block = noise.words(KEY, leaf, worker, 0, 1)[:, 0, 1].tobytes().hex()
    assert block.startswith("10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c06803")
    assert block.endswith("b5129cd1de164eb9cbd083e8a2503c4e")


@pytest.mark.parametrize("backend", ["inductor", "eager"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("start", [0, 2**33 + 77])
def test_it_is_box_muller_over_chacha20(backend, dtype, start):
    wide, places = dtype == torch.float64, [*range(600), *range(39_500, 40_001)]
    expected = torch.tensor([by_the_book(start + at, wide) for at in places], dtype=torch.float64)
    close(
        draw(40_001, dtype, start=start, backend=backend)[places], expected, 1e-12 if wide else 1e-5
    )


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_a_radius_in_the_tail_takes_more_bits(backend):
    check_the_longer_radius(backend=backend)


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_a_radius_near_zero_keeps_its_bits(backend):
    check_the_shortest_radius(backend=backend)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 39), (torch.float64, 63)])
def test_bits_that_are_all_one_give_no_zero(dtype, bits):
    words = noise.words
    with mock.patch.object(noise, "words", lambda *args: words(*args) | -1):
        drawn = draw(256, dtype, **EAGER)
    assert drawn.all() and -drawn[0].item() / 2 ** (-bits / 2) == pytest.approx(1)


@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 9.92), (torch.float64, 9.42)])
def test_bits_that_are_all_zero_give_the_documented_reach(dtype, reach):
    words = noise.words
    with mock.patch.object(noise, "words", lambda *args: 0 * words(*args)):
        assert draw(1, dtype, **EAGER).item() == pytest.approx(reach, abs=0.005)


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_an_elements_noise_does_not_depend_on_the_order_in_memory(backend):
    plain = torch.zeros(70, 60, 3, 3)
    runs = [
        InPlace(pure_noise(key=1, backend=backend), {"w": param})
        for param in (plain, plain.contiguous(memory_format=torch.channels_last))
    ]
    for run in runs:
        run.step({"w": plain})
    same(runs[0].params, runs[1].params)
    assert not runs[1].params["w"].is_contiguous()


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


def test_a_key_gives_the_same_noise_whatever_the_other_leaves():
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
