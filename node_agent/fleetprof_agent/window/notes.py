"""What the window must remember beyond its files' names."""

import contextlib
import errno
import json
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

from fleetprof.private_files import write_privately
from fleetprof.profiles.model import ProfileKind
from fleetprof_agent.window.clock import Setting

VERSION = 1
_BLOCK_BYTES = 4096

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
            try:
                write_privately(self._path, content)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._overwrite(content):
                    raise
            self._saved = content

    def _overwrite(self, content: bytes) -> bool:
        """The file's own block needs no room. Or a kill on a full disk would pass for a pause."""
        with contextlib.suppress(OSError):
            fd = os.open(self._path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(fd, "wb", buffering=0) as file:
                # One write within one block is never left half done.
                padded = content.ljust(os.fstat(fd).st_size)
                return len(padded) <= _BLOCK_BYTES and file.write(padded) == len(padded)
        return False


def _time(value: object) -> int:
    if type(value) is not int or abs(value) >= 1 << 62:
        raise ValueError("a time is out of range")
    return value
