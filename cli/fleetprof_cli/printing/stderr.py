"""Says on stderr how a long step is going: on one line of a terminal, and seldom in a log."""

import contextlib
import os
import sys
import time
from typing import Self

import click

from fleetprof.base.escaping import printable

_REDRAW_S = 0.1
_LOG_EVERY_S = 10.0
_ERASE = "\r\x1b[K"


class StderrProgress:
    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._due_s = 0.0 if self._is_live else time.monotonic() + _LOG_EVERY_S
        self._is_drawn = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._erase()

    def update(self, text: str) -> None:
        if (now_s := time.monotonic()) < self._due_s:
            return
        self._due_s = now_s + (_REDRAW_S if self._is_live else _LOG_EVERY_S)
        if self._is_live:
            # A line that wraps can't be erased.
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            _write(_ERASE + printable(text)[: width - 1])
            self._is_drawn = True
        else:
            self.say(text)

    def say(self, text: str) -> None:
        self._erase()
        _write(f"{printable(text)}\n")

    def _erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            _write(_ERASE)


def warn(notice: str) -> None:
    click.echo(f"fleetprof: {printable(notice)}", err=True)


def _write(text: str) -> None:
    # A terminal that has hung up must not get in the way of the clean-up.
    with contextlib.suppress(OSError):
        sys.stderr.write(text)
        sys.stderr.flush()
