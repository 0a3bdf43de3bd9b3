"""Unmodified models are captured, and match the definition. `make test-gpu` runs these too."""

import pytest
import torch

import stock_models
from clipping_tools import by_definition, check, clipper, error, route, slices


def on(device, make):
    model, loss, batch = make()
    return model.to(device), loss, tuple(tensor.to(device) for tensor in batch)


@pytest.mark.parametrize("make", stock_models.ALL)
def test_a_stock_model_is_captured_and_matches_the_definition(make, device):
    copies_its_config = make is stock_models.t5 and torch.__version__ < "2.12"
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(*on(device, make), is_captured=not copies_its_config)


@pytest.mark.parametrize(
    "make",
    [
        stock_models.llama,
        *(
            pytest.param(m, marks=pytest.mark.slow)
            for m in (stock_models.bert, stock_models.gpt2, stock_models.lora)
        ),
    ],
)
def test_new_lengths_and_batch_sizes_do_not_compile_again(make, device, compiles):
    model, loss, batch = on(device, make)
    clipped = clipper(loss)
    for records, length in ((5, 9), (4, 6), (1, 4), (3, 7), (2, 5), (5, 8)):
        part = tuple(t[:records, :length] if t.dim() == 2 else t[:records] for t in batch)
        with route(True):
            assert error(clipped(model, part), by_definition(model, loss, slices(part))) < 1e-4
    assert compiles() == 2
