"""Random rules on random trees, beside a plain loop over the leaves that runs the same function."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opake_compile as oc
from helpers import EAGER, FRONTS, close, tensors, through_disk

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


# Tests of the step, state.model, a rule for each group, and the guards

TESTS = {
    "always": lambda t: True,
    "first": lambda t: t == 1,
    "even": lambda t: t % 2 == 0,
    "listed": lambda t: t in (2, 3),
    "late": lambda t: t > 3,
}
QUANTITIES = {
    "squares": lambda g, p: g * g,
    "weights": lambda g, p: p.abs(),
    "product": lambda g, p: (g * p).abs(),
}
LOCAL = st.sampled_from(sorted(OPERATIONS.keys() - {"global", "global state", "ema"}))
BRANCHING = st.lists(st.tuples(st.sampled_from(sorted(TESTS)), LOCAL, LOCAL), max_size=2)
RULE = st.tuples(BRANCHING, st.sampled_from(sorted(QUANTITIES)))


def branching(program, g, p, state):
    """Each side has state of its own, which rests on the other."""
    u = g
    for at, (test, *sides) in enumerate(program):
        side = 0 if TESTS[test](state.step) else 1
        u = OPERATIONS[sides[side]](u, p, state, f"s{at}_{side}", None)
    return u + g


def make_rule(program, quantity):
    # A call of its own for each quantity, as unrelated rules have.
    sums = {
        "squares": lambda x: oc.global_sum(x),
        "weights": lambda x: oc.global_sum(x),
        "product": lambda x: oc.global_sum(x),
    }

    @oc.rule
    def rule(g, p, state, lr):
        total = 0.5 * state.model.read("total", 1.0) + sums[quantity](QUANTITIES[quantity](g, p))
        state.model.write("total", total)
        return -lr * oc.direction(branching(program, g, p, state)) / total.sqrt()

    return rule


class PlainGroups:
    """Each leaf's group is a rule's place, a rate and a bound on the RMS."""

    def __init__(self, rules, groups, params, norm_clip):
        self.rules, self.groups, self.params, self.norm_clip = rules, groups, params, norm_clip
        self.states, self.totals = {name: PlainState() for name in params}, [1.0] * len(rules)

    def step(self, grads):
        grads, params = {k: g for k, g in grads.items() if g is not None}, self.params
        norm = torch.cat([g.flatten() for g in grads.values()]).norm()
        if not norm.isfinite():
            return
        if self.norm_clip:
            grads = {k: g * min(1, self.norm_clip / (norm + 1e-6)) for k, g in grads.items()}
        sums, u = dict.fromkeys(QUANTITIES, 0), {}
        for name, g in grads.items():
            program, quantity = self.rules[self.groups[name][0]]
            self.states[name].step += 1
            sums[quantity] += QUANTITIES[quantity](g, params[name]).sum()
            u[name] = branching(program, g, params[name], self.states[name])
        for at in {self.groups[name][0] for name in grads}:
            self.totals[at] = 0.5 * self.totals[at] + sums[self.rules[at][1]]
        rms = torch.cat([x.flatten() for x in u.values()]).square().mean().sqrt()
        for name, x in u.items():
            at, lr, bound = self.groups[name]
            factor = 1 / max(1, rms / bound) if bound else 1
            params[name] = params[name] - lr * factor * x / self.totals[at].sqrt()


@settings(max_examples=25, derandomize=True)
@given(
    rules=st.lists(RULE, min_size=2, max_size=2),
    leaves=st.lists(
        st.tuples(SHAPE, st.integers(0, 1), st.sampled_from([None, 0.3]), st.booleans()),
        min_size=2,
        max_size=4,
    ),
    norm_clip=st.sampled_from([None, 1.5]),
    faults=st.none() | st.sets(st.integers(0, 5), max_size=2),
    front=st.sampled_from(FRONTS),
    absent=st.sets(st.tuples(st.integers(1, 3), st.integers(0, 5)), max_size=5),
)
def test_groups_of_branching_rules_under_guards(rules, leaves, norm_clip, faults, front, absent):
    factories = [make_rule(*rule) for rule in rules]
    options = {"grad_norm_clip": norm_clip, "skip_nonfinite": faults is not None, **EAGER}
    shapes, groups, by_name = {}, {}, {}
    for number, (shape, at, bound, is_wrapped) in enumerate(leaves):
        name, lr = f"leaf{number}", 0.1 * (number + 1)
        shapes[name], groups[name] = shape, (at, lr, bound)
        rule = factories[at](lr, update_rms_clip=bound, **options)
        by_name[name] = oc.optimizers.weight_ema(rule) if is_wrapped else rule
    opt = oc.by_label(by_name, {name: name for name in shapes})
    ours = front(opt, tensors(0, shapes))
    plain = PlainGroups(rules, groups, tensors(0, shapes), norm_clip)
    for step in range(6):
        if step == 3:
            saved, ours = through_disk(ours.save()), front(opt, ours.params)
            ours.load(saved)
        grads = tensors(step + 1, shapes)
        grads |= {f"leaf{at}": None for at in range(len(leaves)) if (at, step) in absent}
        if step in (faults or ()):
            grads["leaf0"] *= torch.inf if step % 2 else torch.nan
        ours.step(grads)
        plain.step(grads)
    close(ours.params, plain.params)
