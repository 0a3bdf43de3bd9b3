"""Noise-corrected AdamW under Opacus. One call after `make_private` gives the rule its σ."""

from typing import Any

import opacus
import torch
from torch.utils.data import DataLoader

import digits
import opake_compile as oc


def make_private() -> tuple[Any, Any, Any, Any]:
    """The engine, the model, the optimizer and the loader."""
    model, engine = digits.network(), opacus.PrivacyEngine()
    optimizer = oc.optim.AdamW(
        model.parameters(), lr=0.01, noise_bias_correction=True, relative_floor=1.0
    )
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=optimizer,
        data_loader=DataLoader(digits.load()[0], 128),
        noise_multiplier=2.0,
        max_grad_norm=1.0,
    )
    oc.attach_opacus(optimizer)
    return engine, model, optimizer, loader


def epoch(model: Any, optimizer: Any, loader: Any) -> None:
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


if __name__ == "__main__":
    engine, model, optimizer, loader = make_private()
    for _ in range(16):
        epoch(model, optimizer, loader)
    print(f"ε = {engine.get_epsilon(1e-5):.2f}")
    print(f"Test accuracy: {digits.accuracy(model, digits.load()[1]):.1%}")
    print(f"Noise is {optimizer.diagnostics()['noise_share']:.0%} of the second moment.")
