"""Our optimizers and the peers, each as a function that takes one step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import opake.optimizers
import opake.types
import torch
import torchopt

import opake_compile as oc
from bench.harness import SIGMA, Job, Params, state_bytes

Step = Callable[[], Any]
CORRECTED = {"noise_bias_correction": True}
FUSED = "torch AdamW(fused=True)"
PEERS = ("opake", "compile", "heavyball")


def fused(params: Params) -> torch.optim.Optimizer:
    """The yardstick, after its first step."""
    optimizer = torch.optim.AdamW(params.values(), fused=True)
    optimizer.step()
    return optimizer


def gradients(params: Params) -> dict[str, Any]:
    """To pass as `grads=`. A private step that read `.grad` would drop it for every contender."""
    return {name: param.grad for name, param in params.items()}


def in_place(opt: Any, params: Params) -> tuple[Step, torch.optim.Optimizer]:
    """`oc.compile`, and its step with σ."""
    optimizer = oc.compile(opt, params)
    return functools.partial(optimizer.step, noise_stddev=SIGMA), optimizer


def functional(opt: Any, params: Params) -> Step:
    """A pure `update` and then `apply_updates`, for ours or Opake's."""
    state = opt.init(params)
    grads = opake.types.NoisedPytree(gradients(params), 1.0, SIGMA)

    def step() -> None:
        nonlocal state
        updates, state = opt.update(grads, state, params=params, inplace=False)
        torchopt.apply_updates(params, updates)

    return step


def peer(name: str, params: Params) -> Step:
    """AdamW from another library."""
    if name == "opake":
        return functional(opake.optimizers.adamw(**CORRECTED), params)
    if name == "compile":
        return torch.compile(torch.optim.AdamW(params.values()).step)
    import heavyball

    own = [torch.nn.Parameter(param.clone()) for param in params.values()]
    optimizer, grads = heavyball.AdamW(own), [param.grad.clone() for param in params.values()]

    def step() -> None:
        for param, grad in zip(own, grads, strict=True):
            param.grad = grad  # HeavyBall takes the gradients away
        optimizer.step()

    return step


def foreach_clip21(params: Params, lr: float, beta: float, tau: float, stddev: float) -> Step:
    """One worker's Clip21-SGD2M, written by hand in place with `torch._foreach_*`."""
    weights, grads = list(params.values()), [param.grad for param in params.values()]
    v, sent, shared, gap, noise = ([torch.zeros_like(p) for p in weights] for _ in range(5))

    def step() -> None:
        torch._foreach_lerp_(v, grads, beta)
        torch._foreach_copy_(gap, v)
        torch._foreach_sub_(gap, sent)
        norm = torch.stack(torch._foreach_norm(gap)).norm()
        torch._foreach_mul_(gap, tau / norm.clamp_min(tau))
        torch._foreach_add_(sent, gap, alpha=beta)
        for tensor in noise:
            tensor.normal_(0, stddev)
        torch._foreach_add_(gap, noise)
        torch._foreach_add_(shared, gap, alpha=beta)
        torch._foreach_add_(weights, shared, alpha=-lr)

    return step


def memory(job: Job, name: str, opt: Any, params: Params, **given: Any) -> None:
    """The peak of a new optimizer's first steps. Its kernels exist, so no compiler runs."""
    optimizer = oc.compile(opt, params)
    given = given or {"noise_stddev": SIGMA}
    step = functools.partial(optimizer.step, grads=gradients(params), **given)
    extra = (job.peak_growth(lambda: (step(), step())) - state_bytes(optimizer)) / 2**20
    job.report(f"{name}: peak memory", f"{extra:9.1f} MB beyond the state", mb=extra)
