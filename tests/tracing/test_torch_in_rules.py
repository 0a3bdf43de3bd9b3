"""What plain torch gives, in the places where a compiler could give something else."""

import pytest
import torch
import torch.nn.functional as F

import opake_compile as oc
from helpers import close, same, tensors
from opake_compile.backends import lowering

pytestmark = pytest.mark.filterwarnings("error:opake_compile")
BIG = 2**24  # float32 cannot count on from here


def step_once(function, shapes, backend, dtype=torch.float64, number=0.3):
    """The updates of a one-line rule, and plain torch's."""

    @oc.rule
    def rule(g, p, state, number=number):
        return function(g, number).to(g.dtype)

    grads = tensors(0, {str(shape): shape for shape in shapes}, dtype)
    params = {name: torch.zeros_like(g) for name, g in grads.items()}
    oc.compile(rule(backend=backend), params).step(grads=grads)
    return params, {name: function(g, number).to(dtype) for name, g in grads.items()}


def pairs_of_rows(g, _):
    rows = g.sum(1)
    return g + (rows[:, None] - rows[None, :]).abs().mean(1, keepdim=True)


COMPILED = {
    "mutates inside": (lambda g, _: g.clamp(max=torch.quantile(g, 0.6)), [(50,)]),
    "composite": (lambda g, _: g * F.cosine_similarity(g, g.abs(), dim=0), [(50,)]),
    "slice past the end": (lambda g, _: g + g[:4096].sum(), [(3000,), (5000,)]),
    "0-d index": (lambda g, _: g - g.take(g.argmax()), [(50,)]),
    "outer product over chunks": (pairs_of_rows, [(300, 200)]),
    "number where torch takes no tensor": (F.leaky_relu, [(50,)]),
}


@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_operation(name):
    if name == "mutates inside" and torch.__version__ < "2.12":
        pytest.skip("torch 2.11 cannot trace quantile, so a slower back end runs it with a warning")
    close(*step_once(*COMPILED[name], "inductor"))


@pytest.fixture
def lowered(monkeypatch):
    """The kernels whose code is asked for, cached or not, each with the sizes left open."""
    asked, usual = [], lowering._code

    def code(kernel, fixed, hints, *rest):
        asked.append((kernel.text, hints))
        return usual(kernel, fixed, hints, *rest)

    monkeypatch.setattr(lowering, "_code", code)
    return asked


def test_an_empty_piece_does_not_keep_a_rule_from_being_compiled(lowered):
    @oc.rule
    def rule(g, p, state):
        state.write("rest", g[7:])
        return -g

    oc.compile(rule(), [p := torch.zeros(7)]).step(grads=[torch.ones(7)])
    assert lowered and p.eq(-1).all()


def test_a_cut_into_rows_is_compiled_for_the_leafs_own_shape(lowered):
    """At the made-up size that stands for an open one, it would have thousands of results."""
    close(*step_once(lambda g, _: torch.stack(g.unbind()[::-1]), [(3, 4)], "inductor"))
    assert {len(hints) for text, hints in lowered if "unbind" in text} == {0}


def test_a_view_after_contiguous():
    close(*step_once(lambda g, _: g.T.contiguous().view(-1).view_as(g), [(4, 5)], "eager"))


@pytest.mark.parametrize("count", [torch.numel, lambda g: g.nelement()])
def test_a_number_about_one_leaf_is_not_used_for_another(count):
    close(*step_once(lambda g, _: g / count(g), [(4, 5), (6, 7)], "eager"))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [lambda x, n: n * x, lambda x, n: x * n, lambda x, n: x / n])
def test_a_hyperparameter_is_not_rounded_to_a_narrow_dtype(scale, narrow):
    same(*step_once(lambda g, n: scale(g.to(narrow), n), [(999,), ()], "eager", torch.float32))


def test_a_literal_keeps_its_digits_beside_a_number_that_left_the_graph():
    def function(g, number):
        return (g.double() * 0.1 - g.double() / 10) * 1e9 + float(number)

    close(*step_once(function, [(9,)], "eager", torch.float32), 1e-6)


INTEGERS = {
    "hyper-parameter": lambda seen, step, stride, g: seen + stride,
    "step count": lambda seen, step, stride, g: seen + step,
    "size": lambda seen, step, stride, g: seen + g.numel() * g.shape[0],
    "arithmetic": lambda seen, step, stride, g: seen + (step * stride + 1) // 2,
    "mask": lambda seen, step, stride, g: seen + (g > 0) * stride,
    "where": lambda seen, step, stride, g: seen + torch.where(g > 0, step, 0),
    "where on numbers": lambda seen, step, stride, g: seen + torch.where(step > 1, stride, 1),
    "cast": lambda seen, step, stride, g: seen + (step + BIG).long(),
    "full_like": lambda seen, step, stride, g: seen + torch.full_like(seen, 1.5),
    "truncation": lambda seen, step, stride, g: torch.div(
        -3 * seen - 1, stride, rounding_mode="trunc"
    ),
}


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_an_integer_state_stays_one(backend):
    def start(p, stride):
        return torch.full_like(p, BIG, dtype=torch.int64) + stride * p.shape[0]

    @oc.rule
    def rule(g, p, state, stride=3):
        for name, advance in INTEGERS.items():
            state.write(name, advance(state.read(name, start(p, stride)), state.step, stride, g))
        return -g

    p, g = torch.zeros(3), torch.tensor([1.0, -1.0, 2.0])
    optimizer = oc.compile(rule(backend=backend), [p])
    expected = dict.fromkeys(INTEGERS, start(p, 3))
    for step in torch.arange(1, 4):
        optimizer.step(grads=[g])
        expected = {name: INTEGERS[name](seen, step, 3, g) for name, seen in expected.items()}
    same({name: optimizer.state[p][name] for name in INTEGERS}, expected)


@pytest.mark.parametrize(
    "select",
    [
        lambda g: g[g > 0],
        lambda g: g.nonzero(),
        lambda g: torch.nonzero(g, as_tuple=True)[0],
        lambda g: torch.where(g > 0)[0],
        lambda g: g.argwhere(),
        lambda g: g.masked_select(g > 0),
        lambda g: g.unique(),
        lambda g: torch.unique_consecutive(g),
        lambda g: g.long().bincount(),
    ],
)
def test_a_shape_that_depends_on_values_is_refused(select):
    with pytest.raises(oc.RuleError, match=r"depends on the values(.|\n)*torch\.where"):
        step_once(lambda g, _: g + select(g).sum(), [(5,)], "eager")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g, _: F.batch_norm(g, g[0], g[1], training=True), "in place"),
        (lambda g, _: F.embedding(torch.arange(4), g, max_norm=1.0), "in place"),
        (lambda g, _: g[torch.arange(4).numpy()], "cannot take a ndarray"),
        (lambda g, _: g[1:].as_strided((4, 3), (1, 1)), "lie in memory"),
        (lambda g, _: F.leaky_relu(g, g.mean()), "leaky_relu"),
    ],
)
def test_what_a_kernel_cannot_do_is_refused(function, message):
    with pytest.raises(oc.RuleError, match=message):
        step_once(function, [(4, 3)], "eager")


@pytest.mark.parametrize("start", [{"init": None}, {}])
def test_state_with_no_start_value_is_refused(start):
    @oc.rule
    def rule(g, p, state):
        update = state.read("L", **start) @ g
        state.write("L", g @ g.T)
        return update

    with pytest.raises(oc.RuleError, match=r"'L' .*start value"):
        oc.compile(rule(backend="eager"), [torch.zeros(4, 3)]).step(grads=[torch.ones(4, 3)])


@pytest.mark.parametrize("given", [{"lr": torch.ones(3)}, {"betas": torch.full((3,), 0.9)}])
@pytest.mark.parametrize("later", [False, True])
def test_a_tensor_of_the_wrong_shape_is_no_hyperparameter(given, later):
    p = torch.zeros(3)
    with pytest.raises(oc.ConfigurationError, match=rf"{min(given)}.*\(3,\)"):
        optimizer = oc.compile(oc.optimizers.adamw(backend="eager", **{} if later else given), [p])
        optimizer.param_groups[0].update(given)
        optimizer.step(grads=[torch.ones(3)])
    assert not p.any()
