"""Lines of the user's code, for errors and reports."""

from __future__ import annotations

import inspect
import linecache
from types import FrameType
from typing import NamedTuple

from opake_compile.errors import RuleError


class Line(NamedTuple):
    """A place in a source file."""

    file: str
    number: int

    @property
    def text(self) -> str:
        """The code at this place."""
        return linecache.getline(self.file, self.number).strip()


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs a rule or a helper of one. The built-in rules count as users' code."""
    package, _, rest = str(frame.f_globals.get("__name__")).partition(".")
    if package == "opake_compile":
        return rest.startswith("optimizers")
    return package not in ("torch", "contextlib")


def users_frame() -> FrameType:
    """The innermost frame of the user's code."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and not is_users(frame):
        frame = frame.f_back
    return frame


def line_of(frame: FrameType) -> Line:
    """The line that a frame is running."""
    return Line(frame.f_code.co_filename, frame.f_lineno)


def rule_error(message: str, line: Line | None = None) -> RuleError:
    """An error that quotes `line`, or the line of the user's code that is running."""
    line = line or line_of(users_frame())
    return RuleError(f'{message}\n  File "{line.file}", line {line.number}\n    {line.text}')
