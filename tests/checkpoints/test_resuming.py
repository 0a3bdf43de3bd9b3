"""A resume that is set up otherwise than the saved run: it goes on rightly, or is refused."""

import copy

import opake.optimizers
import opake.serialization
import prodigyopt
import pytest
import torch
import torchopt
from torch.distributed.checkpoint import state_dict as dcp

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    Functional,
    InPlace,
    close,
    fit,
    mlp,
    same,
    tensors,
    through_disk,
    train,
)
from opake_compile.optimizers import adam, adamw, schedule_free, sgd

RATES = {"q": 0.1, "k": 0.01, "v": 0.001, "o": 0.001}


def layers(names="qkvo"):
    """All of one shape, so that no check of shapes can catch a mix-up."""
    return {name: torch.full((3,), 1.0 + ord(name) % 7, requires_grad=True) for name in names}


def descend(params, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        sum(p.pow(4).sum() for p in params.values()).backward()
        optimizer.step()
    return params


def grouped(params, layout, kind=oc.optim.Adam, prefix=""):
    groups = [
        {"params": [(prefix + name, params[name]) for name in names], "lr": RATES[names[0]]}
        for names in layout.split()
    ]
    return kind(groups, **EAGER if kind is oc.optim.Adam else {})


@pytest.mark.parametrize("kind", [oc.optim.Adam, torch.optim.Adam])
@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "net."])
@pytest.mark.parametrize(("layout", "steps"), [("k q vo", 2), ("ov k q", 2), ("ov q k", 0)])
def test_groups_and_parameters_in_another_order(layout, steps, prefix, kind):
    first = layers()
    descend(first, optimizer := grouped(first, "q k vo", kind), steps)
    resumed = grouped(second := copy.deepcopy(first), layout, prefix=prefix)
    for group in resumed.param_groups:
        group["lr"] = 9.0
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    close(descend(second, resumed, 2), descend(first, optimizer, 2), 1e-6)


@pytest.mark.parametrize("layout", ["q v ko", "qk vo", "q k v o"])
def test_a_parameter_that_changed_its_group_is_refused(layout):
    descend(params := layers(), optimizer := grouped(params, "q k vo"), 1)
    with pytest.raises(oc.CheckpointError, match="shares its group with other"):
        grouped(params, layout).load_state_dict(optimizer.state_dict())


def test_another_order_is_refused_where_other_state_goes_by_position():
    optimizer = grouped(params := layers(), "q k vo")
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    with pytest.raises(oc.CheckpointError, match="scheduler"):
        grouped(params, "k q vo").load_state_dict(optimizer.state_dict())
    opt = schedule_free(torchopt.adam(0.1), **EAGER)
    descend(params, optimizer := oc.compile(opt, params), 1)
    with pytest.raises(oc.CheckpointError, match="keeps its state by position"):
        oc.compile(opt, dict(reversed(params.items()))).load_state_dict(optimizer.state_dict())


def test_positions_serve_for_new_names_unless_a_name_contradicts_them():
    def named(*names):
        return dict(zip(names, layers("qkv").values(), strict=True))

    first = named("0.w", "1.w", "2.w")
    descend(first, optimizer := oc.optim.Adam(first, **EAGER), 2)
    for names in (("0.w", "2.w", "4.w"), ("a", "b", "c"), ("0.w", "b", "2.w")):
        (resumed := oc.optim.Adam(named(*names), **EAGER)).load_state_dict(optimizer.state_dict())
        same(list(resumed.state.values()), list(optimizer.state.values()))
    with pytest.raises(oc.CheckpointError, match="'1.w' in another place"):
        oc.optim.Adam(named("1.w", "b", "2.w"), **EAGER).load_state_dict(optimizer.state_dict())


def test_unnamed_parameters_go_by_position_as_in_torch():
    def run(make):
        params = layers("qk")
        descend(params, first := make(list(params.values())), 2)
        first.param_groups[0]["params"].reverse()
        (second := make(list(params.values())[::-1])).load_state_dict(first.state_dict())
        return descend(params, second, 2)

    close(
        run(lambda p: oc.optim.Adam(p, 0.1, **EAGER)), run(lambda p: torch.optim.Adam(p, 0.1)), 1e-6
    )


def test_a_distributed_checkpoint_in_another_order():
    fit(a := mlp(), first := oc.compile(adamw(**EAGER), a), 2)
    second = oc.compile(adamw(**EAGER), list((b := copy.deepcopy(a)).named_parameters())[::-1])
    dcp.set_optimizer_state_dict(b, second, dcp.get_optimizer_state_dict(a, first))
    same(fit(b, second, 2), fit(a, first, 2))


@pytest.mark.parametrize("tree", [dict, lambda items: [value for _, value in items]])
def test_labels_keep_their_settings_in_any_order_of_the_rules(tree):
    def make(params, order):
        rules = {name: sgd(RATES[name] / 100, 0.9, **EAGER) for name in order}
        return oc.compile(
            oc.by_label(rules, tree(zip("qk", "qk", strict=True))), tree(params.items())
        )

    descend(first := layers("qk"), optimizer := make(first, "qk"), 2)
    (resumed := make(second := copy.deepcopy(first), "kq")).load_state_dict(optimizer.state_dict())
    same(descend(second, resumed, 2), descend(first, optimizer, 2))


def test_a_layer_with_no_label_is_refused_once_it_trains_and_may_get_one_at_a_resume():
    rules = {"q": sgd(0.001, 0.9, **EAGER), "k": sgd(0.01, **EAGER)}
    params = layers("qk")
    params["k"].requires_grad_(False)
    descend(params, optimizer := oc.compile(oc.by_label(rules, {"q": "q"}), params), 2)
    params["k"].requires_grad_(True)
    before = copy.deepcopy(params)
    for own in (optimizer, copy.copy(optimizer)):
        with pytest.raises(oc.ConfigurationError, match="missing: 'k'"):
            descend(params, own, 1)
    same(params, before)
    resumed = oc.compile(oc.by_label(rules, {"q": "q", "k": "k"}), params)
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.state[params["q"]]["step"] == 2
    close(descend(params, resumed, 1)["k"], before["k"] - 0.04 * before["k"] ** 3, 1e-6)


def test_a_tied_parameter_takes_one_label():
    rules, tied = {"q": sgd(0.1), "k": sgd(0.2)}, dict.fromkeys("qk", torch.zeros(1))
    assert oc.compile(oc.by_label(rules, {"q": "k"}), tied).param_groups[0]["lr"] == 0.2
    with pytest.raises(oc.ConfigurationError, match="'q' and 'k' are one tied parameter"):
        oc.compile(oc.by_label(rules, {"q": "q", "k": "k"}), tied)


@pytest.mark.parametrize("whole_first", [False, True])
def test_frozen_parameters_may_be_listed_on_one_side_only(whole_first):
    def make(model, is_whole):
        model[0].requires_grad_(False)
        some = [{"params": list(model[2].named_parameters("2"))[::-1]}]
        return oc.compile(adamw(**EAGER), model if is_whole else some)

    fit(a := mlp(), first := make(a, whole_first), 2)
    (second := make(b := copy.deepcopy(a), not whole_first)).load_state_dict(first.state_dict())
    same(fit(b, second, 2), fit(a, first, 2))


def test_a_new_head_leaves_the_old_ones_state_out():
    fit(model := mlp(), optimizer := oc.optim.AdamW(model.parameters(), **EAGER), 2)
    model[2] = mlp()[2]
    optimizer.param_groups[0]["params"] = list(model.parameters())
    fit(model, optimizer, 1)
    assert [own["step"] for own in optimizer.state_dict()["state"].values()] == [3, 3, 1, 1]


def spiked(step):
    return tensors(step, dtype=torch.bfloat16, scale=torch.inf if step == 3 else 1.0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "wrap", [lambda opt: opt, lambda opt: oc.by_label({0: opt}, dict.fromkeys(tensors(0), 0))]
)
def test_options_are_restored(wrap):
    options = {"grad_norm_clip": 0.5, "skip_nonfinite": True, "stochastic_rounding": False}
    first = train(InPlace(wrap(sgd(0.1, 0.9, **options, **EAGER)), spiked(9)), 2, spiked)
    second = InPlace(wrap(sgd(0.1, 0.9, **EAGER)), first.params)
    second.load(through_disk(first.save()))
    third = copy.deepcopy(second)
    for run in (first, second, third):
        train(run, range(2, 5), spiked)
    same([second.params, third.params, second.save()], [first.params, first.params, first.save()])


def test_options_pass_through_a_flattened_distributed_checkpoint():
    flat = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    fit(a := mlp(), first := oc.compile(sgd(0.1, grad_norm_clip=0.01, **EAGER), a), 2)
    second = oc.compile(sgd(0.1, **EAGER), b := copy.deepcopy(a))
    saved = dcp.get_optimizer_state_dict(a, first, options=flat)
    dcp.set_optimizer_state_dict(b, second, saved, options=flat)
    same(fit(b, second, 2), fit(a, first, 2))


def test_an_option_that_the_resume_gives_wins_and_says_so():
    w = torch.zeros(1)
    saved = oc.optim.SGD([w], 1.0, grad_norm_clip=1.0, **EAGER).state_dict()
    with pytest.warns(UserWarning, match="grad_norm_clip=2.0 in the place of 1.0"):
        (optimizer := oc.optim.SGD([w], grad_norm_clip=2.0, **EAGER)).load_state_dict(saved)
    optimizer.step(grads=[torch.tensor([10.0])])
    close(w, torch.tensor([-2.0]), 1e-6)


def test_narrow_state_is_not_widened_in_silence():
    first = train(InPlace(adam(state_dtype=torch.bfloat16, **EAGER), tensors(0)), 1)
    with pytest.warns(UserWarning, match="in the place of torch.bfloat16"):
        InPlace(adam(**EAGER), tensors(0)).load(first.save())


def cautious(graph):
    graph.replace(graph.directions[0], lambda u: u * (u * graph.grad > 0))


@pytest.mark.parametrize(
    ("code", "message"), [({"lr": lambda step: 0.1}, "as lr"), ({"passes": [cautious]}, "cautious")]
)
def test_code_that_a_resume_forgets_is_asked_for(code, message):
    saved = InPlace(adam(**code, **EAGER), tensors(0)).save()
    with pytest.raises(oc.CheckpointError, match=f"{message}.*holds no code"):
        InPlace(adam(**EAGER), tensors(0)).load(saved)


def test_a_whole_group_may_not_lose_its_noise_variance():
    first = train(InPlace(adam(**CORRECTED, **EAGER), tensors(0)), 1)
    for state in (saved := first.save())["state"].values():
        del state["nu_phi"]
    with pytest.raises(oc.CheckpointError, match="lacks 'nu_phi'"):
        first.load(saved)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (opake.optimizers.adam(), oc.optimizers.rmsprop(centered=True)),
        (opake.optimizers.adamw(), oc.optimizers.adam()),
        (opake.optimizers.sgd(0.1, 0.9), oc.optimizers.muon()),
        (opake.optimizers.schedule_free(opake.optimizers.adamw()), schedule_free(adam())),
    ],
)
def test_opakes_checkpoint_of_a_rule_with_the_same_fields(theirs, ours):
    params = {"w": torch.ones(2, 2)}
    saved = opake.serialization.state_dict(theirs.init(params))
    with pytest.raises(oc.CheckpointError, match="Opake's is of .*, not of"):
        Functional(ours, params).load(saved)


@pytest.mark.parametrize("ours", [oc.optimizers.radam, adamw])
def test_opakes_checkpoint_that_cannot_be_told_apart_warns(ours):
    saved = opake.serialization.state_dict(opake.optimizers.adam().init(tensors(0)))
    with pytest.warns(UserWarning, match="look alike"):
        Functional(ours(), tensors(0)).load(saved)


# Against torch.optim, with settings that change in the middle of a run


def edited(library, name, settings, edits, resume=None):
    """`edits` are by step. With `resume`, each step is taken by a new optimizer of that library."""

    def make(library):
        options = EAGER if library is oc.optim else {}
        return getattr(library, name)(model.parameters(), 0.05, **settings, **options)

    model = mlp()
    optimizer = make(library)
    for step in range(6):
        edit = edits.get(step, {})
        edit(optimizer) if callable(edit) else optimizer.param_groups[0].update(edit)
        if resume:
            saved, optimizer = (
                through_disk(optimizer.state_dict()),
                make(resume[step % len(resume)]),
            )
            optimizer.load_state_dict(saved)
        fit(model, optimizer, [step])
    return dict(model.state_dict())


def buffer(value):
    def edit(optimizer):
        param = optimizer.param_groups[0]["params"][1]
        optimizer.state[param]["momentum_buffer"] = value and torch.full_like(param, value)

    return edit


def off_and_on(key, on):
    return {2: {key: type(on)(0)}, 4: {key: on}}


DAMPENED = {"momentum": 0.9, "dampening": 0.7}
CHANGES = {
    "momentum": ("SGD", DAMPENED, off_and_on("momentum", 0.5)),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}, off_and_on("momentum", 0.5)),
    "late": ("SGD", {"dampening": 0.7}, {3: {"momentum": 0.9}}),
    "late, undampened": ("SGD", {}, {3: {"momentum": 0.9}}),
    "reset": ("SGD", DAMPENED, {3: buffer(None)}),
    "preset": ("SGD", DAMPENED, {0: buffer(2.0)}),
    "rmsprop": ("RMSprop", {"momentum": 0.9}, off_and_on("momentum", 0.5)),
    "centered": ("RMSprop", {"centered": True}, off_and_on("centered", True)),
    "amsgrad": ("AdamW", {"amsgrad": True, "betas": (0.9, 0.3)}, off_and_on("amsgrad", True)),
}


@pytest.mark.parametrize("resume", [None, [oc.optim], [torch.optim, oc.optim, oc.optim]])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_does_what_it_does_in_torch(change, resume):
    close(edited(oc.optim, *CHANGES[change], resume), edited(torch.optim, *CHANGES[change]))


def test_a_setting_that_was_just_turned_on_survives_a_checkpoint():
    late = "Adam", {"betas": (0.9, 0.3)}, {3: {"amsgrad": True}}
    same(edited(oc.optim, *late, [oc.optim]), edited(oc.optim, *late))


@pytest.mark.parametrize(
    "options", [{"state_dtype": torch.int8, **EAGER}, pytest.param({}, marks=pytest.mark.slow)]
)
def test_a_new_buffer_starts_undampened_in_8_bits_and_in_the_kernels(options):
    params = [torch.zeros(64, 256), torch.zeros(64, 256)]
    optimizer = oc.optim.SGD(params, 1.0, 0.5, 0.75, **options)
    optimizer.step(grads=[torch.ones(64, 256), None])
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step(grads=[torch.ones(64, 256)] * 2)
    close([float(p.mean()) for p in params], [-1.75, -1.0], 0.01)


def test_nesterov_is_still_checked_at_the_call():
    with pytest.raises(oc.ConfigurationError, match="nesterov needs momentum"):
        oc.optim.SGD([torch.zeros(1)], nesterov=True)


@pytest.mark.parametrize("saver", [torch.optim, oc.optim])
@pytest.mark.parametrize(("old", "new"), [("Adam", "AdamW"), ("AdamW", "Adam")])
def test_adam_and_adamw_take_each_others_checkpoints_as_in_torch(saver, old, new):
    def run(saver, loader):
        def make(library, name):
            options = EAGER if library is oc.optim else {}
            return getattr(library, name)(model.parameters(), 0.1, weight_decay=0.5, **options)

        model = mlp()
        fit(model, first := make(saver, old), 2)
        (second := make(loader, new)).load_state_dict(first.state_dict())
        return fit(model, second, 2)

    close(run(saver, oc.optim), run(torch.optim, torch.optim))


def test_torchs_sgd_does_not_step_without_8_bit_momentum():
    w = torch.zeros(64, 256, requires_grad=True)
    w.grad = torch.ones_like(w)
    (ours := oc.optim.SGD([w], 1.0, 0.9, state_dtype=torch.int8, **EAGER)).step()
    (theirs := torch.optim.SGD([w])).load_state_dict(saved := through_disk(ours.state_dict()))
    with pytest.raises(RuntimeError, match="size"):
        theirs.step()
    ours.load_state_dict(saved)
    ours.step()
    close(float(w.detach().mean()), -2.9, 0.01)


def test_the_models_numbers_are_in_the_groups_as_in_prodigyopt():
    def run(make):
        model, seen = mlp(), []
        optimizer = make(model.parameters())
        for step in range(8):
            if step == 3:
                optimizer.param_groups[0].update(d=0.01, d_max=0.01)
            if step == 5:
                saved, optimizer = optimizer.state_dict(), make(model.parameters())
                optimizer.load_state_dict(saved)
            seen.append([float(optimizer.param_groups[0][key]) for key in ("d", "d_max", "k")])
            fit(model, optimizer, [0])
        return seen

    ours = run(lambda params: oc.optimizer_class(oc.optimizers.prodigy)(params, **EAGER))
    close(ours, run(prodigyopt.Prodigy), 1e-6)


def test_the_models_numbers_pass_through_a_flattened_distributed_checkpoint():
    flat, opt = (
        dcp.StateDictOptions(flatten_optimizer_state_dict=True),
        oc.optimizers.prodigy(**EAGER),
    )
    fit(a := mlp(), first := oc.compile(opt, a), 4)
    second = oc.compile(opt, b := copy.deepcopy(a))
    saved = dcp.get_optimizer_state_dict(a, first, options=flat)
    dcp.set_optimizer_state_dict(b, second, saved, options=flat)
    assert second.param_groups[0]["k"] == first.param_groups[0]["k"] == 4
    same(fit(b, second, 2), fit(a, first, 2))


def bare_parameters_of_ddp():
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    opt = oc.optimizers.clip21_sgd2m(0.1, 1, 1, 1, process_group=model.process_group, **EAGER)
    with pytest.raises(oc.ConfigurationError, match="DistributedDataParallel sends"):
        oc.compile(opt, model.parameters())
    oc.compile(opt, mlp().parameters())


def test_workers_refuse_the_bare_parameters_of_ddp(ranks):
    ranks(2, bare_parameters_of_ddp)
