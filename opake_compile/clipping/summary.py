"""What a report says of the clipping. People share reports, so nothing here depends on a record."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ParameterSummary:
    """How one parameter's part of a record's norm is found.

    Attributes:
        terms: What its gradient is a sum of, such as ("product", "lookup").
        norm: Such as "Gram", "dense", or "Gram up to 384 rows, else dense".
    """

    name: str
    terms: tuple[str, ...]
    norm: str


@dataclass(frozen=True)
class ClippingSummary:
    """How each record's gradient is clipped.

    Attributes:
        route: "captured", "by the definition" or "not traced yet".
        reason: For "by the definition", the user's line that could not be captured. Else "".
    """

    route: str
    reason: str
    bound: str
    physical_batch: str
    memory: str
    parameters: tuple[ParameterSummary, ...]
