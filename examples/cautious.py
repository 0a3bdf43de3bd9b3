"""A pass of your own: cautious masking (arXiv:2411.16085), for any rule that marks a direction.

python examples/cautious.py
"""

from typing import Any

import torch

import opake_compile as oc


def cautious(graph: Any) -> None:
    """Zero the direction where it points against the gradient, and scale up the rest to match."""

    def masked(u: Any) -> Any:
        agrees = (u * graph.grad > 0).to(u.dtype)
        return u * agrees / agrees.mean().clamp_min(1e-3)

    for direction in graph.directions:
        graph.replace(direction, masked)


if __name__ == "__main__":
    report = oc.explain(oc.optimizers.lion(passes=[cautious]), torch.nn.Linear(64, 10))
    print(report)
    print("The pass added:", *report.passes[1].added, sep="\n  ")
