"""Random rules on random trees, beside a plain loop over the leaves that runs the same function."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opake_compile as oc
from helpers import FRONTS, close, tensors

OPERATIONS = {
    "add": lambda a, b, state, name, total: a + 0.5 * b,
    "product": lambda a, b, state, name, total: a * b.tanh(),
    "quotient": lambda a, b, state, name, total: a / (1 + b.abs()),
    "where": lambda a, b, state, name, total: torch.where(a > 0.1, a, 0.3 * b),
    "maximum": lambda a, b, state, name, total: torch.maximum(a, -b),
    "by step": lambda a, b, state, name, total: a * (1 - 0.7**state.step),
    "by size": lambda a, b, state, name, total: a / a.numel() ** 0.25,
    "ema": lambda a, b, state, name, total: state.ema(name, a, 0.6, debias=True),
    "moment": lambda a, b, state, name, total: a / (1 + state.second_moment(name, b, 0.8)).sqrt(),
    "norm": lambda a, b, state, name, total: a / (1 + b.norm()),
    "leaf state": lambda a, b, state, name, total: a + state.ema(name, b.mean(), 0.5),
    "global": lambda a, b, state, name, total: a / (1 + total()).sqrt(),
    "global state": lambda a, b, state, name, total: a / (1 + state.ema(name, total(), 0.5)).sqrt(),
    "rows": lambda a, b, state, name, total: a - b.mean(-1, keepdim=True) if a.ndim else a,
    "matmul": lambda a, b, state, name, total: (a @ b.mT).tanh() @ b / 9 if a.ndim > 1 else b,
    "flip": lambda a, b, state, name, total: a.flatten().flip(0).reshape(a.shape),
}
STEP = st.tuples(st.sampled_from(sorted(OPERATIONS)), st.integers(0, 3), st.integers(0, 3))
SHAPE = st.lists(st.integers(1, 5), max_size=3).map(tuple) | st.just((190, 180))


class PlainState:
    def __init__(self):
        self.step, self.values = 0, {}

    def ema(self, name, x, decay, debias=False):
        self.values[name] = decay * self.values.get(name, 0) + (1 - decay) * x
        return self.values[name] / (1 - decay**self.step if debias else 1)

    def second_moment(self, name, x, decay):
        return self.ema(name, x * x, decay)


def directions(program, grads, params, states, add_up):
    """Runs the program on each leaf in turn, one operation at a time."""
    values = {name: [params[name], g] for name, g in grads.items() if g is not None}
    for at, (operation, *backs) in enumerate(program):
        args = {k: [own[-1 - back % len(own)] for back in backs] for k, own in values.items()}

        def total(args=args):
            return sum(add_up(b * b) for _, b in args.values())

        for name, own in values.items():
            own.append(OPERATIONS[operation](*args[name], states[name], f"s{at}", total))
    return {name: own[-1] + own[1] for name, own in values.items()}


def compare(program, shapes, clip, front, absent, backend):
    @oc.rule
    def rule(g, p, state, lr=0.1):
        return -lr * oc.direction(directions(program, {0: g}, [p], [state], oc.global_sum)[0])

    shapes = {f"leaf{at}": shape for at, shape in enumerate([*shapes, shapes[0]])}
    params, states = tensors(0, shapes), {name: PlainState() for name in shapes}
    ours = front(rule(update_rms_clip=clip, backend=backend), params)
    for step in range(4):
        grads = tensors(step + 1, shapes)
        grads = {
            k: None if at and (at, step) in absent else g for at, (k, g) in enumerate(grads.items())
        }
        ours.step(grads)
        for name, grad in grads.items():
            states[name].step += grad is not None
        expected = directions(program, grads, params, states, torch.sum)
        rms = torch.cat([u.flatten() for u in expected.values()]).square().mean().sqrt()
        for name, u in expected.items():
            params[name] = params[name] - 0.1 * u / (max(1, rms / clip) if clip else 1)
    close(ours.params, params)


def cases(most_shapes):
    return given(
        program=st.lists(STEP, min_size=2, max_size=6),
        shapes=st.lists(SHAPE, min_size=1, max_size=most_shapes),
        clip=st.sampled_from([None, 0.3]),
        front=st.sampled_from(FRONTS),
        absent=st.sets(st.tuples(st.integers(1, 4), st.integers(0, 3)), max_size=4),
    )


@settings(max_examples=10)
@cases(most_shapes=2)
def test_compiled(program, shapes, clip, front, absent):
    compare(program, shapes, clip, front, absent, "inductor")


@settings(max_examples=150)
@cases(most_shapes=5)
def test_eager(program, shapes, clip, front, absent):
    compare(program, shapes, clip, front, absent, "eager")
