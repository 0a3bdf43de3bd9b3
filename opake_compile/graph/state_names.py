"""The names that state is stored under. Nothing else builds such a name or takes one apart."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

CODES = ("signed", "square", "excess")
SCALES = "scales"
STEP = "step"
TRAIN_PARAM = "train_param"
"""The parameter's own value, while `eval` has put an average in its place."""
SKIPPED = "opake_skipped"
"""The count of the steps that `skip_nonfinite` has skipped."""

_VARIANCE = "_phi"
_STORED = re.compile(rf"(.*?)(?::({'|'.join([*CODES, SCALES])}))?(?:@(\d+))?", re.DOTALL)


class StateName(NamedTuple):
    """`str` of it is `NAME`, `NAME:PART`, and either with `@RANK`.

    Attributes:
        name: The rule's name for the state, behind the names of any bases that it lies in.
        part: One of `CODES`, or `SCALES`, if it is stored as those two and not as floats.
        rank: The process whose own it is. A distributed checkpoint would else keep one for all.
    """

    name: str
    part: str = ""
    rank: int | None = None

    def __str__(self) -> str:
        part = f":{self.part}" if self.part else ""
        return self.name + part + ("" if self.rank is None else f"@{self.rank}")

    @property
    def innermost(self) -> str:
        """The name without those of the bases."""
        return self.name.rpartition(".")[2]

    @property
    def variance(self) -> StateName:
        """The noise's variance in this second moment."""
        return StateName(self.name + _VARIANCE, "", self.rank)

    @property
    def is_variance(self) -> bool:
        """Whether it is named as such a variance is."""
        return self.name.endswith(_VARIANCE)


@functools.lru_cache(4096)
def parse(stored: str) -> StateName:
    """The inverse of `str`."""
    match = _STORED.fullmatch(stored)
    assert match is not None
    return StateName(match[1], match[2] or "", None if match[3] is None else int(match[3]))


def variance_of(moment: str) -> str:
    """The stored name of a second moment's noise variance."""
    return str(StateName(moment).variance)


def in_base(base: str) -> str:
    """What the names of a base's state begin with."""
    return f"{base}."


def has_codes(names: Iterable[object]) -> bool:
    """Whether any of these is the name of codes or of their scales."""
    return any(type(name) is str and parse(name).part for name in names)
