"""The report, held against what really runs."""

import copy
import json
from unittest import mock

import pytest
import torch

import opake_compile as oc
from helpers import (
    CORRECTED,
    EAGER,
    SMALL,
    Functional,
    InPlace,
    clone,
    close,
    mlp,
    same,
    tensors,
    train,
    without_trials,
)
from opake_compile.backends import cpu
from opake_compile.backends.cpu import table_launch
from opake_compile.clipping.summary import ClippingSummary, ParameterSummary
from opake_compile.fronts.in_place import CompiledOptimizer
from opake_compile.optimizers import adafactor, adamw, clip21_sgd2m, schedule_free

CLIPPED = adamw(update_rms_clip=1.0, **CORRECTED)


@pytest.mark.parametrize("inplace", [True, False])
@pytest.mark.parametrize(
    "opt",
    [
        CLIPPED,
        adafactor(**CORRECTED),
        schedule_free(adamw(**CORRECTED)),
        clip21_sgd2m(0.1, 0.5, 0.5, 1.0),
    ],
    ids=lambda opt: opt.recipe.name,
)
def test_the_cost_is_that_of_a_real_step(opt, inplace):
    report, calls, moved = oc.explain(opt, tensors(0), inplace=inplace), [], []

    def spy(table, code, chunks, addresses):
        launch = table_launch(table, code, chunks, addresses)

        def counted(leaves):
            calls.append(cpu.source(code))
            kernel, own = table.kernel, {chunk.leaf for chunk in chunks}
            # From the parameters of the C++ itself, and not from what the kernel declares.
            kinds = cpu._kernels(code)[1]
            uses = {
                (arg.operand, "const" in kind)
                for call in code.calls
                for arg, kind in zip(call.args, kinds[call.kernel], strict=True)
                if getattr(arg, "operand", None) is not None
            }
            for at, _ in uses:
                if kernel.bindings[at].source[0] in ("grad", "param", "state", "kept", "new"):
                    moved.extend(table.columns[at].tensors[leaf].nbytes for leaf in own)
            launch(leaves)

        return counted

    ours = (InPlace if inplace else Functional)(copy.copy(opt), tensors(0))
    with mock.patch.object(cpu, "table_launch", spy), without_trials():
        train(ours, 1)
    state = ours.save()["state"] if inplace else ours.state.slots
    held = [
        v
        for part in state.values()
        for k, v in part.items()
        if torch.is_tensor(v) and k != "train_param"
    ]
    assert report.cost.state_bytes == sum(tensor.nbytes for tensor in held)
    assert report.cost.bytes_moved == sum(moved)
    assert (report.cost.launches, report.cost.kernels) == (len(calls), len(set(calls)))
    assert {kernel.source for kernel in report.kernels} == set(calls)


def test_adamw_moves_seven_tensors():
    params = {"w": torch.empty(1000, 1000, device="meta")}
    cost = oc.explain(adamw(**CORRECTED), params).cost
    assert (cost.state_bytes, cost.bytes_moved, cost.launches, cost.collectives) == (
        8e6,
        28e6,
        1,
        0,
    )


def test_the_summary_fits_a_screen_and_uses_the_rules_names():
    for opt in (CLIPPED, adafactor(**CORRECTED, **EAGER)):
        lines = str(report := oc.explain(opt, mlp())).splitlines()
        assert len(lines) <= 40 and max(map(len, lines)) <= 120
        assert not any("mul_" in str(step) for step in report.passes)
    passes = {step.name: [e.name for e in step.added] for step in oc.explain(CLIPPED, mlp()).passes}
    assert "nu_phi′" in passes["noise_variance"] and "rms" in passes["rms_clip"]


def test_the_text_and_the_json_have_everything(tmp_path):
    report = oc.explain(CLIPPED, tensors(0))
    report.save(tmp_path / "x.json")
    data, text = json.loads((tmp_path / "x.json").read_text("utf-8")), report.text()
    assert sorted(leaf for bucket in data["buckets"] for leaf in bucket["leaves"]) == sorted(SMALL)
    assert [stage["writes"] for stage in data["graphs"][0]["stages"]] == [False, True]
    assert "def adamw(" in data["source"] and "def adamw(" in text
    assert (
        all('extern "C"' in kernel["source"] for kernel in data["kernels"]) and 'extern "C"' in text
    )
    assert all(f"After {step['name']}" in text for step in data["graphs"][0]["passes"])
    with pytest.raises(oc.ConfigurationError, match=r"must end in \.html"):
        report.save(tmp_path / "x.pdf")


def test_the_graph_module_of_each_pass_runs():
    opt = oc.optimizers.rmsprop(0.1, 0.5, 0.25, **EAGER)
    g, p, nu = torch.randn(3, 5, dtype=torch.float64).abs()
    inputs = {"g": g, "p": p, "nu": nu, "lr": 0.1, "alpha": 0.5, "eps": 0.25, "weight_decay": 0.0}
    for step in oc.explain(opt, [p], inplace=False).passes:
        labels = [
            node.meta["label"] for node in step.graph_module.graph.find_nodes(op="placeholder")
        ]
        result = step.graph_module(
            *(torch.as_tensor(inputs[label], dtype=g.dtype) for label in labels)
        )
        new = (nu + g * g) / 2
        close(result, {"state": {"nu": new}, "result": -0.1 * g / (new.sqrt() + 0.25)})


def test_explaining_changes_nothing():
    ours = train(InPlace(CLIPPED, tensors(0)), 2)
    before = clone(ours.params), ours.save()
    oc.explain(ours.optimizer)
    same((ours.params, ours.save()), before)


def test_an_optimizer_that_clips_is_asked_how():
    names = [f"layer.{at}" for at in range(300)]
    alike = [ParameterSummary(name, ("product",), "Gram") for name in names[1:]]
    tied = ParameterSummary(names[0], ("product", "lookup"), "dense")
    reason = 'File "a.py", line 3\n  if x.item():'
    summary = ClippingSummary("by the definition", reason, "1", "8", "", (tied, *alike))

    class Clips(CompiledOptimizer):
        def clipping_summary(self):
            return summary

    opt, params = adamw(**EAGER), {name: torch.zeros(2) for name in names}
    assert oc.explain(opt, params).clipping is None
    report = oc.explain(Clips(opt, params))
    assert report.clipping is summary
    assert str(report).partition("\nClipping\n")[2].splitlines() == [
        "  Route: by the definition",
        '  Reason: File "a.py", line 3',
        "        if x.item():",
        "  Bound: 1",
        "  Physical batch: 8",
        "  'layer.0': product + lookup; norm: dense",
        "  'layer.1' and 298 more: product; norm: Gram",
    ]
    assert "Clipping: product + lookup; norm: dense\n  'layer.0' (2,)\n\n" in report.text()
    last = json.loads(report.to_json())["clipping"]["parameters"][-1]
    assert last == {"name": "layer.299", "terms": ["product"], "norm": "Gram"}


def test_mistakes():
    with pytest.raises(oc.InputTypeError, match=r"oc.explain\(opt, params\)"):
        oc.explain(CLIPPED)
    with pytest.raises(oc.ConfigurationError, match="target must be"):
        oc.explain(CLIPPED, mlp(), target="tpu")
