"""The coverage record's file, and the bound on its size.

Changes are written into blanks at its end, which already have their blocks. So a full disk, the
very thing that must be recorded, does not stand in the way. When the blanks run short, the file is
replaced with one that has only what still holds.

Past its bound, the namespace with the most entries loses its oldest, and the cluster's policies
count as one. What is forgotten reads as a loss, never as a pause.
"""

import logging
import os
from collections import Counter
from pathlib import Path

from fleetprof.api.protocol import GapReason
from fleetprof.base.private_files import write_privately
from fleetprof.coverage.gaps import RECORD_FULL
from fleetprof.coverage.record import (
    ANYONE,
    NODE,
    SOMETHING,
    NewerRecordError,
    Record,
    Topic,
    namespace_of,
)
from fleetprof.coverage.timeline import OPEN
from fleetprof.errors import BadInputError
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.state_files import reason_of, set_aside

MAX_WEIGHT = 2 << 20
"""About the bytes that it takes on the disk."""
_LINE_WEIGHT, _LONG_HISTORY, _MAX_HOLDERS = 64, 64, 512
_BLANK_BYTES, _RESERVE_BYTES = 16 << 10, 8 << 10
_MAX_UNSAVED_BYTES = 1 << 20
_FOR_WRITING = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK

logger = logging.getLogger(__name__)


class CoverageFile:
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


def bound(record: Record) -> None:
    weights = {owner: _weight(record, owner) for owner in record.owners}
    held = Counter[str]()
    for owner, weight in weights.items():
        held[namespace_of(owner)] += weight
    excess = held.total() - MAX_WEIGHT
    while excess > 0 and held:
        [(namespace, before)] = held.most_common(1)
        own = [each for each in record.owners if namespace_of(each) == namespace]
        longest = max(own, key=lambda each: _length(record, each))
        if _length(record, longest) > _LONG_HISTORY:
            _forget_older_half(record, longest)
        else:
            _forget_removed(record, namespace, own)
        held[namespace] = sum(_weight(record, each) for each in own)
        excess -= before - held[namespace]
        if held[namespace] >= before:
            del held[namespace]
    holders = [each for each in record.owners if each.endswith("_")]
    for holder in holders[:-_MAX_HOLDERS]:
        _forget(record, NODE, [holder])


def _weight(record: Record, owner: str) -> int:
    entries = (each for one in record.owners.get(owner, {}).values() for each in one.entries)
    return sum(_LINE_WEIGHT + len(owner) + sum(map(len, each.value)) for each in entries)


def _length(record: Record, owner: str) -> int:
    return sum(len(each.entries) for each in record.owners[owner].values())


def _end_ns(record: Record, owner: str) -> int:
    ends_ns = (each.entries[-1].end_ns for each in record.owners[owner].values() if each.entries)
    return max(ends_ns, default=0)


def _forget_older_half(record: Record, owner: str) -> None:
    timelines = record.owners[owner]
    starts_ns = sorted(entry.start_ns for each in timelines.values() for entry in each.entries)
    span = starts_ns[0], starts_ns[len(starts_ns) // 2]
    for topic, timeline in list(timelines.items()):
        if topic == Topic.AGENT or topic in tuple(ProfileKind):
            record.set(owner, topic, *span, RECORD_FULL)
        elif topic in (Topic.TARGETS, Topic.UNKNOWN_PODS):
            if any(value for _, _, value in timeline.parts(*span)):
                record.set(owner, topic, *span, (SOMETHING, ANYONE))
        elif topic == Topic.UID and len(timeline.entries) > 2:
            record.set(owner, topic, span[0], timeline.entries[-2].start_ns, ("",))


def _forget_removed(record: Record, namespace: str, owners: list[str]) -> None:
    holder = f"{namespace}_"
    policies = [each for each in owners if each not in (NODE, holder)]
    removed = sorted((_end_ns(record, each), each) for each in policies)
    removed = [each for each in removed if each[0] < OPEN]
    if removed:
        _forget(record, holder, [owner for _, owner in removed[: (len(removed) + 1) // 2]])


def _forget(record: Record, holder: str, owners: list[str]) -> None:
    until_ns = max(_end_ns(record, each) for each in owners)
    record.set(holder, Topic.FORGOTTEN, 0, until_ns, RECORD_FULL)
    for owner in owners:
        for topic in list(record.owners[owner]):
            record.set(owner, topic, 0, OPEN, None)
        del record.owners[owner]
