"""window.json: the window's clock. Agents without the coverage record also noted losses here."""

import json
import logging
from pathlib import Path
from typing import NamedTuple

from fleetprof.private_files import write_privately
from fleetprof.profiles.model import ProfileKind
from fleetprof_agent.store.clock import Setting
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.state_files import set_aside

VERSION = 1

logger = logging.getLogger(__name__)


class Notes(NamedTuple):
    clock: Setting | None = None
    sampling: tuple[tuple[str, ProfileKind, int], ...] = ()
    """The policies that had an interval open, and since when."""
    forgotten: tuple[tuple[str, int], ...] = ()
    """By namespace: until when even the record of what was evicted had to go."""
    is_without_record: bool = False
    """The agent that wrote them kept no coverage record."""


class NotesFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved: Setting | None = None
        self.problems: list[Problem] = []

    def load(self) -> Notes:
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["version"] > VERSION:
                self.problems.append(set_aside(self._path, int(stored["version"])))
                return Notes()
            boot, origin_ns, skew_ns = stored["clock"]
            return Notes(
                Setting(str(boot), _time(origin_ns), _time(skew_ns)),
                tuple((str(p), ProfileKind(kind), _time(ns)) for p, kind, ns in stored["sampling"]),
                tuple((name, _time(ns)) for name, ns in stored["forgotten"].items()),
                not stored.get("hasRecord"),
            )
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            fields = {"path": self._path, "error": repr(error)}
            logger.error("the window's notes are unreadable; starting new ones", extra=fields)
        return Notes()

    def save(self, clock: Setting) -> None:
        """If it has changed, or is gone. Raises OSError."""
        if clock != self._saved or not self._path.exists():
            notes = {"version": VERSION, "clock": clock, "sampling": [], "forgotten": {}}
            write_privately(self._path, json.dumps(notes | {"hasRecord": True}).encode())
            self._saved = clock


def _time(value: object) -> int:
    if type(value) is not int or abs(value) >= 1 << 62:
        raise ValueError("a time is out of range")
    return value
