"""What the window must remember beyond its files' names."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path

from fleetprof.private_files import write_privately
from fleetprof.profiles.model import ProfileKind
from fleetprof_agent.window.clock import Setting

VERSION = 1

logger = logging.getLogger(__name__)


@dataclass
class Notes:
    clock: Setting | None = None
    sampling: dict[tuple[str, ProfileKind], int] = field(default_factory=dict)
    """The policies with an interval open, and since when. A clean stop leaves none."""
    forgotten: dict[str, int] = field(default_factory=dict)
    """By namespace: until when even the record of what was evicted had to go."""

    def encoded(self) -> bytes:
        sampling = [(*key, since_ns) for key, since_ns in self.sampling.items()]
        fields = {"clock": self.clock, "sampling": sampling, "forgotten": self.forgotten}
        return json.dumps({"version": VERSION, **fields}).encode()


class NotesFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved = b""

    def load(self) -> Notes:
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["version"] != VERSION:
                raise ValueError(f"its version is {stored['version']}, not {VERSION}")
            boot, origin_ns, skew_ns = stored["clock"]
            return Notes(
                Setting(str(boot), _time(origin_ns), _time(skew_ns)),
                {
                    (str(name), ProfileKind(kind)): _time(ns)
                    for name, kind, ns in stored["sampling"]
                },
                {name: _time(ns) for name, ns in stored["forgotten"].items()},
            )
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            fields = {"path": self._path, "error": repr(error)}
            logger.error("the window's notes are unreadable; starting new ones", extra=fields)
        return Notes()

    def save(self, notes: Notes) -> None:
        """If they have changed. Raises OSError."""
        if (content := notes.encoded()) != self._saved:
            write_privately(self._path, content)
            self._saved = content


def _time(value: object) -> int:
    if type(value) is not int or abs(value) >= 1 << 62:
        raise ValueError("a time is out of range")
    return value
