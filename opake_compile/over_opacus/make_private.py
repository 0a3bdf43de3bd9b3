"""The one call that makes a training loop private. Opacus is imported when it is made."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.fronts.functional import Transformation
from opake_compile.fronts.in_place import CompiledOptimizer
from opake_compile.fronts.private import required
from opake_compile.privacy import checks, plans
from opake_compile.privacy.mechanisms import Mechanism
from opake_compile.tracing.recipe import MARK_OPTIONS, OPTION_DEFAULTS, recipe_of


def make_private(
    model: nn.Module,
    opt: Transformation,
    loader: DataLoader[Any],
    *,
    max_grad_norm: float | Sequence[float],
    epochs: int,
    delta: float,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    noise: Mechanism | None = None,
    params: Iterable[Any] | None = None,
    ranks: dist.ProcessGroup | None = None,
    key: int | None = None,
    grad_sample_mode: str = "hooks",
    clipping: str = "flat",
    criterion: Callable[..., Tensor] | None = None,
    loss_reduction: str = "mean",
    batch_first: bool = True,
    wrap_model: bool = True,
    **unknown: Any,
) -> tuple[Any, ...]:
    """Give `(model, optimizer, loader)` for a training loop that is differentially private.

    With ghost clipping it gives `(model, optimizer, criterion, loader)`, as Opacus does. Opacus
    clips each record's gradient. The noise, the batches and `optimizer.epsilon()` come from one
    plan, which is `optimizer.plan`.

    Args:
        opt: A rule that was called, such as `oc.optimizers.adamw(lr=1e-3)`.
        loader: A plain loader. Its `batch_size` becomes the expected size, over all ranks.
        max_grad_norm: The bound on a record's gradient; per layer, one for each trained parameter.
        epochs: How often the loader may be run through. An epoch is `round(N / batch_size)` steps.
        delta, epsilon, noise_multiplier, noise: As for `oc.privacy.plan`.
        params: Parameter groups, in place of one that holds every trained parameter.
        ranks: The process group that shares the run, if the model is no DDP that names one.
        key: Makes the noise and the batches replay. That is for tests, and is not private.
        grad_sample_mode: "hooks", "functorch", or "ghost", which keeps no per-record gradients.
        clipping: "flat" or "per_layer".
        criterion: The loss, which ghost clipping needs. By default it is the cross entropy.
        loss_reduction: Whether the loss is the "mean" or the "sum" of the records' losses.
        batch_first, wrap_model: As for Opacus.
    """
    if importlib.util.find_spec("opacus") is None:
        raise ImportError(
            "oc.make_private needs Opacus for its clipping. Install it: "
            'pip install "opake-compile[opacus]"'
        )
    from opake_compile.over_opacus import ghost, loaders, losses, models
    from opake_compile.over_opacus.clipper import Bound
    from opake_compile.over_opacus.optimizer import PrivateOptimizer
    from opake_compile.over_opacus.per_record import PerRecord
    from opake_compile.over_opacus.watch import Watch

    if getattr(opt, "labelling", None) is not None:
        raise InputTypeError(
            "make_private takes several rules as parameter groups, and not from by_label: "
            "params=[{'params': matrices, 'rule': muon()}, {'params': rest}]."
        )
    if recipe_of(opt) is None:
        raise InputTypeError(
            "make_private's second argument is a rule that was called, such as "
            f"oc.optimizers.adamw(lr=1e-3); got a {type(opt).__name__}."
        )
    if opt.recipe.options.privacy is not None:
        raise ConfigurationError("make_private makes the plan itself. Drop privacy= from the rule.")
    _check_options(unknown, grad_sample_mode, clipping, loss_reduction)
    is_ghost = grad_sample_mode == "ghost"
    losses.check_criterion(criterion, loss_reduction, is_ghost)
    bare, ranks = models.unwrapped(model, ranks)
    groups = models.parameter_groups(bare, params)
    trained = [p for group in groups for _, p in group["params"] if p.requires_grad]
    bound = Bound(max_grad_norm, len(trained) if clipping == "per_layer" else None)
    models.check(bare, is_ghost, wrap_model)
    records, batch_size = loaders.sizes(loader)
    epoch = max(1, round(records / batch_size))
    plan = plans.plan(
        records=records,
        batch_size=batch_size,
        steps=checks.count("epochs", epochs) * epoch,
        delta=delta,
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        noise=noise,
        ranks=ranks,
    )
    key = opt.recipe.options.key if key is None else key
    inner = CompiledOptimizer(opt._remake(privacy=plan, key=key), groups)

    # Nothing is refused from here on, so a refusal leaves the model as it was.
    models.share(model, bare, ranks)
    hooks = models.hooked(model, grad_sample_mode, loss_reduction, batch_first, wrap_model)
    watch = Watch(bare, hooks, is_ghost, loss_reduction)
    divisor = batch_size if loss_reduction == "mean" else 1
    clipper = (ghost.Ghost if is_ghost else PerRecord)(watch, trained, bound, divisor)
    batches = loaders.Batches(required(inner._ledger, "make_private"), loader, epoch)
    private, loader = PrivateOptimizer(inner, clipper, batches), loaders.rebuilt(loader, batches)
    if isinstance(clipper, ghost.Ghost):
        criterion = criterion or nn.CrossEntropyLoss(reduction=loss_reduction)
        return hooks, private, ghost.Criterion(clipper, criterion, loss_reduction), loader
    return hooks, private, loader


def _check_options(unknown: dict[str, Any], mode: str, clipping: str, reduction: str) -> None:
    for name in sorted(unknown.keys() & {*MARK_OPTIONS, *OPTION_DEFAULTS, "lr"} - {"privacy"}):
        raise ConfigurationError(f"make_private takes no {name}=. Give it to the rule.")
    if unknown:
        raise ConfigurationError(
            f"make_private takes no {min(unknown)}=. Its plan does the sampling and makes the "
            "noise, always in secret, from epsilon= or noise_multiplier=, delta= and epochs=."
        )
    for name, value, known in (
        ("grad_sample_mode", mode, ("hooks", "functorch", "ghost")),
        ("clipping", clipping, ("flat",) if mode == "ghost" else ("flat", "per_layer")),
        ("loss_reduction", reduction, ("mean", "sum")),
    ):
        if value not in known:
            raise ConfigurationError(
                f"{name} must be {' or '.join(map(repr, known))}"
                f"{' with ghost clipping' * (name == 'clipping' and mode == 'ghost')}; got "
                f"{value!r}, whose privacy the plan does not cover."
            )
