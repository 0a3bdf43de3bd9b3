"""Train a digit classifier at ε = 3, with an optimizer that is written in this file."""

import argparse
import statistics
import time
import warnings
from typing import Any

import opacus
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

import digits
import opake_compile as oc

EPSILON, DELTA, BATCH, EPOCHS, LR = 3.0, 1e-5, 128, 18, 0.01


@oc.rule
def my_adamw(
    g: Tensor,
    p: Tensor,
    state: oc.RuleState,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> Tensor:
    m = state.ema("mu", g, betas[0], debias=True)
    v = state.second_moment("nu", g, betas[1], debias=True)
    return -lr * (oc.direction(m / (v.sqrt() + eps)) + weight_decay * p)


def loss(model: torch.nn.Module, batch: list[Tensor]) -> Tensor:
    x, y = batch
    return torch.nn.functional.cross_entropy(model(x), y)


def under_opacus(loader: DataLoader, noise_multiplier: float) -> tuple[Any, DataLoader]:
    """A step and a loader for a second model with torch's AdamW, which trains only to be timed."""
    model = digits.network()
    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook")
    model, optimizer, loader = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.AdamW(model.parameters(), LR),
        data_loader=loader,
        noise_multiplier=noise_multiplier,
        max_grad_norm=1.0,
    )

    def step(batch: list[Tensor]) -> None:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

    return step, loader


def epoch(step: Any, loader: DataLoader) -> float:
    """Train for an epoch, and give the seconds that a step took."""
    start = time.perf_counter()
    for batch in loader:
        step(batch)
    return (time.perf_counter() - start) / len(loader)


def main(seed: int | None) -> None:
    train, test = digits.load()
    plain_loader = DataLoader(train, BATCH)
    model, optimizer, loader = oc.make_private(
        digits.network(),
        my_adamw(LR),
        plain_loader,
        loss=loss,
        max_grad_norm=1.0,
        epochs=EPOCHS,
        epsilon=EPSILON,
        delta=DELTA,
        key=seed,
    )
    peer, seconds = under_opacus(plain_loader, optimizer.noise_multiplier), []

    for _ in (progress := tqdm(range(EPOCHS), "Epochs (the first step compiles)")):
        seconds.append((epoch(optimizer.step, loader), epoch(*peer)))
        progress.set_postfix_str(f"ε = {optimizer.epsilon():.2f}")

    print(f"\n{oc.explain(optimizer)}\n")
    print(f"Spent ε = {optimizer.epsilon():.2f} at δ = {DELTA:g}")
    print(f"Test accuracy: {digits.accuracy(model, test):.1%}")
    ours, theirs = (statistics.median(column) * 1e3 for column in zip(*seconds, strict=True))
    print(f"A whole step: {ours:.2f} ms, and Opacus's with torch's AdamW {theirs:.2f} ms.")
    print("This model is tiny. `make bench` times real ones.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="replay a run, which is then not private")
    main(parser.parse_args().seed)
