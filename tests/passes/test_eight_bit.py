"""`state_dtype=torch.int8`, beside the same rule with float32 state."""

import functools
import math

import pytest
import torch

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    Functional,
    InPlace,
    clone,
    close,
    paired,
    same,
    scratch_bytes,
    tensors,
    train,
)
from opake_compile import optimizers
from opake_compile.optimizers import adafactor, adamw, schedule_free, sgd, weight_ema
from opake_compile.runtime.state_conversion import StoredState
from private_runs import NOISES, clipped, private
from table import EVERYTHING_ON

INT8 = {"state_dtype": torch.int8}
SHAPES = {"rows": (40, 512), "narrow": (600, 8), "vector": (4100,), "small": (5, 7)}
ONE = {"w": (64, 512)}
pytestmark = pytest.mark.filterwarnings("ignore:The σ that a step is given")
on_fronts = pytest.mark.parametrize("front", FRONTS)


def floats(seed, shapes=SHAPES, **more):
    return tensors(seed, shapes, torch.float32, **more)


def steady(step, shapes=SHAPES):
    """The signal dominates, so no coordinate sits where v = φ."""
    mean = {name: 2 * g.sign() + g for name, g in floats(999, shapes).items()}
    return oc.NoisedPytree({k: mean[k] + g / 2 for k, g in floats(step, shapes).items()}, 1.0, 0.5)


def error(ours, theirs, start):
    """For the worst leaf, the distance between two runs over how far one has moved."""
    return max(
        float((ours.params[k] - theirs.params[k]).norm() / (theirs.params[k] - start[k]).norm())
        for k in start
    )


def held(driver, leaf="w"):
    if isinstance(driver, InPlace):
        return driver.optimizer.state[driver.params[leaf]]
    return {k: tree[leaf] for k, tree in driver.state.slots.items() if tree[leaf] is not None}


def value(driver, name, leaf="w"):
    return StoredState(leaf, held(driver, leaf), {}).value(name)


def codes(opt, shape=(64, 512)):
    """For each state that is a tensor, its code or else its dtype."""
    state = opt.init({"w": torch.zeros(shape)})
    return {
        name.partition(":")[0]: name.partition(":")[2] or tree["w"].dtype
        for name, tree in state.slots.items()
        if torch.is_tensor(tree["w"]) and not name.endswith(":scales")
    }


MAKERS = {str(c): lambda c=c, **more: c.make(optimizers, **more) for c in EVERYTHING_ON[:-1]}
MAKERS |= {
    "schedule_free": lambda **more: schedule_free(adamw(0.01, **CORRECTED), **more),
    "amsgrad": lambda **more: adamw(amsgrad=True, **more),
    "prodigy": lambda **more: optimizers.prodigy(d0=1e-2, growth_rate=1.0, **more),
    "guards": lambda **more: adamw(grad_norm_clip=1.0, skip_nonfinite=True, **CORRECTED, **more),
    "clip21": lambda **more: optimizers.clip21_sgd2m(0.1, 0.5, 0.5, 50.0, 0.1, key=1, **more),
}


@on_fronts
@pytest.mark.parametrize("name", MAKERS)
def test_every_rule_follows_its_float32_run(name, front):
    ours, theirs = (
        train(front(MAKERS[name](**EAGER, **more), floats(0)), 8, steady) for more in (INT8, {})
    )
    assert any(
        state.dtype == torch.int8 for state in held(ours, "rows").values() if torch.is_tensor(state)
    )
    assert error(ours, theirs, floats(0)) < 0.02


@pytest.mark.parametrize("make", [optimizers.muon, optimizers.soap])
def test_rules_with_matrix_products(make):
    shapes = {"w": (64, 64)}
    ours, theirs = (
        train(InPlace(make(**EAGER, **more), floats(0, shapes)), 6, lambda s: floats(s + 1, shapes))
        for more in (INT8, {})
    )
    assert 0 < error(ours, theirs, floats(0, shapes)) < 0.03


@pytest.mark.parametrize("drift", [0.0, 0.3])
def test_displacement_on_rows_whose_scales_differ_a_thousandfold(drift):
    scales, start = torch.logspace(-3, 0, 64)[:, None], {"w": torch.zeros(ONE["w"])}

    def grads(step):
        return {"w": scales * (floats(step + 1, ONE)["w"] + drift * floats(0, ONE)["w"])}

    ours, theirs = (train(InPlace(adamw(**EAGER, **m), start), 200, grads) for m in (INT8, {}))
    apart = (ours.params["w"] - theirs.params["w"]).norm(dim=1) / theirs.params["w"].norm(dim=1)
    assert apart.max() < 0.06


@oc.rule
def by_hand(g, p, state):
    """Its names say the opposite of what the states hold."""
    state.write("mu", square := 0.9 * state.read("mu") + 0.1 * g * g)
    state.write("exp_avg", largest := (0.9 * state.read("exp_avg")).maximum(g.abs()))
    update = -state.ema("nu", g + 0.1 * p, 0.9) / (square.sqrt() + largest)
    state.ema("momentum", p + update, 0.9)
    state.write("last", p)
    return update


def test_the_code_comes_from_the_graph():
    wide = torch.float32
    assert codes(by_hand(**INT8)) == {
        "mu": "square",
        "exp_avg": "square",
        "nu": "signed",
        "momentum": wide,
        "last": wide,
    }
    assert codes(adamw(amsgrad=True, **CORRECTED, **INT8)) == {
        "mu": "signed",
        "nu": "excess",
        "nu_max": "square",
    }


@pytest.mark.parametrize(
    "inverse",
    [lambda old, new: 1 / old, lambda old, new: new**-1, lambda old, new: (old + 1e-9).rsqrt()],
)
def test_any_way_to_divide_by_a_state_keeps_it_from_rounding_to_zero(inverse):
    @oc.rule
    def rule(g, p, state):
        old = state.read("u", 1e-3)
        state.write("u", new := (0.999 * old).maximum(g.abs()))
        return -g * inverse(old, new)

    assert codes(rule(**INT8)) == {"u": "square"}


@pytest.mark.parametrize(
    ("rule", "options", "names", "why", "grad"),
    [
        (
            optimizers.rmsprop,
            {"centered": True, "momentum": 0.5},
            ["mu", "nu"],
            "difference of states",
            lambda noise: floats(0, ONE)["w"] + noise / 30,
        ),
        (
            optimizers.adadelta,
            {},
            ["v_g"],
            "'v_dx' is divided by it",
            lambda noise: noise * torch.tensor([1e3] + [0.1] * 511),
        ),
    ],
)
def test_a_state_whose_errors_are_magnified_is_left_unless_named(rule, options, names, why, grad):
    start = {"w": torch.zeros(ONE["w"])}
    exact, ours, named = (
        train(
            InPlace(rule(**options, **EAGER, state_dtype=dtype), start),
            500,
            lambda step: {"w": grad(floats(step + 1, ONE)["w"])},
        )
        for dtype in (None, torch.int8, dict.fromkeys(names, torch.int8))
    )
    assert 0 < error(ours, exact, start) < 0.06 and error(named, exact, start) > 0.2
    notes = sorted(oc.explain(ours.optimizer).notes)
    assert [note.split("'")[1] for note in notes] == names and why in notes[0]


def test_a_state_that_only_feeds_a_moment_is_not_left():
    @oc.rule
    def belief(g, p, state):
        m = state.ema("m", g, 0.9)
        return -m / (state.ema("s", (g - m).square(), 0.99).sqrt() + 1e-8)

    assert codes(belief(**INT8)) == {"m": "signed", "s": "square"}
    assert codes(optimizers.rmsprop(momentum=0.9, **INT8)) == {"nu": "square", "trace": "signed"}


def test_explain_says_when_every_leaf_is_too_small():
    assert "fewer than 4,096" in str(oc.explain(adamw(**INT8, **EAGER), [torch.zeros(5, 7)]))
    assert not oc.explain(adamw(**INT8, **EAGER), floats(0)).notes


def test_a_functional_state_reads_as_floats():
    ours, theirs = (
        train(Functional(adamw(**CORRECTED, **EAGER, **more), floats(0)), 2, steady)
        for more in (INT8, {})
    )
    for name in ("mu", "nu"):
        for leaf, wanted in getattr(theirs.state, name).items():
            assert (getattr(ours.state, name)[leaf] - wanted).norm() < 0.02 * wanted.norm()


def test_naming_one_state_twice_is_refused():
    with pytest.raises(oc.ConfigurationError, match="twice, as 'mu' and as 'exp_avg'"):
        oc.optim.AdamW([torch.zeros(3)], state_dtype={"exp_avg": torch.int8, "mu": torch.bfloat16})


def test_what_stays_in_float32():
    wide = torch.float32
    assert set(codes(adamw(**INT8), (63, 65)).values()) == {wide}
    assert codes(adafactor(beta1=0.9, **INT8)) == {"v_row": wide, "v_col": wide, "m": "signed"}
    assert codes(schedule_free(sgd(0.1, 0.9), **INT8)) == {
        "z": wide,
        "x": wide,
        "inner.trace": "signed",
    }
    assert codes(weight_ema(sgd(0.1), **INT8)) == {"average": wide}
    assert codes(optimizers.prodigy(**INT8))["p0"] == wide
    square = codes(optimizers.soap(**INT8), (64, 64))
    assert {name for name, code in square.items() if code != wide} == {"nu"}


def test_a_copy_that_is_never_written_is_not_rounded():
    assert codes(optimizers.prodigy(state_dtype=torch.bfloat16))["p0"] == torch.float32


def test_a_dict_names_states():
    mixed = adamw(state_dtype={"mu": torch.int8, "nu": torch.bfloat16})
    assert codes(mixed, (3, 5)) == codes(mixed, ()) == {"mu": "signed", "nu": torch.bfloat16}
    assert codes(adamw(state_dtype={"nu": torch.int8})) == {"mu": torch.float32, "nu": "square"}
    param = torch.nn.Parameter(torch.zeros(8))
    optimizer = oc.optim.AdamW([param], state_dtype={"exp_avg_sq": torch.int8}, **EAGER)
    assert optimizer.state_dict()["state"][0].keys() == {
        "step",
        "exp_avg",
        "nu:square",
        "nu:scales",
    }


@on_fronts
def test_named_factors_and_copies(front):
    named = dict.fromkeys(["inner.v_row", "inner.v_col", "inner.v", "x"], torch.int8)
    ours, theirs = (
        train(front(schedule_free(adafactor(0.3), **EAGER, **more), floats(0)), 4, steady)
        for more in ({"state_dtype": named}, {})
    )
    assert {"inner.v_row:square", "x:signed"} < held(ours, "rows").keys()
    assert error(ours, theirs, floats(0)) < 0.05
    if front is InPlace:
        ours.optimizer.eval()
        same(ours.params["rows"], value(ours, "x", "rows"))


@on_fronts
@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ({"momentum": torch.int8}, "names 'momentum'.*It has 'mu', 'nu', 'nu_phi'"),
        ({"nu_phi": torch.int8}, "cannot name 'nu_phi': it is one number"),
        ({"mu": torch.uint8}, "state_dtype must be"),
        ({0: torch.int8}, "state_dtype must be"),
        ("int8", "state_dtype must be"),
    ],
)
def test_a_bad_dict_is_refused(front, dtype, message):
    with pytest.raises(oc.ConfigurationError, match=message):
        front(adamw(state_dtype=dtype, **CORRECTED), floats(0))


@pytest.mark.parametrize("quiet", [1.0, 0.03, 1e-3])
def test_a_slow_average_decays_beside_large_neighbours(quiet):
    ours, grads = InPlace(adamw(**INT8, **EAGER), floats(0, ONE)), torch.ones(ONE["w"])
    grads[:, ::2] = quiet
    train(ours, 20, lambda _: {"w": grads})
    before, grads[:, ::2] = value(ours, "nu")[:, ::2].mean(), 0.0
    train(ours, 300, lambda _: {"w": grads})
    assert value(ours, "nu")[:, ::2].mean() / before == pytest.approx(0.999**300, rel=0.02)


def test_a_moment_far_below_its_neighbours_makes_no_large_step():
    grads = torch.full(ONE["w"], 1e-6)
    grads[:, ::256] = 1.0
    ours = train(
        InPlace(adamw(1.0, eps=1e-20, weight_decay=0, **INT8, **EAGER), {"w": 0 * grads}),
        3,
        lambda _: {"w": grads},
    )
    before = clone(ours.params)
    ours.step({"w": 0 * grads})
    assert (ours.params["w"] - before["w"]).abs().max() < 5


@oc.rule
def over_the_largest(g, p, state, lr=1e-3):
    state.write("u", u := (0.999 * state.read("u")).maximum(g.abs()))
    return -lr * state.ema("m", g, 0.9, debias=True) / (u + 1e-8)


@oc.rule
def times_the_inverse(g, p, state, lr=1e-3):
    state.write("m", m := 0.9 * state.read("m") + 0.1 * g)
    state.write("v", v := 0.999 * state.read("v") + 0.001 * g * g)
    return -lr * (v + 1e-16).rsqrt() * m


@oc.rule
def over_factors(g, p, state, lr=1e-3):
    rows, columns = (state.second_moment(n, g, 0.999, axis=a) for n, a in (("r", 1), ("c", 0)))
    return -lr * state.ema("m", g, 0.9) / (rows[:, None] * columns / rows.mean()).sqrt()


QUOTIENTS = {
    "adam": (optimizers.adam, torch.int8),
    "only mu": (optimizers.adam, {"mu": torch.int8}),
    "only nu": (optimizers.adam, {"nu": torch.int8}),
    "amsgrad": (functools.partial(optimizers.adam, amsgrad=True), torch.int8),
    "corrected": (functools.partial(optimizers.adam, **CORRECTED, relative_floor=1.0), torch.int8),
    "ademamix": (optimizers.ademamix, torch.int8),
    "largest": (over_the_largest, torch.int8),
    "inverse": (times_the_inverse, torch.int8),
    "factors": (over_factors, torch.int8),
}


def moves(make, dtype, steps, sizes):
    """Each step of each weight. `sizes` gives the spread of each gradient at a step."""
    param, seeded = torch.zeros(64, 128), torch.Generator().manual_seed(0)
    optimizer, path = oc.compile(make(state_dtype=dtype, **EAGER), [param]), [param.clone()]
    for step in range(steps):
        grad = sizes(step) * torch.randn(param.shape, generator=seeded)
        optimizer.step(grads=[grad], noise_stddev=0.5)
        path.append(param.clone())
    return torch.stack(path).diff(dim=0)


def beside(outliers, rest=1.0):
    """A row for each outlier, which is its first element."""
    return torch.cat([outliers[:, None], torch.full((64, 127), rest)], 1)


@pytest.mark.parametrize("name", QUOTIENTS)
def test_no_outlier_makes_the_steps_beside_it_wild(name):
    make, dtype = QUOTIENTS[name]
    sizes = beside(torch.logspace(2, 8, 64))
    ours, theirs = (moves(make, d, 80, lambda _: sizes)[10:, :, 1:] for d in (dtype, None))
    assert ours.abs().max() < 2 * theirs.abs().max()


@pytest.mark.parametrize("name", ["adam", "only mu", "largest"])
def test_weights_rest_once_their_gradients_are_zero(name):
    make, dtype = QUOTIENTS[name]
    outliers = torch.logspace(2, 6, 64)
    ours, theirs = (
        moves(make, d, 250, lambda step: beside(outliers, float(step < 3)))[:, :, 1:]
        for d in (dtype, None)
    )
    assert ours.sum(0).abs().max() < 3 * theirs.sum(0).abs().max() and not ours[-1].any()


@pytest.mark.parametrize("name", ["adam", "only mu", "amsgrad", "corrected"])
def test_a_square_that_overflows_stops_its_own_weight_and_no_other(name):
    make, dtype = QUOTIENTS[name]
    spikes = torch.logspace(23, 36, 64)
    ours, theirs = (
        moves(make, d, 12, lambda step: beside(spikes if step == 2 else torch.ones(64)))
        for d in (dtype, None)
    )
    assert not ours[2:, :, 0].any() and (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("fault", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("options", [{}, CORRECTED])
def test_one_fault_does_not_spread_to_its_block(fault, options):
    def run(fault, **more):
        ours = InPlace(adamw(**options, **EAGER, **more), floats(0, ONE))
        for step in range(4):
            grads = steady(step, ONE)
            grads.pytree["w"][0, 0] = fault if step == 1 else 1.0
            ours.step(grads)
        return ours.params["w"]

    assert run(fault, **INT8).flatten()[1:].isfinite().all()
    if not math.isfinite(fault):
        assert run(fault, **INT8)[0, 0].isnan() and run(fault)[0, 0].isnan()
        ours, theirs = (
            run(fault, **m)[0, 1:256] - floats(0, ONE)["w"][0, 1:256] for m in (INT8, {})
        )
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_rounding_does_not_swamp_the_corrected_moment():
    """It errs less than the noise makes `v` spread anyway. Rounding `v` itself errs more."""
    shapes, signal = {"w": (16, 256)}, 0.05

    def grads(step):
        return oc.NoisedPytree({"w": signal**0.5 + floats(step + 1, shapes)["w"]}, 1.0, 1.0)

    exact, ours, plain = (
        train(InPlace(adamw(**EAGER, **more), floats(0, shapes)), 400, grads)
        for more in (CORRECTED, CORRECTED | INT8, INT8)
    )
    v, phi = value(exact, "nu"), held(exact)["nu_phi"]
    assert (value(ours, "nu") - v).std() < v.std() / 3 < (value(plain, "nu") - v).std()
    assert (value(ours, "nu") - phi).mean() == pytest.approx(signal * phi, rel=0.1)
    found, wanted = ours.optimizer.diagnostics(), exact.optimizer.diagnostics()
    for key in ("noise_share", "floored_share"):
        assert found[key] == pytest.approx(wanted[key], rel=0.05)


@on_fronts
def test_a_paired_stream_keeps_its_negative_moments(front):
    ours, theirs = (
        train(front(adamw(**EAGER, **more), tensors(0, ONE)), 2, lambda s: paired(s, ONE))
        for more in (INT8, {})
    )
    wanted = value(theirs, "nu")
    assert wanted.min() < 0 and (value(ours, "nu") - wanted).norm() < 4 / 126 * wanted.norm()
    with pytest.raises(oc.ConfigurationError, match="cannot take a paired stream"):
        front(adamw(**CORRECTED, **INT8), tensors(0, ONE)).step(paired(0, ONE))


def test_a_skipped_step_leaves_codes_and_scales_as_they_were():
    ours = train(
        InPlace(adamw(skip_nonfinite=True, **CORRECTED, **INT8, **EAGER), floats(0)), 3, steady
    )
    before, faulty = clone((ours.params, held(ours, "rows"))), steady(3)
    faulty.pytree["small"][0, 0] = math.nan
    ours.step(faulty)
    before[1]["opake_skipped"] += 1
    same((ours.params, held(ours, "rows")), before)


@pytest.mark.filterwarnings("ignore:key= makes")
@on_fronts
@pytest.mark.parametrize("noise", NOISES)
def test_under_a_plan_the_noise_is_not_rounded(front, noise):
    ours, theirs = (
        train(
            private(front, noise, adamw, ONE, torch.float32, **more),
            5,
            lambda step: clipped(step, ONE, torch.float32),
        )
        for more in (INT8, {})
    )
    assert 0 < error(ours, theirs, floats(0, ONE)) < 0.02
    for name in ours.plan.noise.form.ring:
        same(held(ours)[name], held(theirs)[name])


@pytest.mark.filterwarnings("ignore:key= makes")
@on_fronts
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_naming_past_noise_is_refused(front, dtype):
    with pytest.raises(oc.ConfigurationError, match="cannot name 'past_noise_1'"):
        private(front, "banded", adamw, state_dtype={"past_noise_1": dtype})


def test_the_correction_can_be_turned_on_and_off():
    runs = [InPlace(adamw(**EAGER, **more), floats(0)) for more in (INT8, {})]
    for step in range(9):
        for run in runs:
            run.optimizer.param_groups[0]["noise_bias_correction"] = step // 3 == 1
            run.step(steady(step))
        assert ("nu:excess" in held(runs[0], "rows")) == (step // 3 == 1)
    assert error(*runs, floats(0)) < 0.02


def test_floats_that_are_put_into_the_state_are_honoured():
    param = torch.zeros(ONE["w"])
    optimizer = oc.optim.SGD([param], lr=1.0, momentum=0.5, **INT8, **EAGER)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.state[param]["momentum_buffer"] = torch.full_like(param, 4.0)
    optimizer.step()
    assert (param == -2).all() and "momentum_buffer" not in optimizer.state[param]
    optimizer.state[param]["momentum_buffer"] = torch.zeros(3)
    with pytest.raises(oc.ConfigurationError, match="'momentum_buffer' of '0' must be a tensor"):
        optimizer.step()


@pytest.mark.parametrize("options", [INT8, {}])
def test_a_class_takes_floats_under_the_rules_own_name_too(options):
    param = torch.zeros(ONE["w"])
    optimizer, param.grad = oc.optim.Adam([param], **options, **EAGER), torch.ones_like(param)
    optimizer.step()
    names, before, param.grad = set(optimizer.state[param]), param.clone(), 0 * param
    optimizer.state[param]["mu"] = torch.zeros(3)
    with pytest.raises(oc.ConfigurationError, match="'mu' of '0' must be a tensor"):
        optimizer.step()
    optimizer.state[param]["mu"] = torch.zeros_like(param)
    optimizer.step()
    assert torch.equal(param, before) and set(optimizer.state[param]) == names


def test_update_takes_floats_that_are_put_beside_the_codes():
    ours = train(Functional(adamw(weight_decay=0, **INT8, **EAGER), floats(0)), 2, steady)
    zeros, before = {k: 0 * g for k, g in floats(0).items()}, clone(ours.params)
    ours.state.slots["mu"] = clone(zeros)
    ours.step(zeros)
    same(ours.params, before)
    assert "mu" not in held(ours, "rows")


def test_update_takes_the_state_of_the_same_rule_in_another_dtype():
    theirs = train(Functional(adamw(**EAGER), floats(0)), 6, steady)
    ours = train(Functional(adamw(**EAGER), floats(0)), 2, steady)
    for more, steps in ((INT8, (2, 3)), ({}, (4, 5))):
        ours.opt = adamw(**EAGER, **more)
        assert ("mu" in held(train(ours, steps, steady), "rows")) == (not more)
    assert ours.state.slots.keys() == {"mu", "nu"} and error(ours, theirs, floats(0)) < 0.02


def test_a_differentiated_step_is_refused():
    grads = {"w": torch.ones(ONE["w"], requires_grad=True)}
    with pytest.raises(oc.ConfigurationError, match="8-bit state cannot be differentiated"):
        Functional(adamw(**INT8), floats(0, ONE)).step(grads)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_workers_in_one_process(backend):
    """Two of its stores have loops of different shapes, which torch 2.11 would put out of order."""
    shapes = SHAPES if backend == "eager" else {"rows": SHAPES["rows"]}
    ours, theirs = (
        train(
            InPlace(MAKERS["clip21"](workers=3, **more), floats(0, shapes)),
            4,
            lambda step: floats(step, shapes, lead=(3,)),
        )
        for more in (INT8 | {"backend": backend}, EAGER)
    )
    assert held(ours, "rows")["v:scales"].shape == (3, 40, 2)
    assert error(ours, theirs, floats(0, shapes)) < 0.02


def in_other_orders(tree):
    tree["conv"] = tree["conv"].contiguous(memory_format=torch.channels_last)
    return tree | {"turned": tree["turned"].T.contiguous().T}


ORDERS = {"rows": (300, 256), "conv": (16, 32, 3, 3), "turned": (64, 512), "prime": (4099,)}


@pytest.mark.parametrize(
    ("opt", "front"),
    [
        (lambda **more: adamw(**CORRECTED, **more), InPlace),
        pytest.param(lambda **more: adamw(**CORRECTED, **more), Functional, marks=pytest.mark.slow),
        pytest.param(lambda **more: adafactor(beta1=0.9, **more), InPlace, marks=pytest.mark.slow),
    ],
)
def test_kernels_match_eager_in_any_memory_order(opt, front):
    shapes = ORDERS if opt().config.name == "adamw" else {"rows": (300, 256), "vector": (4100,)}
    place = in_other_orders if shapes is ORDERS else dict
    ours, eager = (
        train(front(opt(**INT8, **more), place(floats(0, shapes))), 3, lambda s: steady(s, shapes))
        for more in ({}, EAGER)
    )
    assert error(ours, eager, floats(0, shapes)) < 1e-3
    plain = train(front(opt(**INT8, **EAGER), floats(0, shapes)), 1, lambda s: steady(s, shapes))
    turned = train(front(opt(**INT8), place(floats(0, shapes))), 1, lambda s: steady(s, shapes))
    for leaf in shapes:
        scales = [name for name in held(plain, leaf) if name.endswith(":scales")]
        close(*([held(run, leaf)[name] for name in scales] for run in (turned, plain)), 2**-7)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernels_match_eager_on_16_bit_weights_and_beside_outliers(dtype):
    """Blocks of 250 end in a part of a vector."""
    shapes, sizes = {"w": (8, 1000)}, torch.ones(8, 1000)
    sizes[:, 0] = torch.logspace(1, 4 if dtype == torch.float16 else 30, 8)
    ours, eager = (
        train(
            InPlace(adamw(0.01, **INT8, **more), tensors(0, shapes, dtype)),
            3,
            lambda step: {"w": (sizes * floats(step + 1, shapes)["w"]).to(dtype)},
        )
        for more in ({}, EAGER)
    )
    assert ours.params["w"].isfinite().all()
    for mine, theirs in zip(
        *([r.params["w"], *held(r).values()] for r in (ours, eager)), strict=True
    ):
        assert torch.as_tensor(mine != theirs).float().mean() < 0.002  # ties fall either way


def test_the_state_takes_two_bytes_a_parameter_and_a_step_no_copy_of_it():
    opt, shapes = adamw(**CORRECTED, **INT8), {"w": (768, 3072)}
    params = {"w": torch.empty(shapes["w"], device="meta")}
    assert oc.explain(opt, params).cost.state_bytes <= 2.02 * 768 * 3072
    assert scratch_bytes(opt, shapes, "cpu") < 768 * 3072 / 10
    assert scratch_bytes(opt, shapes, "cuda") < 768 * 3072 / 10
