"""The vocabulary of rules, and the errors for faulty ones."""

import copy
import math
import pickle

import pytest
import torch

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    SMALL,
    Functional,
    InPlace,
    close,
    same,
    tensors,
    train,
)


def update(function, grads, steps=1, **options):
    """The last update of a rule, for parameters that equal the gradients."""
    opt = oc.rule(function)(**options)
    state = opt.init(grads)
    for _ in range(steps):
        updates, state = opt.update(grads, state, params=grads, noise_stddev=1.0)
    return updates


def test_global_numbers_span_the_leaves_that_have_a_gradient():
    opt = oc.rule(lambda g, p, state: oc.global_sum(g) + g * oc.global_norm(g) / oc.global_rms(p))()
    params, grads = tensors(0), tensors(1) | {"twin": None}
    updates, _ = opt.update(grads, opt.init(params), params=params)
    g, p = (
        torch.cat([tree[k].flatten() for k in SMALL if k != "twin"]) for tree in (grads, params)
    )
    factor = g.norm() / p.square().mean().sqrt()
    close(updates, {k: None if x is None else g.sum() + x * factor for k, x in grads.items()})


def test_a_global_sum_of_one_number_a_leaf():
    grads = tensors(0)
    total = sum(g.norm() for g in grads.values())
    close(
        update(lambda g, p, state: g / oc.global_sum(g.norm()), grads),
        {k: g / total for k, g in grads.items()},
    )


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_a_global_number_as_state_beside_leaves_of_several_ranks(backend):
    grads = tensors(0, {"a": (7,), "b": (5, 7), "c": (150, 256), "d": (), "e": (1, 3)})
    total = sum(g.sum() for g in grads.values())
    result = update(
        lambda g, p, state: g * state.ema("s", oc.global_sum(g), 0.5), grads, 2, backend=backend
    )
    close(result, {name: g * 0.75 * total for name, g in grads.items()})


def test_torchs_python_wrappers():
    def rule(g, p, state):
        return torch.nn.functional.normalize(g, dim=-1) * torch.norm(p) / torch.linalg.norm(g)

    grads = tensors(0)
    close(update(rule, grads, **EAGER), {name: rule(g, g, None) for name, g in grads.items()})


def test_sizes_are_each_leafs_own():
    def rule(g, p, state):
        return g * math.sqrt(max(1, g.shape[0] / g.shape[1])) / g.numel()

    grads = tensors(0, {"tall": (7, 5), "wide": (5, 7), "taller": (9, 2), "square": (4, 4)})
    close(update(rule, grads), {name: rule(g, None, None) for name, g in grads.items()})


def test_a_branch_on_a_hyper_parameter_is_traced_again():
    @oc.rule
    def either(g, p, state, lr=1.0):
        return -g if lr > 0.5 else math.exp(lr) * g

    ours = InPlace(either(**EAGER), {"w": torch.zeros(2)})
    for lr in (1.0, 0.0, 0.9, math.log(1.5)):
        ours.optimizer.param_groups[0]["lr"] = lr
        ours.step({"w": torch.ones(2)})
    close(ours.params["w"], torch.full((2,), 0.5), 1e-6)


def test_state_may_be_one_number_a_leaf_and_start_from_the_parameter():
    def rule(g, p, state, scale=2.0):
        total = state.read("total", scale * p.norm()) + g.abs().amax()
        state.write("total", total)
        return g * state.step / total

    grads = tensors(0)
    close(
        update(rule, grads, 3),
        {k: 3 * g / (2 * g.norm() + 3 * g.abs().max()) for k, g in grads.items()},
    )


def test_state_that_is_swapped_is_read_before_it_is_written():
    @oc.rule
    def delayed(g, p, state):
        newer, older = state.read("newer"), state.read("older")
        state.write("newer", g)
        state.write("older", newer)
        return older

    ours = train(InPlace(delayed(), tensors(0)), 4, lambda step: tensors(step + 1))
    close(ours.params, {k: tensors(0)[k] + tensors(1)[k] + tensors(2)[k] for k in SMALL})


def test_the_direction_is_returned_clipped_and_its_argument_is_not():
    grads = {"w": torch.full((4,), 8.0)}
    result = update(lambda g, p, state: oc.direction(g) + g, grads, update_rms_clip=2.0, **EAGER)
    close(result["w"], torch.full((4,), 10.0))


@pytest.mark.parametrize("front", FRONTS)
def test_one_rule_applies_two_others(front):
    @oc.rule
    def mean_of(g, p, state, first, second):
        return (state.apply("a", first, g, p) + state.apply("b", second, g, p)) / 2

    bases = oc.optimizers.adam(0.1, **CORRECTED, **EAGER), oc.optimizers.lion(0.2, **EAGER)
    parts = [train(Functional(base, tensors(0)), 4).params for base in bases]
    ours = train(front(mean_of(*bases), tensors(0)), 4)
    close(ours.params, {name: (parts[0][name] + parts[1][name]) / 2 for name in SMALL})


def test_names_stay_text():
    name = "x'\"\n); import os #{0}\\"
    params = {name: torch.zeros(3)}
    ours = InPlace(oc.rule(lambda g, p, state: state.ema(name, g, 0.5))(), params)
    ours.step({name: torch.ones(3)})
    assert (ours.params[name] == 0.5).all()
    assert not any("import os #" in kernel.source for kernel in oc.explain(ours.optimizer).kernels)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_transformation_and_its_state_survive_copying(copier):
    ours = train(
        Functional(
            oc.optimizers.schedule_free(oc.optimizers.adam(**CORRECTED, **EAGER)), tensors(0)
        ),
        2,
    )
    twin = copier(ours)
    same(train(twin, 2).params, train(ours, 2).params)


def branches_on_a_tensor(g, p, state):
    return g if g.norm() > 1 else -g  # here


def reads_a_value(g, p, state):
    return g / g.norm().item()  # here


def has_the_wrong_shape(g, p, state):
    return g.sum(0)  # here


def returns_nothing(g, p, state):
    state.ema("m", g, 0.9)  # here


def squares_a_sign(g, p, state):
    x = g.sign()  # here
    return g / state.second_moment("v", x, 0.9)


def squares_a_clip(g, p, state):
    x = g.clamp(-1, 1)  # here
    return g / state.second_moment("v", x, 0.9)


def writes_in_place(g, p, state):
    return g.mul_(2)  # here


def writes_twice(g, p, state):
    state.write("m", g)
    state.write("m", -g)  # here
    return g


def draws_its_own_noise(g, p, state):
    return g + torch.randn_like(g)  # here


def starts_from_the_gradient(g, p, state):
    return state.read("m", init=g)  # here


def has_a_typo(g, p, state):
    return g.sqroot()  # here


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches_on_a_tensor, "torch.where"),
        (reads_a_value, "the value of a tensor"),
        (has_the_wrong_shape, r"has shape \(7,\), but the parameter has shape \(5, 7\)"),
        (returns_nothing, "must return its update"),
        (squares_a_sign, "'v' cannot be derived.*`sign`"),
        (squares_a_clip, "'v' cannot be derived"),
        (writes_in_place, "cannot change a tensor in place"),
        (writes_twice, "'m' is written twice"),
        (draws_its_own_noise, "Use oc.gaussian"),
        (starts_from_the_gradient, "may use only p and hyper-parameters"),
        (has_a_typo, "no attribute 'sqroot'"),
    ],
)
def test_a_faulty_rule_is_quoted(function, message):
    options = CORRECTED if function.__name__.startswith("squares") else {}
    with pytest.raises(oc.RuleError, match=message) as caught:
        oc.compile(oc.rule(function)(**options), {"w": torch.ones(5, 7, requires_grad=True)})
    assert "# here" in str(caught.value) and __file__ in str(caught.value)


def test_the_vocabulary_outside_a_rule():
    with pytest.raises(oc.RuleError, match="only inside a function decorated"):
        oc.global_norm(torch.ones(2))


def test_an_operator_in_place_must_have_its_result_used():
    @oc.rule
    def decaying(g, p, state, is_used=True):
        p *= 0.5
        return -g - p if is_used else -g

    optimizer = oc.compile(decaying(backend="eager"), [weight := torch.ones(3)])
    optimizer.step(grads=[torch.ones(3)])
    assert weight.tolist() == [-0.5] * 3
    with pytest.raises(oc.RuleError, match=r"never used(.|\n)*p \*= 0.5"):
        oc.compile(decaying(is_used=False), [weight.requires_grad_()])
    with pytest.raises(oc.RuleError, match="g, p and state, in order"):
        oc.rule(lambda p, g, state: -g)
