"""Clip21-SGD2M beside clipped SGD, where the workers' data disagree. Writes a plot."""

import argparse
import functools
import itertools
import statistics
from typing import Any

import torch
from matplotlib.figure import Figure

import digits
import opake_compile as oc
from opake_compile.optimizers import clip21_noise_stddev, clip21_sgd2m

WORKERS, TAU, DELTA = 10, 0.1, 1e-5


@oc.rule
def clipped_sgd(g: Any, p: Any, state: Any, lr: Any, tau: float, noise_stddev: float = 0.0) -> Any:
    """Each worker sends its gradient, clipped and noised. The privacy is that of Clip21-SGD2M."""
    d = g * (tau / oc.global_norm(g).clamp_min(tau))
    return -lr * oc.worker_mean(d + oc.gaussian(d, noise_stddev))


def three_workers(opt: Any) -> list[float]:
    """The path on `Σ (x − aᵢ)² / 2`, whose minimum is at 1."""
    x, path = torch.zeros(1), []
    optimizer = oc.compile(opt, [x])
    for _ in range(150):
        optimizer.step(grads=[x - torch.tensor([[-3.0], [-3.0], [9.0]])])
        path.append(float(x))
    return path


def on_digits(opt: Any, steps: int) -> list[float]:
    """The test accuracy after each step. Worker `i` has only images of the digit `i`."""
    (train, test), model = digits.load(), digits.network()
    x, y = train.tensors
    rows = torch.stack([(y == label).nonzero()[:130, 0] for label in range(WORKERS)])
    gradients = torch.vmap(torch.func.grad(functools.partial(digits.loss, model)), (None, 0, 0))
    params = {name: param.detach() for name, param in model.named_parameters()}
    optimizer, path = oc.compile(opt, params), []
    for _ in range(steps):
        optimizer.step(grads=gradients(params, x[rows], y[rows]))
        path.append(digits.accuracy(model, test))
    return path


def main(out: str, steps: int) -> None:
    figure = Figure((14, 3.3), layout="constrained")
    first, *others = figure.subplots(1, 4)
    first.set(title="Three workers; the minimum is at 1", xlabel="step", ylabel="x")
    for opt in (clip21_sgd2m(0.1, 0.5, 0.5, 1.0, workers=3), clipped_sgd(0.1, 1.0, workers=3)):
        name, path = repr(opt).partition("(")[0], three_workers(opt)
        first.plot(path, label=name)
        print(f"three workers, {name}: x = {path[-1]:.2f}")
    first.legend()

    # Each method gets the best of a grid, picked on the test set. That pick is not private.
    rates = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
    for axes, epsilon in zip(others, (float("inf"), 1000.0, 8.0), strict=True):
        stddev = clip21_noise_stddev(epsilon, DELTA, steps, TAU)
        shared = {"tau": TAU, "noise_stddev": stddev, "workers": WORKERS, "key": 0}
        grids = {
            "clip21_sgd2m": [
                clip21_sgd2m(lr, 0.5, beta, **shared)
                for lr, beta in itertools.product(rates, (0.01, 0.1))
            ],
            "clipped_sgd": [clipped_sgd(lr, **shared) for lr in rates],
        }
        title = f"digits, ε = {epsilon:g}" if stddev else "digits, no noise"
        axes.set(title=title, xlabel="step", ylabel="test accuracy", ylim=(0, 1))
        for name, grid in grids.items():
            paths = [on_digits(opt, steps) for opt in grid]
            best = max(paths, key=lambda path: statistics.mean(path[-10:]))
            axes.plot(best)
            print(f"{title}, {name}: {best[-1]:.1%}", flush=True)
    figure.savefig(out, dpi=90)
    print(f"Wrote {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="clip21.png")
    parser.add_argument("--steps", type=int, default=200, help="on digits")
    main(**vars(parser.parse_args()))
