"""Keeps a failure that recurs, or that anyone can cause, from filling the log."""

import logging
import time
from collections import Counter

from fleetprof.daemon.bucket import Buckets

LINES_PER_S, LINES_AT_ONCE = 0.2, 20


class FailureLog:
    """For work that is retried. A failure is logged again only when its cause has changed."""

    def __init__(self, logger: logging.Logger, message: str, level: int = logging.WARNING) -> None:
        self._logger, self._message, self._level = logger, message, level
        self.cause: str | None = None

    def add(self, error: object, **fields: object) -> None:
        if str(error) != self.cause:
            self.cause = str(error)
            self._logger.log(self._level, self._message, extra=fields | {"error": self.cause})

    def clear(self) -> None:
        self.cause = None


class RationedLog:
    """Each reason has its own rate of lines, so a flood of one doesn't hide another."""

    def __init__(self, logger: logging.Logger, message: str) -> None:
        self._logger, self._message = logger, message
        self._lines = Buckets(LINES_PER_S, LINES_AT_ONCE)
        self._unlogged: Counter[str] = Counter()

    def add(self, level: int, reason: str, fields: dict[str, object]) -> None:
        if not self._lines[reason].take(time.monotonic()):
            self._unlogged[reason] += 1
            return
        if unlogged := self._unlogged.pop(reason, 0):
            fields = fields | {"unlogged": unlogged}
        self._logger.log(level, self._message, extra=fields)
