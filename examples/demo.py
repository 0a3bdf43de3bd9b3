"""Train a digit classifier at ε = 3 with an optimizer that is written in this file."""

import argparse
import functools
import secrets
import statistics
import time

import opake.optimizers
import torchopt
from opake.dpsgd.clipping import clipped_grad
from opake.dpsgd.noise import gaussian_noise
from opake.dpsgd.sampling import PoissonSampler
from opake.random import fold_in, key
from torch import Tensor
from tqdm import tqdm

import budget
import digits
import opake_compile as oc

EPSILON, DELTA, BATCH, STEPS, LR = 3.0, 1e-5, 128, 200, 0.01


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
    v = state.second_moment("nu", g, betas[1], debias=True, fallback=m, fallback_floor=eps**2)
    u = oc.direction(m / (v.sqrt() + eps))
    return -lr * (u + weight_decay * p)


def main(seed: int) -> None:
    (train, test), model = digits.load(), digits.network()
    params = {name: param.detach() for name, param in model.named_parameters()}
    rate = BATCH / len(train)
    multiplier = budget.noise_multiplier(EPSILON, DELTA, rate, STEPS)
    clip, clip_state = clipped_grad(
        functools.partial(digits.loss, model),
        clipping_norm=1.0,
        normalize_by=BATCH,
        batch_argnums=(1, 2),
    )
    noise, noise_state = gaussian_noise(noise_multiplier=multiplier, key=fold_in(key(seed), 0))
    batches = PoissonSampler(train, rate, STEPS, key=fold_in(key(seed), 1))

    optimizer = oc.compile(my_adamw(LR, noise_bias_correction=True, relative_floor=1.0), model)

    # Opake's optimizer steps a copy with the same gradients, only to be timed.
    peer = opake.optimizers.adamw(LR, noise_bias_correction=True)
    copy = {name: param.clone() for name, param in params.items()}
    peer_state, ours, theirs = peer.init(copy), [], []

    for batch in tqdm(batches, "Training (the first step compiles)", STEPS):
        grads, clip_state = clip(params, *train[batch], state=clip_state)
        grads, noise_state = noise(grads, noise_state)
        start = time.perf_counter()
        optimizer.step(grads=grads)
        middle = time.perf_counter()
        updates, peer_state = peer.update(grads, peer_state, params=copy, inplace=False)
        torchopt.apply_updates(copy, updates)
        ours.append(middle - start)
        theirs.append(time.perf_counter() - middle)

    epsilon = budget.spent(multiplier, DELTA, rate, STEPS)
    print(f"\nε = {epsilon:.2f} at δ = {DELTA:g} (noise multiplier {multiplier:.2f})")
    print(f"Test accuracy: {digits.accuracy(model, test):.1%}")
    times = [f"{statistics.median(seconds) * 1e6:.0f} µs" for seconds in (ours, theirs)]
    print(f"Optimizer step: {times[0]}, and Opake's {times[1]}. At this size both are Python.")
    print("`make bench` times real models.\n")
    print(oc.explain(optimizer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=secrets.randbits(63), help="a known seed is not private"
    )
    main(parser.parse_args().seed)
