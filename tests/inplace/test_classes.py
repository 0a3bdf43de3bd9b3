"""`oc.optim` and `oc.optimizer_class`, with torch's own classes as the oracle."""

import copy
import inspect
import pickle

import cloudpickle
import opake.optimizers
import opake.serialization
import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    Functional,
    clone,
    close,
    differ,
    fit,
    mlp,
    noised,
    same,
    tensors,
    through_disk,
    train,
)

CONFIGURATIONS = [
    pytest.param(name, given.kwargs, id=f"{name}-{given.desc}")
    for info in optim_db
    if (name := info.optim_cls.__name__) in oc.optim.__all__
    for given in info.optim_inputs_func(device="cpu")
]
EVERYTHING_ON = {
    "SGD": {"momentum": 0.8, "dampening": 0.3},
    "Adam": {"betas": (0.8, 0.5), "amsgrad": True, "decoupled_weight_decay": True},
    "AdamW": {"betas": (0.8, 0.5), "amsgrad": True},
    "RAdam": {"betas": (0.8, 0.9), "eps": 0.01},
    "Adadelta": {"rho": 0.8, "eps": 0.01},
    "Adagrad": {"lr_decay": 0.2, "initial_accumulator_value": 0.3},
    "RMSprop": {"alpha": 0.8, "momentum": 0.7, "centered": True},
}
for _settings in EVERYTHING_ON.values():
    _settings.update(lr=0.02, weight_decay=0.1, maximize=True)
Lion = oc.optimizer_class(oc.optimizers.lion)


class NamedLion(Lion):
    pass


@oc.rule
def plain(g, p, state, lr=0.1):
    return -lr * g


def both(name, **settings):
    """Ours and torch's, each with a model of its own."""
    first, second = mlp(), mlp()
    ours = getattr(oc.optim, name)(first.parameters(), **copy.deepcopy(settings), **EAGER)
    return (first, ours), (second, getattr(torch.optim, name)(second.parameters(), **settings))


def tensors_of(optimizer):
    return [{k: v for k, v in s.items() if k != "step"} for s in optimizer.state.values()]


def test_every_class_has_configurations():
    assert {case.values[0] for case in CONFIGURATIONS} == set(oc.optim.__all__)


@pytest.mark.parametrize(("name", "settings"), CONFIGURATIONS)
def test_torchs_own_configurations_match_and_resume(name, settings):
    # With a float32 tensor as a setting, torch does that part of its arithmetic in float32.
    settings = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.double, settings)
    ours, (model, theirs) = both(name, **settings)
    close(fit(*ours, 8), fit(model, theirs, 8))

    resumed = copy.deepcopy(model)
    optimizer = getattr(oc.optim, name)(resumed.parameters(), lr=123.0, **EAGER)
    optimizer.load_state_dict(through_disk(theirs.state_dict()))
    close(fit(resumed, optimizer, range(8, 11)), fit(model, theirs, range(8, 11)))


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_the_kernels_match(name):
    model, (_, theirs) = mlp(), both(name, **EVERYTHING_ON[name])
    ours = getattr(oc.optim, name)(model.parameters(), **EVERYTHING_ON[name])
    close(fit(model, ours, 8), fit(*theirs, 8))


@pytest.mark.parametrize("name", oc.optim.__all__)
def test_the_signature_starts_as_torchs_and_has_every_option(name):
    kind = getattr(oc.optim, name)
    ours, theirs = (inspect.signature(c).parameters for c in (kind, getattr(torch.optim, name)))
    assert list(ours.values())[: len(theirs)] == list(theirs.values())
    assert ours.keys() >= inspect.signature(getattr(oc.optimizers, name.lower())).parameters.keys()
    assert list(inspect.signature(kind.__init__).parameters) == ["self", *ours]
    (_, ours), (_, theirs) = both(name)
    assert ours.defaults.items() >= theirs.defaults.items()
    assert ours.param_groups[0].keys() >= theirs.param_groups[0].keys()


@pytest.mark.parametrize("name", oc.optim.__all__)
def test_state_has_torchs_names_and_edits_count(name):
    runs = both(name, **EVERYTHING_ON[name])
    for model, optimizer in runs:
        fit(model, optimizer, 7)
        for key, value in tensors_of(optimizer)[0].items():
            value.mul_(0.5)
            optimizer.state[model[2].bias][key] = torch.zeros(3, dtype=torch.float64)
    close(*(fit(*run, 3) for run in runs))
    close(*(tensors_of(optimizer) for _, optimizer in runs))


@pytest.mark.parametrize("name", oc.optim.__all__)
def test_settings_that_are_edited_or_differ_between_groups(name):
    runs = []
    settings = {k: v for k, v in EVERYTHING_ON[name].items() if k != "initial_accumulator_value"}
    for library, options in ((oc.optim, EAGER), (torch.optim, {})):
        model = mlp()
        groups = [{"params": model[0].parameters(), **settings}, {"params": model[2].parameters()}]
        optimizer = getattr(library, name)(groups, **options)
        fit(model, optimizer, 2)
        optimizer.param_groups[1].update(weight_decay=0.3, maximize=True, foreach=True)
        runs.append(fit(model, optimizer, 6))
    close(*runs)


@pytest.mark.parametrize("name", oc.optim.__all__)
def test_a_checkpoint_goes_round_torch_the_rule_and_the_class(name):
    _, (unbroken, theirs) = both(name, **EVERYTHING_ON[name])
    model, rule = mlp(), getattr(oc.optimizers, name.lower())
    params = list(model.parameters())
    optimizer = getattr(torch.optim, name)(params, **EVERYTHING_ON[name])
    fit(model, optimizer, 2)
    successors = [
        oc.compile(rule(9.0, **EAGER), params),
        getattr(oc.optim, name)(params, **EAGER),
        oc.compile(rule(9.0, **EAGER), params),
        getattr(oc.optim, name)(params, **EAGER),
        getattr(torch.optim, name)(params),
    ]
    for at, successor in enumerate(successors, start=1):
        successor.load_state_dict(through_disk(optimizer.state_dict()))
        fit(model, optimizer := successor, range(2 * at, 2 * at + 2))
    close(dict(model.state_dict()), fit(unbroken, theirs, 12))


@pytest.mark.usefixtures("float64")
def test_flat_checkpoints_and_the_correction():
    opt = opake.optimizers.adamw(**CORRECTED)
    oracle = train(Functional(opt, tensors(0)), 3)
    params = clone(oracle.params)
    optimizer = oc.optim.AdamW(params, **CORRECTED, **EAGER)
    optimizer.load_state_dict(opake.serialization.state_dict(oracle.state))
    optimizer.step(grads=noised(3))
    assert 0 < optimizer.diagnostics()["noise_share"] < 2

    functional = Functional(oc.optimizers.adamw(**CORRECTED, **EAGER), params)
    functional.load(oc.serialization.state_dict(optimizer))
    close(train(functional, [4]).params, train(oracle, [3, 4]).params)


def test_a_checkpoint_with_one_state_under_both_names_is_refused():
    (model, optimizer), _ = both("AdamW")
    fit(model, optimizer, 1)
    saved = optimizer.state_dict()
    saved["state"][0]["mu"] = saved["state"][0]["exp_avg"]
    with pytest.raises(oc.CheckpointError, match="both 'exp_avg' and 'mu'"):
        optimizer.load_state_dict(saved)


def test_a_users_rule_keeps_its_names_under_a_built_in_ones():
    @oc.rule
    def adam(g, p, state, lr=0.1):
        return -lr * state.ema("exp_avg", g, 0.5)

    fit(model := mlp(), optimizer := oc.compile(adam(**EAGER), model), 1)
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    same(optimizer.state_dict(), saved)


@pytest.mark.parametrize("kind", [oc.optim.AdamW, Lion, NamedLion])
@pytest.mark.parametrize("pickler", [None, pickle, cloudpickle])
def test_a_copy_goes_its_own_way(kind, pickler):
    copier = copy.deepcopy if pickler is None else lambda x: pickler.loads(pickler.dumps(x))
    run = (model := mlp()), kind(model.parameters(), lr=0.01, **EAGER)
    fit(*run, 2)
    twin = copier(run)
    assert type(twin[1]) is copier(kind) is kind
    ahead = clone(fit(*run, range(2, 4)))
    assert differ(dict(twin[0].state_dict()), ahead)
    same(fit(*twin, range(2, 4)), ahead)
    twin[1].param_groups[0]["capturable"] = True
    with pytest.raises(oc.ConfigurationError, match="capturable"):
        twin[1].step()


@pytest.mark.parametrize("kind", [oc.optim.SGD, oc.optim.AdamW, Lion])
def test_an_optimizer_is_rebuilt_from_its_type(kind):
    first, second, third = mlp(), mlp(), mlp()
    optimizer = kind(first.parameters(), 0.05, **EAGER)
    expected = fit(first, optimizer, 2)
    same(fit(second, type(optimizer)(params=second.parameters(), lr=0.05, **EAGER), 2), expected)
    same(fit(third, kind(third.parameters(), **optimizer.defaults, **EAGER), 2), expected)


def test_a_class_of_any_rule_is_that_rule_compiled():
    base = oc.optimizers.adam(0.1, **EAGER)
    first, second = mlp(), mlp()
    kind = oc.optimizer_class(oc.optimizers.schedule_free)
    assert issubclass(kind, torch.optim.Optimizer)
    assert list(inspect.signature(kind).parameters)[:3] == ["params", "base", "beta"]
    expected = fit(second, oc.compile(oc.optimizers.schedule_free(base, beta=0.5), second), 3)
    same(fit(first, kind(first.parameters(), base, beta=0.5, fused=True), 3), expected)


def test_a_subclass_has_arguments_of_its_own():
    class Halved(oc.optim.SGD):
        def __init__(self, params, rate):
            super().__init__(params, rate / 2, **EAGER)

    model, (_, theirs) = mlp(), both("SGD", lr=0.1)
    close(fit(model, Halved(model.parameters(), 0.2), 2), fit(*theirs, 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
def test_a_scheduler_cycles_the_momentum_and_hooks_run_once(name):
    oc.compile(plain(), mlp())  # torch now wraps the base class's step too
    results = []
    for model, optimizer in both(name):
        calls = []
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        results.append(fit(model, optimizer, 6, scheduler.step))
        assert len(calls) == 6
    close(*results)


@pytest.mark.parametrize("how", [{"foreach": True}, {"fused": True}, {"capturable": False}])
def test_a_choice_of_implementation_is_accepted(how):
    close(*(fit(*run, 2) for run in both("AdamW", **how)))


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        (oc.optim.AdamW, "capturable"),
        (oc.optim.SGD, "differentiable"),
        (Lion, "capturable"),
        (oc.optimizer_class(plain), "maximize"),
        (oc.optimizer_class(plain), "weight_decay"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_wherever_it_comes(kind, key):
    model, refused = mlp(), pytest.raises(oc.ConfigurationError, match=f"cannot honour {key}=True")
    with pytest.raises((oc.ConfigurationError, TypeError), match=key):
        kind(model.parameters(), **{key: True})
    with refused:
        kind([{"params": model.parameters(), key: True}])
    optimizer = kind([{"params": model[0].parameters(), key: False}], **EAGER)
    with refused:
        optimizer.add_param_group({"params": model[2].parameters(), key: True})
    (group,) = optimizer.param_groups
    group[key] = True
    with refused:
        fit(model, optimizer, 1)
    same(model.state_dict(), mlp().state_dict())


def test_a_group_may_repeat_an_option_but_not_change_it():
    model = mlp()
    optimizer = oc.optim.SGD([{"params": model.parameters(), "passes": [], **EAGER}], **EAGER)
    optimizer.param_groups[0]["backend"] = "inductor"
    with pytest.raises(oc.ConfigurationError, match="backend holds for a whole optimizer"):
        fit(model, optimizer, 1)


def test_bad_calls():
    with pytest.raises(TypeError, match="AdamW: .*'momentum'. It takes params, lr, betas"):
        oc.optim.AdamW(mlp(), momentum=0.9)
    with pytest.raises(ValueError, match="lr must be at least 0"):
        oc.optim.AdamW(mlp(), -1.0)
    for given in (oc.optimizers.lion(), torch.optim.SGD, lambda g, p, state: -g):
        with pytest.raises(oc.InputTypeError, match="takes a rule that was not called"):
            oc.optimizer_class(given)
