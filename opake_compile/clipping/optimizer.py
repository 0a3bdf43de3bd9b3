"""The optimizer that `make_private` gives."""

from __future__ import annotations

import operator
from math import nan
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist
from torch import Tensor, nn

from opake_compile import _torch
from opake_compile.clipping import loader, models, summary
from opake_compile.clipping.sums import Bound, Sums, wide_dtype
from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.frontend import gradients, private
from opake_compile.frontend.functional import Transformation
from opake_compile.inplace.groups import TRAINING
from opake_compile.inplace.optimizer import CompiledOptimizer
from opake_compile.privacy.ledger import Ledger
from opake_compile.privacy.plans import Plan

if TYPE_CHECKING:
    from opake_compile.clipping.clipper import Clipper

NEW_LOOP = """

    def loss(model, batch):  # it is given a batch of one record
        x, y = batch
        return F.cross_entropy(model(x), y)

    model, optimizer, loader = oc.make_private(model, rule, loader, loss=loss, ...)
    for batch in loader:
        optimizer.step(batch)  # with no zero_grad() or backward()
"""


class PrivateOptimizer(CompiledOptimizer):
    """Clips each record's gradient, sums over the records and ranks, and takes the private step."""

    def __init__(
        self,
        opt: Transformation,
        groups: Any,
        model: nn.Module,
        params: dict[str, Tensor],
        clipper: Clipper,
        bound: Bound,
        data: loader.Records,
    ) -> None:
        super().__init__(opt, groups)
        self._module, self._trained, self._clipper, self._bound = model, params, clipper, bound
        self._in_model_order = list(models.trained_parameters(model).values())
        self._data = data
        self._sums: Sums | None = None
        self._run: Ledger = private.required(self._ledger, "make_private")

    def __getstate__(self) -> NoReturn:
        raise ConfigurationError(
            "make_private's optimizer is tied to its model and loader, and cannot be copied or "
            "pickled. Save its state_dict()."
        )

    @property
    def plan(self) -> Plan:
        """The run's plan. `print` it for the guarantee."""
        return self._run.plan

    @property
    def expected_batch_size(self) -> int:
        """The expected size of a batch, over all ranks."""
        return self.plan.batch_size

    @property
    def noise_multiplier(self) -> float:
        """The plan's multiplier."""
        return self.plan.noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        raise ConfigurationError(
            f"The plan fixes noise_multiplier at {self.noise_multiplier:.4g}, and its ε would not "
            "hold for another. Schedule max_grad_norm or lr."
        )

    @property
    def max_grad_norm(self) -> float:
        """The bound on one record's gradient. Setting it moves the clip and the noise together."""
        return self._bound.total

    @max_grad_norm.setter
    def max_grad_norm(self, value: object) -> None:
        self._bound = self._bound.changed_to(value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused once the optimizer is made."""
        if self._is_made:
            raise ConfigurationError(
                f"make_private's optimizer takes no new group. {private.ONE_SET}"
            )
        super().add_param_group(param_group)

    def batches(self) -> NoReturn:
        """Refused, since the loader has the batches."""
        raise ConfigurationError("Take the batches from the loader that make_private gave.")

    @_torch.outside_torch_compile
    def step(self, batch: Any = None, **others: Any) -> Tensor:  # type: ignore[override]
        """Take a private step on the loader's next batch.

        Gives the mean of this rank's finite losses, or 0 for an empty batch. That is not private.
        """
        private.refuse_grad_scaler(self)
        if others or not isinstance(batch, loader.Batch):
            raise InputTypeError(
                "step takes a batch from make_private's loader, and runs the loss and its backward "
                f"pass itself:{NEW_LOOP}"
            )
        sums, failure, losses = self._sums_for_step(), None, None
        try:
            self._check(batch)
            seed, size = loader.own_seed(self._run, batch._step, "loss"), self.plan.batch_size
            losses = self._clipper.sum(
                self._module, self._trained, batch._groups, sums, self._bound, size, seed
            )
        except BaseException as error:
            if self.plan.ranks is None:
                raise
            failure = error
        for param in self._in_model_order:
            param.grad = None
        if self.plan.ranks is not None:
            self._meet(sums, failure)
        assert losses is not None
        self._run.hand_over()
        grads = dict(zip(self._trained, sums.totals, strict=True))
        sensitivity = private.Sensitivity(self._run, self._bound.total / size, is_ours=True)
        self._step(gradients.Streams(grads, None, None), sensitivity)
        return losses.nan_to_num(nan, nan, nan).nanmean() if len(losses) else losses.sum()

    def _sums_for_step(self) -> Sums:
        """They are kept, as `.grad` would be, since touching new memory is slow."""
        params = list(self._trained.values())
        if self._sums is None or self._sums.kinds != [
            (p.shape, wide_dtype(p), p.device) for p in params
        ]:
            self._sums = Sums(params)
        return self._sums

    def _check(self, batch: loader.Batch) -> None:
        due = self._run.steps
        self._run.check_step(due)
        if not self.param_groups[0][TRAINING]:
            raise ConfigurationError("The model holds its averaged weights. Call train() first.")
        if batch._ticket != loader.ticket(self._run, batch._step):
            raise ConfigurationError(
                "This batch is of another optimizer's loader, or from before a checkpoint was "
                "loaded. Iterate afresh over this optimizer's loader."
            )
        if batch._step < due:
            raise ConfigurationError(
                f"This batch was stepped already, as step {batch._step}. A second step on it would "
                "spend more than the plan's ε. Take the loader's next one."
            )
        if batch._step > due:
            raise ConfigurationError(
                f"The batch of step {due} was drawn and never stepped. Each batch takes one step, "
                "an empty one too. A new iterator over the loader goes on from there."
            )
        now = [param for param in self._module.parameters() if param.requires_grad]
        before = self._in_model_order
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            names = {p: n for n, p in (*self._trained.items(), *self._module.named_parameters())}
            changed = min((names[param] for param in set(now) ^ set(before)), default=names[now[0]])
            raise ConfigurationError(
                f"{changed!r} was frozen, unfrozen or replaced since. {private.ONE_SET}"
            )

    def _meet(self, sums: Sums, failure: BaseException | None) -> None:
        """Add up the ranks' sums, or raise on all of them if one has failed."""
        sums.buffers[0][-1] = float(failure is not None)
        for buffer in sums.buffers:
            dist.all_reduce(buffer, group=self.plan.ranks)
        if failure is not None:
            raise failure
        if sums.buffers[0][-1]:
            raise RuntimeError(
                "The step failed on another rank, which has the cause. Nothing was changed."
            )

    def clipping_summary(self) -> summary.ClippingSummary:
        """What `oc.explain` says of the clipping."""
        clipper, sums = self._clipper, self._sums_for_step()
        if not clipper.programs and clipper.failure is None:
            record = self._data.fetch([0], 0)
            clipper.sum(self._module, self._trained, record, sums, self._bound, 1, 0)
        return clipper.summary(self._trained, self._bound)
