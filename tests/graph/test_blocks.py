"""The 8-bit codes on their own: what they stand for, beside closed forms."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import close, same
from opake_compile.cli.models import gpt2, lora, resnet50
from opake_compile.graph import blocks

on_roots = pytest.mark.parametrize("root", [2, 4])


def through(x, root, shape=(1,)):
    codes, scales = blocks.pack(x, shape, root)
    return blocks.decode(codes.float(), scales.float(), root)


def test_the_codes_are_those_that_the_manual_gives():
    codes = torch.tensor([-126.0, -63.0, 0.0, 63.0, 126.0])
    for scale, root, values in [
        (2.0, 2, [-2, -2 / 4, 0, 2 / 4, 2]),
        (-2.0, 4, [-2, -2 / 16, 0, 2 / 16, 2]),
        (2.0, 4, [0, 2 / 256, 2 / 16, 2 * 81 / 256, 2]),
    ]:
        close(blocks.decode(codes, torch.tensor([scale]), root), torch.tensor(values), 1e-6)


@on_roots
@settings(max_examples=40)
@given(seed=st.integers(0, 999), exponent=st.integers(-26, 33), signed=st.booleans())
def test_the_odds_make_the_mean_exact(root, seed, exponent, signed):
    torch.manual_seed(seed)
    x = (0.01 + torch.rand(3, 64, dtype=torch.float64)) ** 3 * 10.0**exponent
    x = x * torch.randn(3, 64).sign() if signed else x
    scales = blocks.scales_of(x, torch.zeros(3, 2), root)
    same(scales.bfloat16().double(), scales)
    codes = blocks.encode(x, scales, root)
    low, odds = codes.floor(), codes - codes.floor()
    below, above = (blocks.decode(c, scales, root) for c in (low, low + 1))
    assert codes.abs().max() <= 126 + 1e-4
    close((below + odds * (above - below)) / x, torch.ones_like(x))


@on_roots
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_is_not_finite_stays_so_and_leaves_its_block_alone(root, dtype):
    """So does a float64 that no scale reaches. A square is infinite, and so can be divided by."""
    x = torch.rand(64, dtype=dtype)
    x[:3], faulty = 0.0, x.clone()
    faulty[:3] = torch.tensor([math.nan, 1e60, -math.inf], dtype=torch.float64)
    found = through(faulty, root)
    assert (found[:3].isnan() if root == 2 else found[:3] == math.inf).all()
    close(found[3:], x[3:].float(), 0.01)


@on_roots
@pytest.mark.parametrize("size", [0.0, 1e-45, 1e-38, 3e38])
def test_the_ends_of_float32_stay_finite(root, size):
    x = torch.tensor([size, 0.0, -size])
    assert ((through(x, root) - x).abs() <= max(size / 50, 1e-36)).all()
    assert through(x, root)[1] == 0


def test_the_scale_of_squares_stays_while_it_fits():
    largest = torch.tensor([[1.0], [0.9], [1.01], [0.7]])
    scales = blocks.scales_of(largest * torch.tensor([1.0, 0.1]), torch.ones(4, 1), 4)
    assert scales[:2].tolist() == [[1.0], [1.0]]
    assert ((scales / largest)[2:] - 1.1).abs().max() < 0.04


def test_a_square_that_is_not_zero_stays_so():
    assert through(torch.tensor([1.0, 1e-30, 0.0]), 4).sign().tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((50257, 768), (50257, 3)),
        ((10, 1000), (10, 4)),
        ((200, 33), (200, 1)),
        ((10, 4099), (10, 1)),
        ((64, 64, 3, 3), (64, 1)),
        ((8, 512, 64), (8, 128)),
        ((768, 8), (24,)),
        ((4096,), (16,)),
        ((), (1,)),
    ],
)
def test_how_a_leaf_is_cut(shape, scales):
    assert blocks.scales_shape(shape, blocks.fits_rows(shape)) == scales


@pytest.mark.parametrize("model", [gpt2, lora, resnet50])
def test_scales_take_at_most_a_twentieth_of_the_codes(model):
    for shape in (s for s in model().values() if math.prod(s) >= blocks.SMALL):
        scales = blocks.scales_shape(shape, blocks.fits_rows(shape))
        assert 2 * math.prod(scales) <= math.prod(shape) / 20
