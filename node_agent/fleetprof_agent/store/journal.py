"""The coverage record's file.

Changes are written into blanks at its end, which already have their blocks. So a full disk, the
very thing that must be recorded, does not stand in the way. When the blanks run short, the file is
replaced with one that has only what still holds.
"""

import logging
import os
from pathlib import Path

from fleetprof.api.protocol import GapReason
from fleetprof.coverage.record import NewerRecordError, Record
from fleetprof.errors import BadInputError
from fleetprof.private_files import write_privately
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.state_files import reason_of, set_aside

_BLANK_BYTES, _RESERVE_BYTES = 16 << 10, 8 << 10
_MAX_UNSAVED_BYTES = 1 << 20
_FOR_WRITING = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK

logger = logging.getLogger(__name__)


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self.record = path, Record()
        self.problems: list[Problem] = []
        self.breaks_off = False
        """As it was found."""
        self._unsaved = bytearray()
        self._used_bytes = self._size_bytes = 0
        """Both are zero while the file is not one to add to."""
        self._load()
        self.record.on_change = self._note

    @property
    def wants_renewal(self) -> bool:
        return self._size_bytes - self._used_bytes < _RESERVE_BYTES or not self._path.exists()

    def append(self) -> None:
        """Raises OSError. What there is no place for waits for `renew`."""
        if not self._unsaved or not self._size_bytes:
            return
        try:
            # Not kept open, which would stand in the way of remounting the disk.
            fd = os.open(self._path, _FOR_WRITING)
        except FileNotFoundError:
            self._used_bytes = self._size_bytes = 0
            return
        try:
            written = os.pwrite(fd, self._unsaved, self._used_bytes)
        finally:
            os.close(fd)
        self._used_bytes += written
        del self._unsaved[:written]

    def renew(self) -> None:
        """Raises OSError."""
        content = b"".join(self.record.lines())
        padded = content + b" " * max(_BLANK_BYTES, len(content) // 2)
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            write_privately(self._path, padded)
        except OSError as error:
            is_full = reason_of(error) is GapReason.DISK_FULL
            if not is_full or len(content) + _RESERVE_BYTES > self._size_bytes:
                raise
            self._overwrite(padded := content.ljust(self._size_bytes))
        self._used_bytes, self._size_bytes = len(content), len(padded)
        self._unsaved.clear()

    def _overwrite(self, content: bytes) -> None:
        """Its first byte comes last, so that a file that is half done is taken for none."""
        self._used_bytes = self._size_bytes = 0
        with open(os.open(self._path, _FOR_WRITING), "wb") as file:
            file.write(b" " + content[1:])
            file.seek(0)
            file.write(content[:1])

    def _note(self, line: bytes) -> None:
        if len(self._unsaved) > _MAX_UNSAVED_BYTES:
            self._used_bytes = self._size_bytes = 0
        if self._size_bytes:
            self._unsaved += line

    def _load(self) -> None:
        try:
            content = self._path.read_bytes()
            sound_bytes = self.record.read(content)
        except FileNotFoundError:
            return
        except NewerRecordError as error:
            self.problems.append(set_aside(self._path, error.version))
            return
        except (OSError, BadInputError) as error:
            fields = {"path": self._path, "error": str(error)}
            logger.error("the coverage record is unreadable; starting a new one", extra=fields)
            return
        if content[sound_bytes:].strip():
            logger.warning("the coverage record breaks off", extra={"path": self._path})
            self.breaks_off = True
        else:
            self._used_bytes, self._size_bytes = sound_bytes, len(content)
