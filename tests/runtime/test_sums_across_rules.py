"""Which global sums of different groups' rules are one sum."""

import pytest
import torch

import opake_compile as oc
from helpers import EAGER, FRONTS, SMALL, InPlace, close, tensors, train
from opake_compile.optimizers import adamw, lion, prodigy, sgd, weight_ema

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LABELS = {name: "a" if name in ("bias", "wide") else "b" for name in SMALL}
P, G = tensors(0), tensors(1)


def total(tree, labels="ab", power=2):
    return sum((x**power).sum() for name, x in tree.items() if LABELS[name] in labels)


def two_rules(front, a, b):
    return front(oc.by_label({"a": a, "b": b}, LABELS), P)


def check(front, a, b, factors):
    """Each rule returns `g` times a number."""
    ours = two_rules(front, oc.rule(a)(**EAGER), oc.rule(b)())
    ours.step(G)
    close(ours.params, {name: P[name] + G[name] * factors[LABELS[name] == "b"] for name in P})


@oc.rule
def ratio(g, p, state):
    return -0.1 * g * (oc.global_sum(p * p) / oc.global_sum(g * g)).sqrt()


@oc.rule
def normed(g, p, state):
    return -0.1 * g / oc.global_norm(g)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("other", [ratio, normed])
def test_unrelated_rules_step_as_each_would_alone(front, other):
    ours = train(two_rules(front, prodigy(**EAGER), other()), 4, tensors)
    for label, rule in (("a", prodigy), ("b", other)):
        own = {name: p for name, p in P.items() if LABELS[name] == label}
        alone = train(
            InPlace(rule(**EAGER), own), 4, lambda t, own=own: {k: tensors(t)[k] for k in own}
        )
        close({name: ours.params[name] for name in own}, alone.params)


@pytest.mark.parametrize("front", FRONTS)
def test_the_same_expression_meets_in_any_order_and_spelling(front):
    check(
        front,
        lambda g, p, state: g * oc.global_sum(p**3) / oc.global_sum(g * g) * oc.global_rms(p),
        lambda g, p, state: g / oc.global_rms(p) / oc.global_sum(g.square()) * oc.global_sum(p),
        [
            total(P, "a", 3) / total(G) * (rms := (total(P) / total(P, power=0)).sqrt()),
            total(P, "b", 1) / total(G) / rms,
        ],
    )


def test_a_sum_that_is_asked_for_twice_counts_once():
    check(
        InPlace,
        lambda g, p, state: g / (oc.global_sum(g * g) + oc.global_sum(g * g)),
        lambda g, p, state: g / oc.global_norm(g),
        [1 / (total(G) + total(G)), 1 / total(G).sqrt()],
    )


def squares(x):
    return oc.global_sum(x * x)


def test_a_shared_helper_meets_by_what_it_is_given():
    check(
        InPlace,
        lambda g, p, state: g * squares(p) / squares(g),
        lambda g, p, state: g / squares(g) * squares(p),
        [total(P) / total(G)] * 2,
    )


def test_a_shared_helper_that_is_given_different_things_meets_with_a_warning():
    with pytest.warns(UserWarning, match="give different expressions to one call"):
        check(
            InPlace,
            lambda g, p, state: g / squares(g),
            lambda g, p, state: g / squares(2 * g),
            [1 / (total(G, "a") + 4 * total(G, "b"))] * 2,
        )


def test_a_wrapper_spans_its_different_bases():
    @oc.rule
    def unit(g, p, state, base):
        update = state.apply("inner", base, g, p)
        return update / oc.global_norm(update)

    ours = two_rules(InPlace, unit(sgd(1.0, **EAGER)), unit(lion(1.0)))
    ours.step(G)
    assert total({name: ours.params[name] - P[name] for name in P}) == pytest.approx(1)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("rule", [prodigy(d0=0.01, **EAGER), adamw(update_rms_clip=0.1, **EAGER)])
def test_a_wrapped_rule_shares_sums_and_state_with_its_bare_self(front, rule):
    def grads(step):
        return {k: None if step < 3 and LABELS[k] == "b" else G[k] + step for k in G}

    ours = train(two_rules(front, rule, weight_ema(rule)), 6, grads)
    alone = train(InPlace(rule, P), 6, grads)
    close(ours.params, alone.params)
    if front is InPlace and rule.config.name == "adamw":
        close(*(run.optimizer.diagnostics()["rms"] for run in (ours, alone)))


def test_two_rules_in_one_wrapper_keep_their_own_numbers():
    def counter(start):
        @oc.rule
        def rule(g, p, state):
            state.model.write("n", n := state.model.read("n", start) + 1)
            return 0 * g + n

        return weight_ema(rule(**EAGER))

    ours = train(two_rules(InPlace, counter(0.0), counter(10.0)), 2)
    close(ours.params, {name: P[name] + {"a": 3, "b": 23}[LABELS[name]] for name in P})


def test_branches_of_one_rule_must_make_the_same_calls():
    @oc.rule
    def uneven(g, p, state):
        if g.ndim == 1:
            return g * oc.global_sum(g)
        return g * oc.global_sum(p) / oc.global_sum(g)

    with pytest.raises(oc.RuleError, match="different branches of uneven"):
        InPlace(uneven(**EAGER), P).step(G)


def test_sums_that_meet_are_differentiable():
    opt, params = oc.by_label({"a": ratio(), "b": normed()}, ["a", "b"]), [P["bias"], P["wide"]]

    def result(g):
        return opt.update([g, G["wide"]], opt.init(params), params=params)[0][1]

    close(result(G["bias"].clone().requires_grad_()), -0.1 * G["wide"] / total(G, "a").sqrt())
    assert torch.autograd.gradcheck(result, G["bias"].clone().requires_grad_())
