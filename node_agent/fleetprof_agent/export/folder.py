"""The agent's profiles on disk: a folder for each policy and a file for each interval."""

import contextlib
import os
import re
import time
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from fleetprof.profiles.model import Interval, Profile
from fleetprof.profiles.pprof import write_profile
from fleetprof.short_names import short_name

MAX_AGE_S = 24 * 3600
_IDLE_NOTE_S = 3600
_SUFFIX = ".oncpu.pb.gz"


class _Stored(NamedTuple):
    written_at_s: float
    bytes: int
    path: str


class ProfileFolder:
    """Keeps a day of profiles at most, and within `max_bytes` of disk. The oldest go first."""

    def __init__(self, folder: Path, node: str, max_bytes: int) -> None:
        self._folder, self._node, self._max_bytes = folder, node, max_bytes
        self._idle_since_s: dict[str, float] = {}
        for partial in folder.glob("*/.*.partial"):
            partial.unlink()
        self._stored = deque(sorted(map(_describe, folder.glob(f"*/*{_SUFFIX}"))))
        self._bytes = sum(each.bytes for each in self._stored)

    def add(self, policy: str, interval: Interval) -> None:
        # One empty interval now and then lets a reader tell an idle policy from an absent one.
        if interval.ledger.recorded or interval.ledger.dropped:
            self._idle_since_s.pop(policy, None)
        elif time.monotonic() - self._idle_since_s.get(policy, -_IDLE_NOTE_S) < _IDLE_NOTE_S:
            return
        else:
            now_s = time.monotonic()
            recent = {name: s for name, s in self._idle_since_s.items() if now_s - s < _IDLE_NOTE_S}
            self._idle_since_s = {**recent, policy: now_s}
        started = datetime.fromtimestamp(interval.start_ns / 1e9, UTC)
        # The name came over the network, and this process is root. A tenant's NAMESPACE/NAME
        # becomes NAMESPACE_NAME, which no policy can be called.
        folder = self._folder / (short_name(re.sub(r"^\.|[^a-z0-9.-]", "_", policy), 253) or "_")
        path = folder / f"{started:%Y%m%dT%H%M%S.%f}Z{_SUFFIX}"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_profile(Profile(policy, self._node, [interval]), path)
            self._stored.append(_describe(path))
            self._bytes += self._stored[-1].bytes
        finally:
            self._prune()

    def _prune(self) -> None:
        oldest_s = time.time() - MAX_AGE_S
        while len(self._stored) > 1 and (
            self._bytes > self._max_bytes or self._stored[0].written_at_s < oldest_s
        ):
            stored = self._stored.popleft()
            self._bytes -= stored.bytes
            with contextlib.suppress(OSError):
                os.unlink(stored.path)
                os.rmdir(os.path.dirname(stored.path))


def _describe(path: Path) -> _Stored:
    status = path.stat()
    return _Stored(status.st_mtime, max(status.st_size, status.st_blocks * 512), str(path))
