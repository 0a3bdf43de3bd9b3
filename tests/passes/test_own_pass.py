"""A pass from outside the package, with an option and state of its own."""

import io

import pytest
import torch

import opake_compile as oc
from helpers import EAGER, close


@oc.graph_pass({"smoothing": oc.Option(0.5, lambda value: 0 <= value < 1, "in [0, 1)")})
def smooth(graph):
    def smoothed(direction):
        old = graph.add_state("smooth", "the smoothed direction")
        graph.write("smooth", new := direction + graph.scalar("smoothing") * (old - direction))
        return new

    graph.replace(graph.directions[0], smoothed)


def compiled(start, **options):
    weight = torch.nn.Parameter(start.clone())
    rule = oc.optimizers.sgd(0.1, passes=[smooth], **options, **EAGER)
    return weight, oc.compile(rule, [("weight", weight)])


def test_a_checkpoint_has_its_state_and_its_option():
    expected, average = torch.randn(7), torch.zeros(7)
    weight, optimizer = compiled(expected, smoothing=0.9)
    for step in range(4):
        if step == 2:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            weight, optimizer = compiled(weight.detach())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        weight.grad = torch.randn(7)
        average = 0.9 * average + 0.1 * weight.grad
        expected = expected - 0.1 * average
        optimizer.step()
        close(weight.detach(), expected, 1e-6)


def test_the_report_shows_it():
    report = oc.explain(compiled(torch.ones(7))[1])
    (shown,) = (entry for entry in report.passes if entry.name == "smooth")
    assert "smoothing" in "\n".join(map(str, shown.added))
    assert "the smoothed direction" in report.to_json()


def test_its_option_is_checked_and_is_no_other_rules():
    with pytest.raises(oc.ConfigurationError, match=r"smoothing must be in \[0, 1\)"):
        compiled(torch.ones(7), smoothing=2)
    with pytest.raises(TypeError, match="smoothing"):
        oc.optimizers.sgd(0.1, smoothing=0.5)
