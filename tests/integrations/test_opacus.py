"""Under Opacus, the rule is told the σ of the noise that is really in `.grad`."""

import functools

import opacus
import pytest
import torch
import torch.distributed as dist
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.schedulers import ExponentialNoise
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch.utils.data import DataLoader, TensorDataset

import digits
import opake_compile as oc
import with_opacus
from helpers import CORRECTED, EAGER, clone, close, differ, same

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


@oc.rule
def meter(g, p, state, lr=0.0):
    """Keeps this step's mean square in `v`, and so σ² in `v_phi`."""
    return -lr * state.second_moment("v", g, 0.0, axis=tuple(range(g.ndim))) * g


def private(opt, wrap=lambda model: model, **options):
    """A model whose true gradient is next to nothing, since its inputs are."""
    model = wrap(torch.nn.Linear(400, 250, bias=False))
    return a_round(model, oc.compile(opt, model), **options)


def a_round(model, optimizer, attach=oc.attach_opacus, **options):
    engine = opacus.PrivacyEngine()
    loader = DataLoader(TensorDataset(1e-9 * torch.ones(48, 400), torch.zeros(48).long()), 16)
    settings = {"noise_multiplier": 1.5, "max_grad_norm": 0.7} | options
    model, optimizer, *criterion, loader = engine.make_private(
        module=model, optimizer=optimizer, data_loader=loader, **settings
    )
    attach(optimizer)
    criterion = criterion[0] if criterion else torch.nn.functional.cross_entropy
    return engine, model, optimizer, loader, lambda x, y: criterion(model(x), y).backward()


def assert_sigma_is_the_noise(optimizer):
    (state,) = optimizer.state.values()
    assert float(state["v"]) ** 0.5 == pytest.approx(state["v_phi"] ** 0.5, rel=0.01)


ADAPTIVE = {
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.5,
    "unclipped_num_std": 1.0,
}
KINDS = {
    "DPOptimizer": {},
    "DPOptimizer, summed": {"loss_reduction": "sum"},
    "DPPerLayerOptimizer": {"clipping": "per_layer", "max_grad_norm": [0.3]},
    "AdaClipDPOptimizer": {
        "clipping": "adaptive",
        "max_clipbound": 10.0,
        "min_clipbound": 0.01,
        **ADAPTIVE,
    },
    "DPOptimizerFastGradientClipping": {"grad_sample_mode": "ghost"},
}
ACROSS_RANKS = {
    "DistributedDPOptimizer": {},
    "DistributedDPOptimizer, summed": KINDS["DPOptimizer, summed"],
    "SimpleDistributedPerLayerOptimizer": KINDS["DPPerLayerOptimizer"],
    "DistributedDPOptimizerFastGradientClipping": KINDS["DPOptimizerFastGradientClipping"],
}


def measure(kind):
    torch.manual_seed(dist.get_rank() if kind in ACROSS_RANKS else 0)
    options = (
        KINDS.get(kind)
        if kind in KINDS
        else ACROSS_RANKS[kind] | {"wrap": DifferentiallyPrivateDistributedDataParallel}
    )
    engine, _, optimizer, loader, backward = private(meter(**CORRECTED, **EAGER), **options)
    assert type(optimizer).__name__ == kind.partition(",")[0]
    scheduler = ExponentialNoise(optimizer, gamma=0.8)
    for batch in loader:
        optimizer.zero_grad()
        backward(*batch)
        optimizer.step()
        scheduler.step()
        assert_sigma_is_the_noise(optimizer)
    assert sum(steps for _, _, steps in engine.accountant.history) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_sigma_under_a_noise_schedule(kind):
    measure(kind)


@pytest.mark.parametrize("kind", ACROSS_RANKS)
def test_sigma_across_ranks(ranks, kind):
    ranks(2, measure, kind)


def test_sigma_with_accumulation():
    _, _, optimizer, loader, backward = private(meter(**CORRECTED, **EAGER), poisson_sampling=False)
    for batch in loader:
        backward(*batch)
    optimizer.step()
    assert_sigma_is_the_noise(optimizer)


def test_sigma_with_virtual_batches():
    _, _, optimizer, loader, backward = private(meter(**CORRECTED, **EAGER))
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=5, optimizer=optimizer
    ) as parts:
        for batch in parts:
            optimizer.zero_grad()
            backward(*batch)
            optimizer.step()
    assert_sigma_is_the_noise(optimizer)
    assert next(iter(optimizer.state.values()))["step"] == 3


def test_a_closure_runs_once_and_the_step_takes_the_noised_gradient():
    _, model, optimizer, loader, backward = private(oc.optimizers.sgd(1.0, **EAGER))
    before, calls = clone(model._module.weight), []
    optimizer.step(lambda: calls.append(backward(*next(iter(loader)))))
    assert len(calls) == 1
    assert (model._module.weight - before).std().item() == pytest.approx(1.5 * 0.7 / 16, rel=0.01)


def test_a_scheduler_on_the_wrapper_reaches_the_kernels_also_after_a_load():
    _, model, optimizer, loader, backward = private(oc.optimizers.sgd(1.0, **EAGER))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step, batch in enumerate(loader):
        before = clone(weight := model._module.weight)
        optimizer.zero_grad()
        backward(*batch)
        optimizer.step()
        close(weight.detach(), before - 0.5**step * weight.grad, 1e-6)
        optimizer.load_state_dict(optimizer.state_dict())
        scheduler.step()


def test_train_and_eval_are_forwarded():
    _, model, optimizer, loader, _ = private(
        oc.optimizers.schedule_free(oc.optimizers.adam(**EAGER))
    )
    with_opacus.epoch(model, optimizer, loader)
    y = clone(weight := model._module.weight)
    optimizer.eval()
    assert differ(weight, y) and weight.equal(optimizer.state[weight]["x"])
    optimizer.train()
    assert weight.equal(y)


def test_a_wrapper_whose_noise_is_unknown_is_refused_by_name():
    class Homemade(opacus.optimizers.DPOptimizer):
        pass

    inner = oc.compile(meter(), torch.nn.Linear(2, 2))
    settings = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": 1}
    with pytest.raises(oc.InputTypeError, match="cannot know the noise of a Homemade"):
        oc.attach_opacus(Homemade(inner, **settings))
    with pytest.raises(oc.InputTypeError, match="Opacus wraps a SGD"):
        oc.attach_opacus(
            opacus.optimizers.DPOptimizer(
                torch.optim.SGD(inner.param_groups[0]["params"]), **settings
            )
        )


def test_a_step_that_skips_the_noise_is_refused():
    _, _, optimizer, loader, backward = private(oc.optimizers.sgd(1.0, **EAGER))
    backward(*next(iter(loader)))
    with pytest.raises(oc.ConfigurationError, match="did not come through Opacus's noise"):
        optimizer.original_optimizer.step()


def private_step(optimizer, loader, backward):
    optimizer.zero_grad()
    backward(*next(iter(loader)))
    optimizer.step()


def sigma_of(optimizer):
    (state,) = optimizer.state.values()
    return state["v_phi"] ** 0.5


@pytest.mark.parametrize("given", [lambda dp: dp, lambda dp: dp.original_optimizer])
def test_each_round_has_its_own_sigma_and_accountant(given):
    engine, model, *run = private(meter(**CORRECTED, **EAGER))
    for multiplier in (0.5, 3.0):
        private_step(*run)
        earlier = engine
        engine, model, *run = a_round(
            model.to_standard_module(), given(run[0]), noise_multiplier=multiplier
        )
        oc.attach_opacus(run[0])  # twice does no harm
        private_step(*run)
        assert_sigma_is_the_noise(run[0])
        assert sigma_of(run[0]) == pytest.approx(multiplier * 0.7 / 16)
        assert engine.accountant.history == [(multiplier, 1 / 3, 1)]
        assert len(earlier.accountant.history) == 1


def test_a_round_that_was_not_attached_is_refused():
    _, model, *run = private(meter(**CORRECTED, **EAGER))
    private_step(*run)
    _, _, *run = a_round(model.to_standard_module(), run[0], attach=lambda _: None)
    with pytest.raises(oc.ConfigurationError, match="after each make_private"):
        private_step(*run)


def test_a_new_optimizer_inside_the_wrapper_gets_sigma():
    _, model, *run = private(meter(**CORRECTED, **EAGER))
    run[0].original_optimizer = oc.compile(meter(**CORRECTED, **EAGER), model)
    private_step(*run)
    assert_sigma_is_the_noise(run[0])


@pytest.mark.parametrize("way", ["grads", "NoisedPytree", ".grad"])
def test_a_step_between_private_ones_has_the_sigma_that_it_gives(way):
    engine, model, *run = private(meter(**CORRECTED, **EAGER))
    inner, grad = run[0].original_optimizer, torch.ones(250, 400)
    for sigma in (0.0, 0.25):
        private_step(*run)
        assert_sigma_is_the_noise(inner)
        if way == "grads":
            inner.step(grads=[grad], noise_stddev=sigma)
        elif way == "NoisedPytree":
            inner.step(grads=oc.NoisedPytree([grad], 1.0, sigma))
        else:
            model._module.weight.grad = grad.clone()
            inner.step(noise_stddev=sigma)
        assert sigma_of(inner) == sigma
    assert engine.accountant.history == [(1.5, 1 / 3, 2)]
    with pytest.raises(oc.ConfigurationError, match="pass noise_stddev=0.0"):
        inner.step(grads=[grad])


def test_sigma_goes_only_with_the_gradients_that_were_noised():
    _, model, optimizer, loader, backward = private(meter(**CORRECTED, **EAGER))
    inner, weight = optimizer.original_optimizer, model._module.weight
    backward(*next(iter(loader)))
    optimizer.pre_step()
    for arguments in ({"noise_stddev": 0.0}, {"closure": lambda: None}):
        with pytest.raises(oc.ConfigurationError, match="has just noised .grad"):
            inner.step(**arguments)
    noised, weight.grad = weight.grad, weight.grad / 2
    with pytest.raises(oc.ConfigurationError, match="did not come through"):
        inner.step()
    weight.grad = noised
    inner.step()
    assert_sigma_is_the_noise(inner)
    with pytest.raises(oc.ConfigurationError, match="did not come through"):
        inner.step()


def test_sigma_is_read_before_an_earlier_hook_moves_it():
    def attach(optimizer):
        optimizer.attach_step_hook(lambda dp: setattr(dp, "noise_multiplier", 9.0))
        oc.attach_opacus(optimizer)

    _, _, *run = private(meter(**CORRECTED, **EAGER), attach=attach)
    private_step(*run)
    assert_sigma_is_the_noise(run[0])


@pytest.mark.parametrize("attached_first", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (None, "add_noise"),
        (None, "scale_grad"),
        (None, "pre_step"),
        (opacus.optimizers.DPOptimizer, "add_noise"),
        (opacus.optimizers.optimizer, "_generate_noise"),
    ],
)
def test_noise_that_was_replaced_is_refused(monkeypatch, owner, name, attached_first):
    attach = oc.attach_opacus if attached_first else lambda _: None
    _, model, *run = private(oc.optimizers.sgd(1.0, **EAGER), attach=attach)
    original, before = getattr(owner or run[0], name), clone(model._module.weight)
    disguised = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
    monkeypatch.setattr(owner or run[0], name, disguised)
    with pytest.raises(oc.InputTypeError, match=f"whose {name} was replaced"):
        private_step(*run) if attached_first else oc.attach_opacus(run[0])
    assert model._module.weight.equal(before)


def test_the_example_resumes_to_the_unbroken_result(tmp_path):
    engine, model, optimizer, loader = unbroken = with_opacus.make_private()
    with_opacus.epoch(model, optimizer, loader)
    engine.save_checkpoint(path=tmp_path / "saved", module=model, optimizer=optimizer)
    engine, model, optimizer, _ = resumed = with_opacus.make_private()
    engine.load_checkpoint(path=tmp_path / "saved", module=model, optimizer=optimizer)
    for _, *run in (unbroken, resumed):
        torch.manual_seed(1)
        for _ in range(5):
            with_opacus.epoch(*run)
    same(dict(model.state_dict()), dict(unbroken[1].state_dict()))
    assert engine.accountant.history == [(2.0, 1 / 12, 72)]
    assert digits.accuracy(model, digits.load()[1]) > 0.7
