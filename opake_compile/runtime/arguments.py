"""All that the host tells one device's kernels in a step: addresses, scalars and keys."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from opake_compile.backends import table


class Arguments:
    """A vector of 64-bit words, which goes up in one transfer.

    Attributes:
        host: What the runtime writes.
        tensor: What the kernels read. On a CPU it is the same memory.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._words = device, 0
        self.host: np.ndarray
        self.tensor: Tensor
        self._source: Tensor | None = None

    def reserve(self, words: int) -> int:
        """Set some words aside, and give the place of the first."""
        self._words += words
        return self._words - words

    def allocate(self, on_device: bool) -> None:
        """Make the vector, once everything has been reserved."""
        self.host = np.zeros(self._words, np.int64)
        if on_device:
            self.tensor = torch.from_numpy(self.host)
        if on_device and self.device.type != "cpu":
            self._source = self.tensor
            self.tensor = torch.empty_like(self._source, device=self.device)

    def address(self, word: int) -> int:
        """Where a kernel finds a word."""
        return self.tensor.data_ptr() + 8 * word

    def upload(self) -> None:
        """Bring the device's copy up to date."""
        if self._source is not None:
            table.upload(self._source, self.tensor)
