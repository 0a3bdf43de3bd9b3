"""The rules and the pass in `examples/`, each beside an independent reference."""

import pytest
import torch

import opake_compile as oc
from cautious import cautious
from helpers import (
    CORRECTED,
    EAGER,
    FRONTS,
    SHAPES,
    SMALL,
    Functional,
    InPlace,
    close,
    noised,
    sigma_at,
    tensors,
    train,
)
from rules import adabelief, lamb, muon
from table import EVERYTHING_ON


@pytest.mark.parametrize("front", FRONTS)
def test_adabelief_is_corrected_with_no_extra_code(front):
    ours = train(front(adabelief(0.1, (0.8, 0.9), 1e-6, **CORRECTED), tensors(0)), 10)
    for name, p in tensors(0).items():
        m = s = phi = 0
        for t in range(1, 11):
            g = noised(t - 1).pytree[name]
            m = 0.8 * m + 0.2 * g
            s = 0.9 * s + 0.1 * (g - m) ** 2 + 1e-6
            phi = 0.9 * phi + 0.1 * (0.8 * sigma_at(t - 1)) ** 2
            v = torch.where(s > phi, s - phi, s) / (1 - 0.9**t)
            p = p - 0.1 * m / (1 - 0.8**t) / (v.sqrt() + 1e-6)
        close(ours.params[name], p)


@pytest.mark.parametrize("front", FRONTS)
def test_lamb_takes_each_leafs_own_norm(front):
    start = tensors(0) | {"twin": torch.zeros(5, 7, dtype=torch.float64)}
    ours = train(front(lamb(0.1), start), 6)
    for name, p in start.items():
        probe = torch.zeros_like(p)
        adam = torch.optim.Adam([probe], lr=1.0, eps=1e-6)
        for step in range(6):
            probe.zero_().grad = noised(step).pytree[name]
            adam.step()
            u = 0.01 * p - probe
            p = p - 0.1 * u * (p.norm() / u.norm() if p.any() else 1)
        close(ours.params[name], p)


@pytest.mark.parametrize(
    ("backend", "others"), [("inductor", {}), ("eager", {"wide": (5, 7), "large": (300, 120)})]
)
def test_muon_matches_torchs(monkeypatch, backend, others):
    # torch orthogonalizes in bfloat16. Without that cast, the two can be compared closely.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    shapes = {"tall": (7, 5), "twin": (7, 5), **others}
    params = tensors(0, shapes)
    ours, theirs = (
        InPlace(muon(0.1, backend=backend), params),
        torch.optim.Muon(params.values(), lr=0.1),
    )
    for step in range(5):
        ours.step(grads := tensors(step + 1, shapes))
        for name, param in params.items():
            param.grad = grads[name]
        theirs.step()
    close(ours.params, params)
    with pytest.raises(oc.ConfigurationError, match="(?s)muon takes matrices.*'bias'"):
        oc.compile(muon(), torch.nn.Linear(2, 2))


def test_the_cautious_pass_leaves_the_state_alone():
    runs = [
        Functional(oc.optimizers.sgd(0.1, 0.9, passes=p, **EAGER), tensors(0))
        for p in ([], [cautious])
    ]
    close(*(train(run, 3).state.trace for run in runs))


def test_the_cautious_pass_masks_the_direction():
    plain, careful = (
        train(Functional(oc.optimizers.adam(1.0, passes=passes), tensors(0)), 3)
        for passes in ([], [cautious])
    )
    grads = noised(3)
    updates = [run.opt.update(grads, run.state, params=run.params)[0] for run in (plain, careful)]
    for name in SMALL:
        agrees = (updates[0][name] * grads.pytree[name] < 0).double()
        close(updates[1][name], updates[0][name] * agrees / agrees.mean())


@pytest.mark.parametrize("case", EVERYTHING_ON, ids=str)
def test_the_cautious_pass_works_on_every_rule_and_shows_in_the_report(case):
    opt = case.make(oc.optimizers, passes=[cautious], **EAGER)
    ours, plain = (
        train(InPlace(o, tensors(0, SHAPES)), 4, lambda step: noised(step, SHAPES))
        for o in (opt, case.make(oc.optimizers, **EAGER))
    )
    assert all(param.isfinite().all() for param in ours.params.values())
    assert not ours.params["large"].equal(plain.params["large"])
    step = oc.explain(ours.optimizer).passes[1]
    assert step.name == "cautious" and any(e.name == "agrees" for e in step.added)
