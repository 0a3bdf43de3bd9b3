"""Private training on several processes, each of which takes a slice of every batch.

torchrun --standalone --nproc-per-node 2 examples/across_ranks.py
"""

import datetime

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import digits
import opake_compile as oc


def train(epochs: int = 18) -> tuple:
    """The model and its optimizer, which are the same on every rank."""
    model, optimizer, loader = oc.make_private(
        DistributedDataParallel(digits.network()),
        oc.optimizers.adamw(0.01),
        DataLoader(digits.load()[0], 128),  # the whole data set, and the batch of all ranks
        loss=lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1]),
        max_grad_norm=1.0,
        epochs=epochs,
        epsilon=3.0,
        delta=1e-5,
    )
    for _ in range(epochs):
        for batch in loader:
            optimizer.step(batch)
    return model, optimizer


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=3))
    model, optimizer = train()
    if dist.get_rank() == 0:
        accuracy = digits.accuracy(model, digits.load()[1])
        print(f"ε = {optimizer.epsilon():.2f}, test accuracy {accuracy:.1%}")
    dist.destroy_process_group()
