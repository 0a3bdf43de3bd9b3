"""Holding signals back while a step writes, so that Ctrl-C finds a whole step or none."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost
import signal
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGHUP")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class Uninterrupted:
    """Python's handlers of the signals that arrive in this context run when it ends.

    That covers a job scheduler's warning too, whose handler often saves a checkpoint.
    """

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._arrived: list[tuple[int, Any]] = []
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._hold)
        except ValueError:  # not the main thread, which is the only one that handlers run on
            self._handlers = {}
        except BaseException:
            self.__exit__()
            raise

    def _hold(self, number: int, frame: Any) -> None:
        self._arrived.append((number, frame))

    def __exit__(self, *_: Any) -> None:
        for number, handler in reversed(self._handlers.items()):
            _signal.signal(number, handler)
        while self._arrived:
            number, frame = self._arrived.pop(0)
            self._handlers[number](number, frame)
