"""8-bit state through checkpoints and across ranks.

Run this file to write the fixture of format 3, which is never rewritten once released.
"""

import io

import opake.optimizers
import opake.serialization
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard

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
    same,
    through_disk,
    train,
)
from opake_compile.optimizers import adadelta, adafactor, adagrad, adamw
from private_runs import plan
from ranks import everyones, mesh_of, spread, whole
from test_eight_bit import INT8, ONE, error, floats, held, on_fronts, steady, value

FIXTURE = ROOT / "tests/fixtures/format_3.pt"


def resumed(driver, saved, params):
    for name, param in driver.params.items():
        param.copy_(params[name])
    driver.load(through_disk(saved))
    return driver


def version(saved):
    return saved["format"] if "format" in saved else saved["param_groups"][0]["opake_format"]


@pytest.mark.parametrize(("saver", "loader"), [(f, f) for f in FRONTS] + [(Functional, InPlace)])
@pytest.mark.parametrize("rule", [adamw, adadelta])
def test_a_resume_is_bit_exact(rule, saver, loader):
    opt = rule(**CORRECTED, **INT8, **EAGER)
    first = train(saver(opt, floats(0)), 3, steady)
    second = resumed(loader(opt, floats(1)), first.save(), first.params)
    assert version(first.save()) == 3
    same(train(second, (3, 4), steady).params, train(first, (3, 4), steady).params)


@on_fronts
@pytest.mark.parametrize(
    ("before", "after"), [({}, INT8), (INT8, {}), (INT8, {"state_dtype": {"mu": torch.int8}})]
)
@pytest.mark.parametrize("rule", [adamw, adadelta])
def test_a_checkpoint_loads_into_another_dtype(front, rule, before, after):
    if rule is adadelta and after.get("state_dtype", torch.int8) != torch.int8:
        after = {"state_dtype": {"v_dx_phi": torch.int8}}
    first = train(front(rule(**CORRECTED, **before, **EAGER), floats(0)), 3, steady)
    second = front(rule(**CORRECTED, **after, **EAGER), floats(1))
    start = clone(first.params)
    resumed(second, first.save(), start)
    assert version(second.save()) == (3 if after else 1)
    assert any(":" in name for name in held(second, "rows")) == bool(after)
    assert error(train(second, (3, 4), steady), train(first, (3, 4), steady), start) < 0.02


def test_checkpoints_of_torch_and_opake_load_into_8_bits():
    param = torch.nn.Parameter(torch.zeros(ONE["w"]))
    theirs, param.grad = torch.optim.AdamW([param]), steady(0, ONE).pytree["w"]
    theirs.step()
    ours = oc.optim.AdamW([param], **INT8)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[param].keys() == {"step", "mu:signed", "mu:scales", "nu:square", "nu:scales"}
    wide = oc.optim.AdamW([param])
    wide.load_state_dict(ours.state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        close(wide.state[param][name] / theirs.state[param][name], torch.ones_like(param), 0.1)

    peer = train(Functional(opake.optimizers.adamw(), floats(0, ONE)), 2, lambda s: floats(s, ONE))
    mine, exact = (Functional(adamw(**more), floats(0, ONE)) for more in (INT8, {}))
    for driver in (mine, exact):
        driver.load(opake.serialization.state_dict(peer.state))
    assert (value(mine, "nu") - value(exact, "nu")).norm() < 0.01 * value(exact, "nu").norm()


@on_fronts
def test_on_disk_it_takes_two_bytes_a_parameter(front):
    shapes, file = {"w": (256, 1024)}, io.BytesIO()
    ours = train(front(adamw(**INT8, **EAGER), floats(0, shapes)), 1, lambda s: steady(s, shapes))
    torch.save(ours.save(), file)
    assert file.tell() <= 2.05 * 256 * 1024


@on_fronts
@pytest.mark.parametrize("into", [INT8, {}])
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("mu:scales", None),
        ("mu:signed", None),
        ("mu:scales", lambda t: t * torch.nan),
        ("mu:signed", lambda t: t.float()),
        ("mu:signed", lambda t: t[1:]),
        ("mu:scales", lambda t: t[:7]),
        ("mu:scales", lambda t: t[:, :1]),
    ],
)
def test_damaged_codes_are_refused(front, into, name, damage):
    saved = train(front(adamw(**INT8, **EAGER), floats(0, ONE)), 1, lambda s: steady(s, ONE)).save()
    own, key = (
        (saved["state"][0], name)
        if front is InPlace
        else (saved, f"state/{name.replace(':', '%3A')}/w")
    )
    tensor = own.pop(key)
    own |= {key: damage(tensor)} if damage else {}
    ours = front(adamw(**into), floats(0, ONE))
    before = ours.save()
    with pytest.raises(oc.CheckpointError, match="mu"):
        ours.load(saved)
    same(ours.save(), before)


LAYOUT = {
    "uneven": ((41, 512), [Shard(0)]),
    "empty": ((1, 4096), [Shard(0)]),
    "narrow": ((601, 8), [Shard(0)]),
    "vector": ((4100,), [Shard(0)]),
    "columns": ((16, 300), [Shard(1)]),
    "replicated": ((16, 256), [Replicate()]),
    "small": ((5, 7), [Shard(0)]),
}
SHARDED = {name: shape for name, (shape, _) in LAYOUT.items()}


def beside_one_process():
    def place(tree):
        return spread(tree, LAYOUT, mesh_of())

    def grads(step):
        return oc.NoisedPytree(place(steady(step, SHARDED).pytree), 1.0, 0.5)

    for front, opt, exact in [
        (InPlace, adamw(**CORRECTED, **INT8), True),
        (Functional, adagrad(initial_accumulator_value=0.3, **INT8, **EAGER), True),
        (InPlace, adafactor(beta1=0.9, **INT8, **EAGER), False),
    ]:
        alone = train(front(opt, floats(0, SHARDED)), 3, lambda step: steady(step, SHARDED))
        ours = train(front(opt, place(floats(0, SHARDED))), 3, grads)
        close(whole(ours.params), alone.params, 0 if exact else 1e-5)
        assert held(ours, "uneven")[
            min(k for k in held(ours, "uneven") if "scales" in k)
        ].placements == (Shard(0),)
        first, *others = everyones(ours.params["replicated"].to_local().tolist())
        assert all(other == first for other in others)

    wide = train(InPlace(adamw(**CORRECTED, **EAGER), place(floats(0, SHARDED))), 2, grads)
    narrow, loaded = (InPlace(adamw(**CORRECTED, **more), wide.params) for more in (INT8, {}))
    narrow.load(wide.save())
    loaded.load(narrow.save())
    for leaf in LAYOUT:
        wanted = value(wide, "nu", leaf)
        assert (value(loaded, "nu", leaf) - wanted).norm() < 0.01 * wanted.norm()
    assert ours.optimizer.diagnostics()["rms"] > 0


def test_uneven_and_empty_shards_give_the_result_of_one_process(ranks):
    ranks(2, beside_one_process)


def network(sharded, **options):
    torch.manual_seed(0)
    linear = torch.nn.Linear
    model = torch.nn.Sequential(linear(8, 4096), linear(4096, 5), linear(5, 1), linear(1, 3))
    model.append(linear(4096, 1))
    if sharded:
        fully_shard(model, mesh=mesh_of())
    return model, oc.compile(adamw(**CORRECTED, **EAGER, **options), model)


def advance(model, optimizer, steps, **given):
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters()}
    for step in steps:
        grads = floats(step, shapes)
        if hasattr(next(model.parameters()), "placements"):
            grads = spread(grads, {name: (0, [Shard(0)]) for name in shapes}, mesh_of())
        optimizer.step(grads=grads, **given)
    return whole({name: p.detach() for name, p in model.named_parameters()})


def through_a_distributed_checkpoint(folder, saving):
    for at, given in enumerate([{"noise_stddev": 0.5}, {"max_norm": 1.0}]):
        options = {"privacy": plan("banded", ranks=dist.group.WORLD), "key": 0} if at else {}
        run = network(True, **INT8, **options)
        advance(*run, range(3 * saving), **given)
        state = dict(zip(("model", "optimizer"), get_state_dict(*run), strict=True))
        if saving:
            dcp.save(state, checkpoint_id=folder / str(at))
        else:
            dcp.load(state, checkpoint_id=folder / str(at))
            set_state_dict(
                *run, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        alone = network(False, **INT8, **options)
        same(advance(*run, range(3, 5), **given), advance(*alone, range(5), **given))
    state = {"optimizer": get_state_dict(*network(True))[1]}
    with pytest.raises(dcp.CheckpointException, match="Missing key"):  # codes never pass for floats
        dcp.load(state, checkpoint_id=folder / "0")


def test_fsdp2_resumes_bit_for_bit_on_another_number_of_ranks(ranks, tmp_path):
    for count in (2, 1, 3):
        ranks(count, through_a_distributed_checkpoint, tmp_path, count == 2)


TINY = {"rows": (2, 64), "vector": (80,)}


def fixture_runs():
    for front in FRONTS:
        for options in ({}, CORRECTED):
            opt = adamw(state_dtype=dict.fromkeys(["mu", "nu"], torch.int8), **options, **EAGER)
            yield f"{front.__name__} {bool(options)}", front(opt, floats(0, TINY))


def test_format_3_still_opens():
    fixture = torch.load(FIXTURE, weights_only=True)
    for name, driver in fixture_runs():
        saved, params, final = fixture[name]
        resumed(driver, saved, params).step(steady(3, TINY))
        close(driver.params, final, 1e-6)


if __name__ == "__main__":
    result = {}
    for name, driver in fixture_runs():
        saved, params = train(driver, 3, lambda s: steady(s, TINY)).save(), clone(driver.params)
        result[name] = saved, params, train(driver, [3], lambda s: steady(s, TINY)).params
    torch.save(result, FIXTURE)
