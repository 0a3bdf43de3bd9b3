"""The plan's batches as a `DataLoader`. All logic is in the sampler, which wrappers keep."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.privacy.ledger import Ledger

_KEPT = (
    "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context generator "
    "prefetch_factor persistent_workers"
)


def sizes(loader: DataLoader[Any]) -> tuple[int, int]:
    """The number of records and the batch size, if the plan's sampling can stand for its own."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise InputTypeError(
            f"make_private takes a plain torch DataLoader; got a {type(loader).__name__}."
        )
    data, sampler = loader.dataset, loader.sampler
    if isinstance(data, IterableDataset) or not isinstance(data, Sized):
        raise ConfigurationError("Sampling needs a data set with a length and an index.")
    if isinstance(sampler, DistributedSampler):
        raise ConfigurationError(
            "The plan splits each batch among the ranks. Drop the DistributedSampler, and give "
            "every rank the whole data set and the batch_size of all ranks together."
        )
    is_plain = type(sampler) in (SequentialSampler, RandomSampler) and loader.batch_size
    if not is_plain or getattr(sampler, "replacement", False) or len(sampler) != len(data):  # type: ignore[arg-type]
        found = type(sampler if loader.batch_size else loader.batch_sampler or sampler).__name__
        raise ConfigurationError(
            f"The plan draws from the whole data set, and would drop the loader's {found}. Give "
            "it only batch_size=. To train on a part, use torch.utils.data.Subset."
        )
    return len(data), int(loader.batch_size or 0)


def rebuilt(loader: DataLoader[Any], batches: Batches) -> DataLoader[Any]:
    """A loader like this one, over the plan's batches."""
    settings = {name: getattr(loader, name) for name in _KEPT.split()}
    return DataLoader(loader.dataset, batch_sampler=batches, **settings)


class Batches(UniformWithReplacementSampler):  # type: ignore[misc]
    """Gives what is left of an epoch, and knows which batch the training loop is holding.

    Its base class only lets `BatchMemoryManager` estimate its length.

    Attributes:
        skips: For each physical batch that was fetched, whether more of its batch follow.
    """

    def __init__(self, ledger: Ledger, loader: DataLoader[Any], epoch: int) -> None:
        plan, group = ledger.plan, ledger.plan.ranks
        self.num_samples = plan.records
        self.sample_rate = plan.batch_size / plan.records / (group.size() if group else 1)
        self.ledger, self.epoch, self.skips = ledger, epoch, list[bool]()
        self.on_restart = lambda: None
        # A loader asks for this many batches at its start, and for one more as it hands one out.
        self._ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self._reader: _Reader | None = None

    def __len__(self) -> int:
        return self.epoch

    def __iter__(self) -> _Reader:
        self.skips.clear()
        self.on_restart()
        self._reader = _Reader(self.ledger, self.epoch)
        return self._reader

    def split(self, has_more: bool) -> None:
        """Note that a physical batch was fetched."""
        self.skips.append(has_more)
        if self._reader is not None:
            self._reader.is_split = True

    def in_hand(self) -> int:
        """The number of records in the next step's batch, if that is the one being stepped."""
        reader, step, due = self._reader, self.ledger.steps, self._ahead + 1
        asked = 0 if reader is None else reader.asked - step
        if reader is not None and reader.is_split:  # then the loader counts physical batches
            is_spent = reader.asked > reader.end
            asked = due if is_spent and 0 < len(self.skips) < due else len(self.skips)
        if asked > due:
            raise ConfigurationError(
                f"A batch was drawn and never stepped, so step {step} does not have its own. Each "
                "batch takes one step before the next is drawn. A new iterator goes on from there."
            )
        if reader is None or asked < due or step not in reader.sizes:
            raise ConfigurationError(
                f"Step {step} has no batch: each step must use a new one from make_private's "
                "loader. A batch that is stepped twice would spend more than the plan's ε."
            )
        self.ledger.check_reader(reader.token)
        return reader.sizes[step]


class _Reader:
    def __init__(self, ledger: Ledger, epoch: int) -> None:
        self.ledger, self.token, self.asked = ledger, ledger.new_reader(), ledger.steps
        self.end = min(ledger.plan.steps, (ledger.steps // epoch + 1) * epoch)
        self.sizes: dict[int, int] = {}
        self.is_split = False

    def __iter__(self) -> _Reader:
        return self

    def __next__(self) -> list[int]:
        self.ledger.check_reader(self.token)
        step, self.asked = self.asked, self.asked + 1
        if step >= self.end:
            raise StopIteration
        indices = self.ledger.batch(step).tolist()
        self.sizes[step] = len(indices)
        return indices or [0]  # many models fail on no rows; the step counts this one as zero
