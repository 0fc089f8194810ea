"""How the library tells its caller what it is doing. It prints nothing itself."""

from collections.abc import Callable
from typing import Protocol

Warn = Callable[[str], None]
"""Hears what the user should know, though the work goes on."""


class Progress(Protocol):
    def update(self, text: str) -> None:
        """What holds for now. It may be skipped."""

    def say(self, text: str) -> None:
        """A line that stays."""
