"""DP training on several processes, each with its own part of the data.

torchrun --standalone --nproc-per-node 2 examples/across_ranks.py
"""

import datetime
import functools
import secrets

import torch.distributed as dist
from opake.distributed import local_shard, sum_gradients
from opake.dpsgd.clipping import clipped_grad
from opake.dpsgd.noise import gaussian_noise
from opake.dpsgd.sampling import PoissonSampler
from opake.random import fold_in, key

import budget
import digits
import opake_compile as oc

BATCH, MULTIPLIER, DELTA = 128, 2.0, 1e-5


def train(steps: int = 200) -> tuple:
    """The model, its optimizer and the ε spent."""
    rank, (data, _), model = dist.get_rank(), digits.load(), digits.network()
    shard, rate = local_shard(data, rank=rank, world_size=dist.get_world_size()), BATCH / len(data)
    dist.broadcast_object_list(secret := [secrets.randbits(63)])
    root = key(secret[0])
    params = {name: param.detach() for name, param in model.named_parameters()}
    clip, clip_state = clipped_grad(
        functools.partial(digits.loss, model),
        clipping_norm=1.0,
        normalize_by=BATCH,
        batch_argnums=(1, 2),
    )
    # Ranks sample apart, and add the same noise to the same sum, so they stay bit-identical.
    noise, noise_state = gaussian_noise(noise_multiplier=MULTIPLIER, key=fold_in(root, 0))
    optimizer = oc.compile(
        oc.optimizers.adamw(0.01, noise_bias_correction=True, relative_floor=1.0), model
    )
    for batch in PoissonSampler(shard, rate, steps, key=fold_in(root, 1 + rank)):
        grads, clip_state = clip(params, *shard[batch], state=clip_state)
        grads, noise_state = noise(sum_gradients(grads), noise_state)
        optimizer.step(grads=grads)
    return model, optimizer, budget.spent(MULTIPLIER, DELTA, rate, steps)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=3))
    model, _, epsilon = train()
    if dist.get_rank() == 0:
        print(f"ε = {epsilon:.2f}, test accuracy {digits.accuracy(model, digits.load()[1]):.1%}")
    dist.destroy_process_group()
