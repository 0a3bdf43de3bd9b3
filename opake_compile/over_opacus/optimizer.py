"""The optimizer that `make_private` gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from opacus.optimizers import DPOptimizer
from torch import Tensor

from opake_compile.errors import ConfigurationError
from opake_compile.fronts import private
from opake_compile.fronts.in_place import CompiledOptimizer
from opake_compile.over_opacus.clipper import Clipped, Clipper
from opake_compile.over_opacus.loaders import Batches
from opake_compile.privacy.plans import Plan


class PrivateOptimizer(DPOptimizer):  # type: ignore[misc]
    """Sums clipped gradients over a batch's parts and the ranks, and takes the private step.

    It is a `DPOptimizer` for the sake of Opacus's tools, but has none of its noise or accounting.
    """

    def __init__(self, inner: CompiledOptimizer, clipper: Clipper, batches: Batches) -> None:
        self.original_optimizer, self.step_hook = inner, None
        self.train, self.eval = inner.train, inner.eval
        self.epsilon, self.diagnostics = inner.epsilon, inner.diagnostics
        self.loss_reduction = clipper.watch.reduction
        self._clipper, self._batches = clipper, batches
        self._partial: Clipped | None = None
        self._settings: list[Any] = []
        batches.on_restart = self._restart
        private.catch_grad_scaler(self)
        self._restart()

    def __getstate__(self) -> NoReturn:
        raise ConfigurationError(
            "make_private's optimizer is tied to its model and loader, and cannot be copied or "
            "pickled. Save its state_dict()."
        )

    @property
    def plan(self) -> Plan:
        """The run's plan. `print` it for the guarantee."""
        return self._batches.ledger.plan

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
        return self._clipper.bound.total

    @max_grad_norm.setter
    def max_grad_norm(self, value: object) -> None:
        self._clipper.bound.set(value)

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Say whether more of a batch follows its next part. `BatchMemoryManager` calls this."""
        self._batches.split(do_skip)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the last backward pass. A step has done so already."""
        self._clipper.zero_grad()

    def _restart(self) -> None:
        self._partial = None
        self._clipper.clear()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take in the last backward pass, and update the parameters if the batch is whole."""
        private.refuse_grad_scaler(self)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        batches, watch = self._batches, self._clipper.watch
        try:
            batches.ledger.check_step(batches.ledger.steps)
            records = batches.in_hand()
            watch.check_trained()
            with torch.no_grad(), watch.without_autocast():
                whole = self._with_earlier_parts(self._clipper.take())
            is_last = not (batches.skips and batches.skips[0])
            if whole.rows != max(records, 1) if is_last else whole.rows >= records:
                raise ConfigurationError(
                    "The trained layers saw more or fewer rows than the batch has records. Each "
                    "must see one row for each record of the loader's batch: flatten no tokens "
                    "into rows, drop or repeat no records, and check batch_first."
                )
            watch.batch.check_loss()
            del batches.skips[:1]
            if is_last:
                self._step(whole if records else whole._replace(sums=[None] * len(whole.sums)))
            else:
                self._partial, self._settings = whole, self._read_settings(whole)
        finally:
            self._clipper.clear()
        if is_last and self.step_hook is not None:
            self.step_hook(self)
        return loss

    def _with_earlier_parts(self, part: Clipped) -> Clipped:
        earlier, self._partial = self._partial, None
        if earlier is None:
            return part
        if self._settings != self._read_settings(part):
            raise ConfigurationError(
                "A setting changed between two parts of one batch. A scheduler that "
                "steps with each physical batch counts them, and would publish the batches' "
                "secret sizes. Step it once an epoch, or give the rule lr= as a function of the "
                "step."
            )
        sums = [
            b if a is None else a if b is None else a.add_(b)
            for a, b in zip(earlier.sums, part.sums, strict=True)
        ]
        return Clipped(sums, earlier.rows + part.rows, part.bound)

    def _read_settings(self, part: Clipped) -> list[Any]:
        values = [v for group in self.param_groups for k, v in group.items() if k != "params"]
        return [part.bound, *(v.tolist() if isinstance(v, Tensor) else v for v in values)]

    def _step(self, whole: Clipped) -> None:
        clipper, sums = self._clipper, whole.sums
        if self.plan.ranks is not None:
            pairs = zip(clipper.params, sums, strict=True)
            sums = [(torch.zeros_like(p) if s is None else s).contiguous() for p, s in pairs]
            for work in [dist.all_reduce(s, group=self.plan.ranks, async_op=True) for s in sums]:
                work.wait()  # type: ignore[union-attr]
        clipper.zero_grad()
        for param, total in zip(clipper.params, sums, strict=True):
            param.grad = total
        self._batches.ledger.hand_over()
        self.original_optimizer.step(max_norm=whole.max_norm / clipper.divisor)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigurationError(
            "make_private's optimizer takes its whole step in step(), over the parameters that it "
            "was made with."
        )

    pre_step = clip_and_accumulate = add_noise = scale_grad = add_param_group = _refuse
