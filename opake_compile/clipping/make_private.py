"""The one call that makes training private."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from opake_compile.clipping import loader as loaders
from opake_compile.clipping import models
from opake_compile.clipping.optimizer import NEW_LOOP, PrivateOptimizer
from opake_compile.clipping.sums import Bound
from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.frontend.functional import Transformation
from opake_compile.privacy import checks, plans
from opake_compile.privacy.mechanisms import Mechanism
from opake_compile.tracing.config import MARK_OPTIONS
from opake_compile.tracing.options import OPTION_DEFAULTS

Model = TypeVar("Model", bound=nn.Module)


def make_private(
    model: Model,
    opt: Transformation,
    loader: DataLoader[Any],
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    max_grad_norm: float | Sequence[float],
    delta: float,
    epochs: int | None = None,
    steps: int | None = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    noise: Mechanism | None = None,
    clipping: str = "flat",
    physical_batch_size: int | None = None,
    params: Iterable[Any] | None = None,
    ranks: dist.ProcessGroup | None = None,
    key: int | None = None,
    **unknown: Any,
) -> tuple[Model, PrivateOptimizer, DataLoader[Any]]:
    """Give `(model, optimizer, loader)` for the loop `for batch in loader: optimizer.step(batch)`.

    The model is the same object, unchanged. The batches, the noise and `optimizer.epsilon()` come
    from one plan, which is `optimizer.plan`.

    Args:
        opt: A rule that was called, such as `oc.optimizers.adamw(lr=1e-3)`, or `oc.by_label(...)`.
        loader: A plain loader. Its `batch_size` becomes the expected size, over all ranks.
        loss: `loss(model, batch)` gives one number. It is given a batch of one record. Required.
        max_grad_norm: The bound on a record's gradient; per layer, one for each trained parameter.
        epochs: How often the loader may be run through. An epoch is `round(N / batch_size)` steps.
        steps: In place of `epochs`. One pass of the loader then yields all that are left.
        delta, epsilon, noise_multiplier, noise: As for `oc.privacy.plan`.
        clipping: "flat" or "per_layer".
        physical_batch_size: The most records that run at once. By default, what fits in memory.
        params: Parameter groups, in place of one that holds every trained parameter.
        ranks: The process group that shares the run, if the model is no DDP that names one.
        key: Makes the noise and the batches replay. That is for tests, and is not private.
    """
    _check_arguments(model, opt, loss, unknown)
    assert loss is not None
    bare, ranks = models.unwrapped(model, ranks)
    models.check_modules(bare)
    if opt.labelling is not None and params is not None:
        raise ConfigurationError("by_label makes the parameter groups itself. Drop params=.")
    groups = models.parameter_groups(bare, params)
    trained = {name: p for group in groups for name, p in group["params"] if p.requires_grad}
    bound = Bound(max_grad_norm, clipping)
    bound.check(len(trained))
    records, batch_size = loaders.sizes(loader)
    if (epochs is None) == (steps is None):
        found = "neither" if epochs is None else "both"
        raise ConfigurationError(f"Give one of epochs= and steps=; got {found}.")
    epoch = max(1, round(records / batch_size)) if steps is None else checks.count("steps", steps)
    plan = plans.plan(
        records=records,
        batch_size=batch_size,
        steps=epoch * (1 if epochs is None else checks.count("epochs", epochs)),
        delta=delta,
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        noise=noise,
        ranks=ranks,
    )
    clipper = models.clipper_for(loss, physical_batch_size)
    options = opt.config.options
    options = options.changed(privacy=plan, key=options.key if key is None else key)
    rule = Transformation(replace(opt.config, options=options), opt._remake, opt.labelling)
    given = groups if opt.labelling is None else bare
    data = loaders.Records(loader)
    optimizer = PrivateOptimizer(rule, given, bare, trained, clipper, bound, data)
    if ranks is not None and bare is model:  # DDP has done so itself
        with torch.no_grad():
            for tensor in (*bare.parameters(), *bare.buffers()):
                dist.broadcast(tensor, group=ranks, group_src=0)
    return model, optimizer, loaders.rebuilt(loader, data, optimizer._run, epoch)


def _check_arguments(model: object, opt: Any, loss: object, unknown: dict[str, Any]) -> None:
    for name in sorted(unknown.keys() & {*MARK_OPTIONS, *OPTION_DEFAULTS, "lr"} - {"privacy"}):
        raise ConfigurationError(f"make_private takes no {name}=. Give it to the rule.")
    if unknown or loss is None:
        fault = f"takes no {min(unknown)}=" if unknown else "needs loss="
        raise ConfigurationError(
            f"make_private {fault}. It runs your loss on each record, and does the clipping, the "
            f"sampling and the noise itself:{NEW_LOOP}"
        )
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"make_private takes a torch.nn.Module; got a {type(model).__name__}.")
    if not isinstance(opt, Transformation):
        raise InputTypeError(
            "make_private's second argument is a rule that was called, such as "
            f"oc.optimizers.adamw(lr=1e-3); got a {type(opt).__name__}."
        )
    if opt.config.options.privacy is not None:
        raise ConfigurationError("make_private makes the plan itself. Drop privacy= from the rule.")
