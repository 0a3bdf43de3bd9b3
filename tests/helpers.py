"""Seeded inputs, and one way to drive either front."""

import contextlib
import io
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import opake.types
import optree
import torch

import opake_compile as oc
from opake_compile.backends import trial
from opake_compile.graph.sources import Kept

ROOT = Path(__file__).parent.parent
SHAPES = {
    "scalar": (),
    "bias": (7,),
    "wide": (5, 7),
    "twin": (5, 7),
    "tall": (7, 5),
    "large": (130, 260),
    "cube": (3, 4, 5),
    "conv": (4, 3, 2, 2),
}
SMALL = {"bias": (7,), "wide": (5, 7), "twin": (5, 7), "large": (40, 50)}
CORRECTED = {"noise_bias_correction": True}
EAGER = {"backend": "eager"}


def tensors(seed, shapes=SMALL, dtype=torch.float64, scale=1.0, lead=()):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (scale * torch.randn((*lead, *shape), generator=generator, dtype=torch.float64)).to(
            dtype
        )
        for name, shape in sorted(shapes.items())
    }


def sigma_at(step):
    return 0.6 + 0.1 * (step % 5)


def noised(step, shapes=SMALL, dtype=torch.float64):
    """Gradients whose size and σ change from step to step."""
    grads = tensors(1000 + step, shapes, dtype, scale=0.7 + 0.2 * (step % 4))
    return opake.types.NoisedPytree(grads, 1.0, sigma_at(step))


def paired(step, shapes=SMALL):
    """Gradients with a second stream, which is negative in many places."""
    grads, noise = noised(step, shapes).pytree, tensors(2000 + step, shapes, scale=2.0)
    squares = {name: grads[name] ** 2 + noise[name] for name in grads}
    return opake.types.SecondMomentNoiseOutput(
        opake.types.NoisedPytree(grads, 1.0, 0.5), opake.types.NoisedPytree(squares, 1.0, 2.0)
    )


def clone(tree):
    return optree.tree_map(lambda t: t.detach().clone() if torch.is_tensor(t) else t, tree)


class Functional:
    """Drives a TorchOpt transformation, ours or a peer's."""

    def __init__(self, opt, params):
        self.opt, self.params = opt, clone(params)
        self.state = opt.init(self.params)

    def step(self, grads, **more):
        updates, self.state = self.opt.update(
            grads, self.state, params=self.params, inplace=False, **more
        )
        self.params = optree.tree_map(lambda p, u: p if u is None else p + u, self.params, updates)

    def save(self):
        return oc.serialization.state_dict(self.state)

    def load(self, saved):
        self.state = oc.serialization.from_state_dict(self.state, saved)


class InPlace:
    """Drives what `oc.compile` gives."""

    def __init__(self, opt, params):
        self.params = clone(params)
        self.optimizer = oc.compile(opt, self.params)

    def step(self, grads, **more):
        self.optimizer.step(grads=grads, **more)

    def save(self):
        return self.optimizer.state_dict()

    def load(self, saved):
        self.optimizer.load_state_dict(saved)


FRONTS = [Functional, InPlace]


def train(driver, steps, grads=noised):
    for step in range(steps) if isinstance(steps, int) else steps:
        driver.step(grads(step))
    return driver


def close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def same(actual, expected):
    """Bit for bit, also in trees that hold strings."""
    ours, spec = optree.tree_flatten(actual)
    for mine, theirs in zip(ours, spec.flatten_up_to(expected), strict=True):
        if torch.is_tensor(mine):
            close(mine, theirs, 0)
        else:
            assert mine == theirs


def differ(first, second):
    return not all(map(torch.equal, optree.tree_leaves(first), optree.tree_leaves(second)))


def through_disk(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@contextlib.contextmanager
def no_sync(device):
    """On a GPU, make any wait for the device an error."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def mlp(dtype=torch.float64):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)
    return torch.nn.Sequential(*layers).to(dtype)


def loss_at(model, step):
    batch = tensors(step, {"x": (16, 6), "y": (16, 3)}, next(model.parameters()).dtype)
    return (model(batch["x"]) - batch["y"]).square().mean()


def fit(model, optimizer, steps, after_step=lambda: None):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()
        after_step()
    return dict(model.state_dict())


def python(*args, cwd=ROOT, **env):
    """Run a new interpreter, and give what it printed."""
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def scratch_bytes(opt, shapes, target):
    """The most that any stage takes for a row: Inductor's scratch, and what is kept for later."""
    from opake_compile.backends import inductor

    used, listings = [], inductor.Assignment.listings

    def spy(self):
        assert self.tables and not self.libraries
        kernel, (sizes,) = self.table.kernel, self.table.sizes
        kept = [
            kernel.operands[at]
            for at in kernel.destinations
            if isinstance(kernel.bindings[at].source, Kept)
        ]
        size = sum(math.prod(operand.shape(sizes)) * operand.dtype.itemsize for operand in kept)
        used.extend(
            size + code.replay(c.sizes)[1] for code, own in self.tables.items() for c in own
        )
        return listings(self)

    params = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    with mock.patch.object(inductor.Assignment, "listings", spy):
        assert oc.explain(opt, params, target=target).backend == "inductor"
    return max(used)


def without_trials():
    """A kernel's first use would launch it once more."""
    return mock.patch.object(trial, "is_needed", return_value=False)
