"""Does the noise correction help? AdamW on digits at ε = 3, with each of its settings."""

import argparse
import functools
import statistics
from typing import Any

from opake.dpsgd.clipping import clipped_grad
from opake.dpsgd.noise import gaussian_noise
from opake.dpsgd.sampling import PoissonSampler
from opake.random import fold_in, key

import budget
import digits
import opake_compile as oc

BATCH, RATES = 128, (0.001, 0.003, 0.01, 0.03)
SETTINGS: dict[str, dict[str, Any]] = {
    "off": {},
    "on, no floor": {"noise_bias_correction": True},
    "relative_floor=0.1": {"noise_bias_correction": True, "relative_floor": 0.1},
    "relative_floor=1": {"noise_bias_correction": True, "relative_floor": 1.0},
}


def run(
    lr: float, options: dict[str, Any], steps: int, multiplier: float, seed: int
) -> tuple[float, float]:
    """The test accuracy, and the largest move of one coordinate in units of `lr`."""
    (train, test), model = digits.load(), digits.network(seed)
    params = {name: param.detach() for name, param in model.named_parameters()}
    clip, clip_state = clipped_grad(
        functools.partial(digits.loss, model),
        clipping_norm=1.0,
        normalize_by=BATCH,
        batch_argnums=(1, 2),
    )
    noise, noise_state = gaussian_noise(noise_multiplier=multiplier, key=fold_in(key(seed), 0))
    opt = oc.optimizers.adamw(lr, **options)
    state, largest = opt.init(params), 0.0
    for batch in PoissonSampler(train, BATCH / len(train), steps, key=fold_in(key(seed), 1)):
        grads, clip_state = clip(params, *train[batch], state=clip_state)
        grads, noise_state = noise(grads, noise_state)
        updates, state = opt.update(grads, state, params=params)
        for name, update in updates.items():
            params[name] += update
            largest = max(largest, float(update.abs().max()) / lr)
    return digits.accuracy(model, test), largest


def main(seeds: int, steps: int) -> None:
    multiplier = budget.noise_multiplier(3.0, 1e-5, BATCH / len(digits.load()[0]), steps)
    for name, options in SETTINGS.items():
        runs = {
            lr: [run(lr, options, steps, multiplier, seed) for seed in range(seeds)] for lr in RATES
        }
        best = max(RATES, key=lambda lr: sum(accuracy for accuracy, _ in runs[lr]))
        accuracies, moves = zip(*runs[best], strict=True)
        score = f"{statistics.mean(accuracies):.1%} ± {statistics.stdev(accuracies):.1%}"
        print(
            f"{name:<20} lr {best:<6} accuracy {score}  largest move {max(moves):.1f}·lr",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="at least 2")
    parser.add_argument("--steps", type=int, default=200)
    main(**vars(parser.parse_args()))
