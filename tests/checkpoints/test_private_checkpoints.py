"""Saving and resuming a private run. Running this file wrote the fixture, once and for all."""

import json
import pickle

import pytest
import torch

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    ROOT,
    Functional,
    InPlace,
    clone,
    close,
    differ,
    same,
    tensors,
    through_disk,
)
from private_runs import NOISES, batches, clipped, epsilon, plan, private, seen_noise, unchanged

pytestmark = pytest.mark.filterwarnings("ignore:key= makes")
on_fronts = pytest.mark.parametrize("front", FRONTS)
refused = lambda text: pytest.raises(oc.CheckpointError, match=text)  # noqa: E731
FIXTURE, TINY = ROOT / "tests/fixtures/format_2.pt", {"bias": (3,), "weight": (2, 3)}


def run(driver, steps=8, shapes=None):
    """Take up to this many of the optimizer's batches, and give them."""
    taken = []
    for _, indices in zip(range(steps), batches(driver), strict=False):
        driver.step(clipped(int(indices.sum()), *[shapes] if shapes else []))
        taken.append(indices)
    return taken


def resume(driver, saved, params):
    for name, param in driver.params.items():
        param.copy_(params[name])
    driver.load(through_disk(saved))
    return driver


def privacy_of(saved):
    """The dict that holds a checkpoint's privacy state, and its key there."""
    return (saved, "privacy") if "format" in saved else (saved["param_groups"][0], "opake_privacy")


@pytest.mark.parametrize(
    "source, target", [(Functional,) * 2, (InPlace,) * 2, (Functional, InPlace)]
)
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("stop", [0, 5])
def test_a_resumed_run_is_the_unbroken_one(source, target, noise, stop):
    unbroken, first, second = (
        private(f, noise, oc.optimizers.adamw) for f in (target, source, target)
    )
    taken = run(first, stop)
    taken += run(resume(second, first.save(), first.params))
    same(taken, run(unbroken))
    close(second.params, unbroken.params)
    assert epsilon(second) == epsilon(unbroken)


@on_fronts
@pytest.mark.parametrize(
    "noise, share", [("independent", 0), ("banded", 0.2), ("lambda_cgd", 0.33)]
)
def test_after_a_resume_the_history_goes_on_and_the_rest_is_fresh(front, noise, share):
    def start():
        return private(
            front, noise, shapes={"w": (50_000,)}, key=None, records=2000, batch_size=200
        )

    first, branches = start(), []
    next(batches(first))
    seen_noise(first)
    for _ in range(2):
        driver = resume(start(), first.save(), first.params)
        branches.append((set(next(batches(driver)).tolist()), seen_noise(driver)))
    (batch, n), (other_batch, other_n) = branches
    assert float(torch.corrcoef(torch.stack([n, other_n]))[0, 1]) == pytest.approx(share, abs=0.03)
    assert (batch == other_batch) == (noise == "lambda_cgd")
    if noise == "banded":  # both come from group 1, a quarter of the records
        assert batch | other_batch <= set(first_group(first, 1))


def first_group(driver, number):
    ledger = (
        driver.optimizer._ledger if isinstance(driver, InPlace) else driver.state.privacy.ledger
    )
    return ledger._groups[number].tolist()


@on_fronts
@pytest.mark.parametrize(
    "change, text",
    [
        ({"noise": "own bands"}, "its noise is"),
        ({"noise_multiplier": 1.6}, "its noise_multiplier is 1.5"),
        ({"steps": 9}, "its steps"),
        ({"records": 201}, "its records"),
        ({"batch_size": 21}, "its batch_size"),
        ({"delta": 1e-6}, "its delta"),
    ],
)
def test_another_plans_checkpoint_is_refused(front, change, text):
    run(first := private(front, "banded"), 2)
    driver = private(front, **{"noise": "banded"} | change)
    with unchanged(driver), refused(f"another plan: {text}"):
        driver.load(first.save())


@on_fronts
def test_a_checkpoint_has_privacy_state_just_if_the_optimizer_does(front):
    plain, driver = front(oc.optimizers.sgd(1.0, **EAGER), tensors(0)), private(front)
    plain.step(tensors(1))
    with unchanged(driver), refused("no privacy state"):
        driver.load(plain.save())
    run(driver, 1)
    with unchanged(plain), refused("private run"):
        plain.load(driver.save())
    versions = [privacy_of(d.save())[0] for d in (plain, driver)]
    assert [v.get("format", v.get("opake_format")) for v in versions] == [1, 4]


def test_no_lenient_load_drops_the_privacy_state_or_the_noise():
    template, first = private(Functional, "banded").state, private(Functional, "banded")
    run(first, 2)
    for missing in ("privacy", "state/past_noise_2/wide", "step"):
        saved = {path: value for path, value in first.save().items() if path != missing}
        with refused("no privacy state|lacks|count of steps"):
            oc.serialization.from_state_dict(template, saved, strict=False)
    with refused("no privacy state"):
        oc.serialization.from_state_dict(template, {}, strict=False)
    driver = private(InPlace)
    with refused("no privacy state"):
        driver.load(torch.optim.SGD(driver.params.values(), 1.0).state_dict())
    run(first := private(InPlace, "banded"), 2)
    del (saved := first.save())["state"][0]["past_noise_3"]
    with refused("lacks 'past_noise_3'"):
        private(InPlace, "banded").load(saved)


@on_fronts
@pytest.mark.parametrize(
    "damage", [{"steps": 1}, {"last_key": ""}, {"batches": ""}, {"plan": 3}, {"new": 1}, "{", 7]
)
def test_damaged_privacy_state_is_refused(front, damage):
    run(first := private(front, "lambda_cgd"), 2)
    holder, name = privacy_of(saved := first.save())
    holder[name] = json.dumps(json.loads(holder[name]) | damage) if type(damage) is dict else damage
    with refused("damaged"):
        private(front, "lambda_cgd").load(saved)


@on_fronts
def test_a_live_optimizer_is_never_set_back(front):
    driver, other = private(front, key=None), private(front, key=None)
    start = driver.save()
    run(driver, 2), run(other, 3)
    earlier = driver.save()
    driver.load(earlier)  # as Accelerate does, to move the state
    run(driver, 1)
    for saved in (start, earlier, other.save()):
        with unchanged(driver), refused("never goes back"):
            driver.load(saved)


def test_loading_voids_the_iterator_and_redraws_nothing():
    driver = private(InPlace, key=None)
    first = next(old := batches(driver))
    driver.load(driver.save())
    with pytest.raises(oc.ConfigurationError, match="void"):
        next(old)
    assert torch.equal(next(batches(driver)), first)


def test_noise_that_is_drawn_again_needs_the_same_names():
    run(first := private(Functional, "lambda_cgd"), 2)
    renamed = {f"module.{name}": param for name, param in first.params.items()}
    state = oc.serialization.from_state_dict(
        first.opt.init(renamed), first.save(), rename=lambda name: f"module.{name}"
    )
    next(first.opt.batches(state))
    with pytest.raises(oc.ConfigurationError, match="same names"):
        first.opt.update(renamed, state, max_norm=1.0)


@on_fronts
@pytest.mark.parametrize("noise", NOISES)
def test_a_checkpoint_says_if_it_is_secret_and_no_repr_shows_a_key(front, noise):
    run(driver := private(front, noise, key=None), 2)
    holder, name = privacy_of(driver.save())
    notice = holder.get("secret", holder.get("opake_secret", ""))
    assert ("as secret as the training data" in notice) == (noise != "independent")
    key = json.loads(holder[name])["last_key"]
    assert bool(key) == (noise == "lambda_cgd")
    assert not key or key not in repr(vars(driver))


def test_a_live_state_that_is_loaded_again_is_still_one_run():
    run(driver := private(Functional, key=None), 3)
    twin = oc.serialization.from_state_dict(driver.state, driver.save())
    run(driver, 1)
    with pytest.raises(oc.ConfigurationError, match="used once"):
        driver.opt.update(clipped(0), twin)


@on_fronts
@pytest.mark.parametrize("noise", ["independent", "banded", "lambda_cgd"])
def test_epsilon_counts_steps_that_a_process_takes_twice(front, noise):
    run(first := private(front, noise, key=None), 3)
    second, third = pickle.loads(pickle.dumps(first)), private(front, noise, key=None)
    run(first)
    with pytest.warns(match="has taken step 3 before"):
        run(second)
    least = plan(noise, steps=3 + 5 + 5).epsilon()
    assert epsilon(first) == epsilon(second) >= least
    assert epsilon(second) == least or noise != "independent"
    holder, name = privacy_of(saved := second.save())
    holder[name] = json.dumps(json.loads(holder[name]) | {"run": "as in another process" + noise})
    third.load(saved)
    assert epsilon(third) == epsilon(second)


def as_of_an_early_release(saved):
    """A checkpoint with only the fields that the fixture's have."""
    for holder in saved.get("param_groups", [saved]):
        name = privacy_of(saved)[1]
        own = json.loads(holder[name])
        own = {key: own[key] for key in ("plan", "run", "steps", "batches", "last_key", "names")}
        del own["plan"]["epsilon"], own["plan"]["sampling"]
        holder[name] = json.dumps(own)
    return saved


@on_fronts
def test_an_early_run_keeps_its_multiplier_and_its_lack_of_a_floor(front, fine_grid):
    sizes = {"records": 200, "batch_size": 20, "steps": 8, "delta": 1e-5}

    def start(**terms):
        made = terms and oc.privacy.plan(**sizes, **terms)
        options = {"privacy": made, "key": 0} if terms else {}
        return front(oc.optimizers.adam(0.1, **CORRECTED, **EAGER, **options), tensors(0))

    saved = as_of_an_early_release(start(noise_multiplier=3.0).save())
    driver, plain, probe = start(), start(), private(front, noise_multiplier=3.0)
    for step in range(3):  # the later checkpoints are of this release
        driver = resume(start(epsilon=2.0), saved, driver.params)
        next(batches(driver))
        driver.step(clipped(step))
        noise = seen_noise(probe).split([p.numel() for p in plain.params.values()])
        pairs = zip(clipped(step).pytree.items(), noise, strict=True)
        plain.step({name: g + n.view_as(g) for (name, g), n in pairs}, noise_stddev=3.0)
        saved = driver.save()
    close(driver.params, plain.params, 1e-6)
    assert epsilon(driver) == probe.plan.epsilon(3)
    with refused("its noise_multiplier is 3.0"):
        start(epsilon=2.5).load(saved)
    with refused("its noise_multiplier is 3.0"):
        start(epsilon=0.1).load(as_of_an_early_release(saved))


def test_an_early_run_keeps_its_groups_and_the_frozen_leaves_that_it_trained():
    def start():
        driver = private(Functional, "lambda_cgd", batch_size=70, key=None)
        driver.params["wide"].requires_grad_()
        driver.state = driver.opt.init(driver.params)
        return driver

    run(first := private(Functional, "lambda_cgd", batch_size=70, key=None), 2)
    (driver := start()).load(as_of_an_early_release(first.save()))
    before = clone(driver.params["bias"])
    assert sorted(torch.cat(run(driver, 3)).tolist()) == list(range(200))
    assert differ(before, driver.params["bias"])


@on_fronts
@pytest.mark.parametrize(
    "given, text",
    [
        ({"grad_norm_clip": 1.0}, "grad_norm_clip: 1.0"),
        ({"stochastic_rounding": False}, "stochastic_rounding: False"),
        ({"update_rms_clip": 0.5}, "update_rms_clip: 0.5"),
        ({"lr": lambda step: 0.1}, "lr: a schedule"),
    ],
)
def test_a_flat_checkpoint_tells_of_settings_that_a_resume_leaves_out(front, given, text, recwarn):
    first, alike, other = (
        front(oc.optimizers.adam(**more, **EAGER), tensors(0)) for more in (given, given, {})
    )
    saved = through_disk(oc.serialization.state_dict(getattr(first, "optimizer", 0) or first.state))
    alike.load(saved), first.load(other.save() if front is Functional else saved)
    assert not recwarn.list
    with pytest.warns(match=text):
        other.load(saved)


def test_a_flat_checkpoint_tells_of_the_rate_that_a_scheduler_had_reached():
    first, second = (InPlace(oc.optimizers.adam(0.1, **EAGER), tensors(0)) for _ in range(2))
    first.optimizer.param_groups[0]["lr"] = 0.025
    with pytest.warns(match="lr: 0.025"):
        second.load(oc.serialization.state_dict(first.optimizer))


def fixture_runs():
    for front in FRONTS:
        for noise in ("banded", "lambda_cgd"):
            yield f"{front.__name__} {noise}", private(front, noise, oc.optimizers.adamw, TINY)


def test_format_2_still_opens(fine_grid):
    fixture = torch.load(FIXTURE, weights_only=True)
    for name, driver in fixture_runs():
        saved, params, taken, final = fixture[name]
        same(run(resume(driver, saved, params), shapes=TINY), taken)
        close(driver.params, final)
        assert differ(params, final)


if __name__ == "__main__":
    result = {}
    for name, driver in fixture_runs():
        run(driver, 5, TINY)
        result[name] = (driver.save(), clone(driver.params), run(driver, 3, TINY), driver.params)
    torch.save(result, FIXTURE)
