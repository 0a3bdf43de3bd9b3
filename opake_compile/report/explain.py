"""Gathering a report on an optimizer and a model."""

from __future__ import annotations

import importlib.util
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch

from opake_compile.compiler.kernels import Mode
from opake_compile.compiler.program import Program
from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.fronts.in_place import CompiledOptimizer
from opake_compile.fronts.parameters import trained
from opake_compile.report.contents import BucketInfo, Cost, Listing
from opake_compile.report.dry_run import dry_run
from opake_compile.report.graphs import Graph, describe_graph
from opake_compile.report.report import Report
from opake_compile.tracing.recipe import Recipe


def explain(
    opt: Any, params: Any = None, *, target: str | None = None, inplace: bool = True
) -> Report:
    """What the compiler makes of an optimizer for a model. Nothing is stepped or changed.

    Args:
        opt: The result of `oc.compile`, or a called rule together with `params`.
        params: Whatever `oc.compile` takes. They may be on the `meta` device.
        target: "cpu" or "cuda"; by default, where the parameters are. No GPU is needed.
        inplace: If false, describe a pure `update` and not the step in place.
    """
    if target not in (None, "cpu", "cuda"):
        raise ConfigurationError(f"target must be 'cpu' or 'cuda'; got {target!r}.")
    if target == "cuda" and importlib.util.find_spec("triton") is None:
        raise ConfigurationError("target='cuda' needs triton. Install the `triton` extra.")
    if isinstance(opt, CompiledOptimizer) != (params is None):
        raise InputTypeError("Call oc.explain(oc.compile(opt, model)) or oc.explain(opt, params).")
    optimizer = opt if params is None else CompiledOptimizer(opt, params)
    recipe, hypers = optimizer._opt.recipe, optimizer._hypers()
    everything = optimizer._model().params
    wanted = {everything[at] for at in trained(everything)}
    leaves = optimizer._described(lambda p: p in wanted or optimizer._has_started(p))
    for at, leaf in enumerate(leaves.items):
        if leaf is not None and leaf.device.type != (
            target or leaf.device.type.replace("meta", "cpu")
        ):
            device = torch.device("cuda:0" if target == "cuda" else "cpu")
            leaves.items[at] = leaf._replace(device=device)
    plan, counter, state_bytes = dry_run(
        recipe, leaves, hypers, Mode.IN_PLACE if inplace else Mode.PURE
    )

    graphs: dict[str, Graph] = {}
    of_program: dict[Program, Graph] = {}
    buckets = []
    for bucket in plan.buckets:
        program, leaf, names = bucket.program, bucket.leaf, [x.name for x in bucket.leaves]
        if program not in of_program:
            graph = describe_graph(recipe, hypers[leaf.group], leaf.shape, program.target)
            of_program[program] = graphs.setdefault(str(graph.passes[-1]), graph)
        of_program[program].leaves += names
        layout = f"packed, {bucket.packing.value}" if bucket.packed else "each where it lies"
        kernels = list(counter.used_by[bucket])
        dtype = str(leaf.dtype).removeprefix("torch.")
        buckets.append(
            BucketInfo(names, bucket.elements[-1], dtype, str(leaf.device), layout, kernels)
        )

    used = list(counter.kernels.values())
    launches = sum(kernel.launches for kernel in used)
    described = [leaf for leaf in leaves.items if leaf is not None]
    return Report(
        rule=recipe.name,
        arguments={key: _shown(value) for key, value in hypers[0].values.items()},
        leaves=len(described),
        elements=sum(math.prod(leaf.shape) for leaf in described),
        listings=list(dict.fromkeys(_listings(recipe))),
        graphs=list(graphs.values()),
        buckets=buckets,
        kernels=used,
        shapes={leaf.name: leaf.shape for leaf in described},
        backend=recipe.options.backend,
        cost=Cost(
            state_bytes,
            counter.bytes_moved,
            len(used),
            launches,
            counter.collectives,
            counter.uploads,
        ),
    )


def _shown(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)


def _listings(recipe: Recipe) -> Iterator[Listing]:
    """The source of a rule, of its bases and of the user's passes."""
    for function in filter(inspect.isfunction, (recipe.function, *recipe.options.passes)):
        try:
            lines, first = inspect.getsourcelines(function)
        except OSError:  # typed at a prompt
            continue
        yield Listing(function.__code__.co_filename, first, "".join(lines))
    for base in recipe.bases.values():
        yield from _listings(base)
