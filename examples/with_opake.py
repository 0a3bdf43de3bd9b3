"""Opake's per-example clipping, with the noise, the batches and ε from a plan."""

import functools

import torch
from opake.dpsgd.clipping import clipped_grad

import digits
import opake_compile as oc

BATCH, STEPS = 128, 200


def train(steps: int = STEPS) -> tuple[torch.nn.Module, oc.CompiledOptimizer]:
    """The trained model and its optimizer."""
    data, model = digits.load()[0], digits.network()
    params = {name: param.detach() for name, param in model.named_parameters()}
    clip, clip_state = clipped_grad(
        functools.partial(digits.loss, model),
        clipping_norm=1.0,
        normalize_by=BATCH,
        batch_argnums=(1, 2),
    )
    plan = oc.privacy.plan(
        records=len(data),
        batch_size=BATCH,
        steps=steps,
        epsilon=3.0,
        delta=1e-5,
        noise=oc.privacy.banded(4),
    )
    optimizer = oc.compile(oc.optimizers.adamw(0.03, privacy=plan), model)
    for indices in optimizer.batches():
        grads, clip_state = clip(params, *data[indices], state=clip_state)
        optimizer.step(grads=grads)  # Opake's ClippedPytree, which carries its bound
    return model, optimizer


if __name__ == "__main__":
    model, optimizer = train()
    accuracy = digits.accuracy(model, digits.load()[1])
    print(f"ε = {optimizer.epsilon():.2f}, test accuracy {accuracy:.1%}")
