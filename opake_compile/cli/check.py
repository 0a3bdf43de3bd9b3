"""`opake-compile check`: tests of a rule, on a small model in float64."""

from __future__ import annotations

import io
import math
from typing import Any

import torch

import opake_compile as oc
from opake_compile.cli import inputs
from opake_compile.cli.models import Shapes
from opake_compile.frontend.functional import State, Transformation
from opake_compile.graph.equations import Printer
from opake_compile.graph.graph import RuleGraph
from opake_compile.inplace.optimizer import CompiledOptimizer
from opake_compile.runtime.engine import Engine
from opake_compile.runtime.leaves import Leaves
from opake_compile.tracing.config import GroupValues
from opake_compile.tracing.tracer import first_step, trace

_SHAPES = {"bias": (7,), "small": (5, 7), "twin": (5, 7), "large": (150, 256)}
_STEPS, _LAST_STEP, _SIGMA = 8, 1_000_000, 0.5
Params = dict[str, torch.Tensor]


def _random(shapes: Shapes, seed: int, opt: Transformation | None = None) -> Params:
    generator = torch.Generator().manual_seed(seed)
    lead = opt.config.options.vmap_shape if opt else ()
    return {
        k: torch.randn(lead + s, dtype=torch.float64, generator=generator)
        for k, s in shapes.items()
    }


def _train(
    opt: Transformation, params: Params, steps: range, saved: dict[str, Any] | None = None
) -> CompiledOptimizer:
    optimizer = oc.compile(opt, params)
    if saved is not None:
        optimizer.load_state_dict(saved)
    for step in steps:
        grads = _random({name: tuple(p.shape) for name, p in params.items()}, step + 1, opt)
        is_used = any(v is True for k, v in optimizer.defaults.items() if "noise_bias" in k)
        optimizer.step(grads=grads, noise_stddev=_SIGMA + step / 50 if is_used else None)
    return optimizer


def _gap(first: Params, second: Params) -> float:
    gaps = [((first[k] - second[k]).abs() / (1 + second[k].abs())).max() for k in first]
    return float(torch.stack(gaps).max())


def _agreement(first: Params, second: Params) -> tuple[bool, str]:
    gap = _gap(first, second)
    detail = "the parameters are not finite" if math.isnan(gap) else f"largest difference {gap:.1e}"
    return gap <= 1e-9, detail


def _variance(opt: Transformation, shapes: Shapes) -> tuple[bool, str]:
    """Feed noise to one run and zeros to its twin. The gap in `v` should be `φ`.

    Both take one step from the same state, since `φ` counts only the noise of that step.
    """
    params = _random(shapes, 0)
    zeros = {name: 0 * grad for name, grad in _random(shapes, 0, opt).items()}
    state = opt.init(params)
    for seed in range(3):  # steady, large gradients make a coefficient that depends on them stable
        grads = {name: 1000 + grad for name, grad in _random(shapes, seed, opt).items()}
        _, state = opt.update(grads, state, params=params, noise_stddev=0.0)
    engine = Engine(opt.config)
    leaves = Leaves(list(params), [0] * len(params), list(params.values()))
    programs = engine.leaf_programs(leaves, engine.resolve([opt.config.defaults], 0))
    tracked = {n: s.variance_of for *_, p in programs for n, s in p.slots.items() if s.variance_of}

    def mean(new: State, name: str) -> float:
        values = [
            torch.as_tensor(v, dtype=torch.float64).mean()
            for v in new.slots[name].values()
            if v is not None
        ]
        return float(torch.stack(values).mean())

    _, quiet = opt.update(zeros, state, params=params, noise_stddev=0.0)
    ratios: dict[str, list[float]] = {name: [] for name in tracked}
    for seed in range(100):
        noise, moments = _random(shapes, 100 + seed, opt), []
        for sign in (_SIGMA, -_SIGMA):  # opposite draws cancel the terms that are linear in noise
            grads = {name: sign * draw for name, draw in noise.items()}
            moments.append(opt.update(grads, state, params=params, noise_stddev=_SIGMA)[1])
        for name, v in tracked.items():
            gap = sum(mean(new, v) for new in moments) / 2 - mean(quiet, v)
            phi = mean(moments[0], name) - mean(quiet, name)
            ratios[name].append(gap / phi if phi else 1.0 if gap == 0 else math.inf)
    results = {name: torch.tensor(values) for name, values in ratios.items()}
    passed = all(
        abs(r.mean() - 1) <= 0.01 + 5 * r.std() / math.sqrt(len(r)) for r in results.values()
    )
    figures = ", ".join(f"{name} {float(r.mean()):.3f}" for name, r in results.items())
    return passed, f"measured over derived variance: {figures}"


def _late_branches(
    compiled: Transformation,
    eager: Transformation,
    shapes: Shapes,
    graphs: list[RuleGraph],
    hypers: GroupValues,
) -> tuple[bool | None, str]:
    """Set the counts forward, to take each side of a test of the step that comes later."""
    firsts = [(graph, first_step(graph, hypers, _LAST_STEP)) for graph in graphs]
    late = {step: Printer().condition(graph) for graph, step in firsts if step and step > _STEPS}
    runs = [_random(shapes, 0), _random(shapes, 0)]
    for step in sorted(late):
        for opt, params in zip((compiled, eager), runs, strict=True):
            params.update(_random(shapes, 0))
            saved = _train(opt, params, range(_STEPS)).state_dict()
            for state in saved["state"].values():
                state["step"] = step - 1
            _train(opt, params, range(_STEPS, _STEPS + 1), saved)
        passed, detail = _agreement(*runs)
        if not passed:
            return False, f"when {late[step]}, {detail}"
    if never := {Printer().condition(graph): None for graph, step in firsts if not step}:
        return None, f"not run, since no step up to {_LAST_STEP:,} has {', or '.join(never)}"
    return True, "each side was run"


def run(rule: str, options: dict[str, object]) -> bool:
    """Print the result of each test, and give whether all passed."""
    opt = inputs.optimizer(rule, options)
    shapes, config = inputs.fitting(opt, _SHAPES), opt.config
    target = config.target()
    hypers = config.resolve(config.defaults, 0)
    graphs = [graph for shape in shapes.values() for graph in trace(config, hypers, shape, target)]
    honoured = {option for graph in graphs for option in graph.honoured}
    if "key" in honoured:
        options = {"key": 0} | options  # so that two runs draw the same noise
    compiled, eager = (
        inputs.optimizer(rule, options | {"backend": b}) for b in ("inductor", "eager")
    )
    results = []

    def report(name: str, passed: bool | None, detail: str) -> None:
        verdict = "skip" if passed is None else "ok" if passed else "FAIL"
        print(f"{verdict:<5} {name}: {detail}", flush=True)
        results.append(passed is not False)

    unbroken, reference, resumed = (_random(shapes, 0) for _ in range(3))
    _train(compiled, unbroken, range(_STEPS))
    _train(eager, reference, range(_STEPS))
    report("compiled against eager", *_agreement(unbroken, reference))
    if any(graph.tests for graph in graphs):
        report("tests of the step", *_late_branches(compiled, eager, shapes, graphs, hypers))

    file = io.BytesIO()
    torch.save(_train(compiled, resumed, range(_STEPS // 2)).state_dict(), file)
    file.seek(0)
    _train(compiled, resumed, range(_STEPS // 2, _STEPS), torch.load(file, weights_only=True))
    gap = _gap(resumed, unbroken)
    report("resume", gap == 0, "bit-identical" if gap == 0 else f"differs by {gap:.1e}")

    if "noise_bias_correction" not in honoured:
        report("noise correction", None, "the rule has no second moment")
        return all(results)
    try:
        exact = {"noise_bias_correction": True, "backend": "eager", "state_dtype": None}
        corrected = inputs.optimizer(rule, options | exact)
        report("noise correction", *_variance(corrected, shapes))
    except oc.RuleError as error:  # had it been asked for, the first run would have raised this
        report("noise correction", None, f"the rule cannot take it. {' '.join(str(error).split())}")
    return all(results)
