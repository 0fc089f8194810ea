"""What one destination has still to get of the store, kept beside the store for the next agent.

There is a cursor for each policy and kind. It is written before the first file that it covers. So
with no cursor nothing is unsent, and a new destination starts from now.
"""

import bisect
import contextlib
import hashlib
import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from fleetprof.coverage.stored import Stored
from fleetprof_agent.export.cursor import (
    UNREADABLE,
    Claim,
    Cursor,
    Span,
    load,
    middle_of,
    save,
)
from fleetprof_agent.export.encoding import Request, Settled
from fleetprof_agent.store.folders import Key

_SLACK_NS = 10**6
"""A file's name, and a merge, move its times by a microsecond or two."""


logger = logging.getLogger(__name__)


class Cursors:
    """Any thread may call. All but `oldest_ns` may wait for the disk, and none for the store."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._cursors: dict[Key, Cursor] = {}
        self._is_failing = False
        self.unreadable = 0
        for path in sorted(folder.glob("*.json")):
            try:
                key, cursor = load(path)
                self._cursors[key] = cursor
            except UNREADABLE as error:
                self.unreadable += 1
                fields = {"path": path, "error": repr(error)}
                logger.error(
                    "an export cursor is unreadable; what it held back is lost", extra=fields
                )
                _remove(path)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._cursors.copy())

    def oldest_ns(self, policy: str | None = None) -> int | None:
        """The start of what is unsent."""
        spans = (
            cursor.unsent
            for key, cursor in self._cursors.copy().items()
            if policy in (None, key[0])
        )
        return min((each[0].start_ns for each in spans if each), default=None)

    def open(self, key: Key, from_ns: int) -> None:
        """Call before a file that is to be sent is stored."""
        with self._lock:
            if key not in self._cursors:
                self._cursors[key] = Cursor(from_ns)
                self._save(key)

    def close(self, key: Key, even_if_unsent: bool = False) -> None:
        with self._lock:
            cursor = self._cursors.get(key)
            if cursor and not cursor.claims and (even_if_unsent or not cursor.unsent):
                del self._cursors[key]
                _remove(self._path(key))

    def pass_over(self, key: Key, stored: Stored) -> None:
        """For a new file with nothing to send. It does not break an outage's span in two."""
        with self._lock:
            cursor = self._cursors.get(key)
            if cursor and not (cursor.unsent and cursor.unsent[-1].end_ns == cursor.seen_ns):
                cursor.seen_ns = stored.end_ns
                self._save(key)

    def enter(self, key: Key, stored: Stored, requests: int) -> Claim:
        """For a new file, whose requests are about to be queued."""
        with self._lock:
            cursor = self._cursors.setdefault(key, Cursor(stored.start_ns))
            claim = Claim(key, stored, *cursor.extend(stored, requests), waiting=requests)
            cursor.claims[claim] = None
            self._save(key)
            return claim

    def recover(self, key: Key, files: Sequence[Stored]) -> None:
        """Takes in what the last agent stored and did not live to enter."""
        with self._lock:
            cursor = self._cursors[key]
            for stored in files:
                if middle_of(stored) >= cursor.seen_ns:
                    cursor.extend(stored, 1)

    def unsent(self, key: Key) -> Sequence[Span]:
        return self._cursors[key].unsent

    def seen_ns(self, key: Key) -> int:
        return self._cursors[key].seen_ns

    def take_lost(self, key: Key, files: Sequence[Stored], seen_ns: int) -> list[Span]:
        """What has left the store unsent. `files` were listed after `seen_ns` was read."""
        with self._lock:
            cursor, lost = self._cursors[key], []
            held = {*files, *(claim.stored for claim in cursor.claims)}
            starts_ns: dict[int, int] = {}
            for stored in sorted(held, key=middle_of):
                starts_ns.setdefault(cursor.span_of(stored), stored.start_ns)
            before = cursor.unsent
            for at, span in enumerate(before):
                first_ns = starts_ns.get(2 * at + 1)
                end_ns = min(span.end_ns if first_ns is None else first_ns, seen_ns)
                if end_ns - span.start_ns > _SLACK_NS:
                    lost.append(Span(span.start_ns, end_ns, cursor.cut(span.start_ns, end_ns)))
                elif first_ns is None:
                    cursor.cut(span.start_ns, end_ns)
            if cursor.unsent != before:
                names = {stored.name for stored in held}
                cursor.settled = {k: v for k, v in cursor.settled.items() if k in names}
                self._save(key)
            return lost

    def claim(self, key: Key, files: Sequence[Stored], seen_ns: int) -> list[Claim]:
        """All unsent files that are not claimed. Each must be given to `expect` in the end."""
        with self._lock:
            cursor, claims = self._cursors[key], []
            taken = sorted((claim.start_ns, claim.end_ns) for claim in cursor.claims)
            known = {claim.stored.name: claim.stored for claim in cursor.claims}
            in_order = sorted(({each.name: each for each in files} | known).values(), key=middle_of)
            for place, run in itertools.groupby(in_order, cursor.span_of):
                if place % 2 == 0:
                    continue
                span, own = cursor.unsent[place // 2], list(run)
                edges_ns = [span.start_ns, *(each.start_ns for each in own[1:]), span.end_ns]
                for stored, (start_ns, end_ns) in zip(
                    own, itertools.pairwise(edges_ns), strict=True
                ):
                    at = bisect.bisect(taken, (middle_of(stored), 0))
                    is_taken = stored.name in known or (at and middle_of(stored) < taken[at - 1][1])
                    if not is_taken and end_ns <= seen_ns:
                        claims.append(Claim(key, stored, start_ns, end_ns))
            cursor.claims |= dict.fromkeys(claims)
            return claims

    def settled_of(self, claim: Claim) -> Settled:
        with self._lock:
            return dict(self._cursors[claim.key].settled.get(claim.stored.name, {}))

    def expect(self, claim: Claim, requests: int, is_whole: bool) -> int:
        """Returns as how many profiles the file was counted, if this is the end of it."""
        with self._lock:
            claim.waiting, claim.is_whole = requests, is_whole
            return 0 if requests else self._release(claim)

    def settle(self, claim: Claim, request: Request) -> None:
        """It was taken, or given up."""
        with self._lock:
            parts = self._cursors[claim.key].settled.setdefault(claim.stored.name, {})
            parts[request.part] = parts.get(request.part, 0) | 1 << request.series
            claim.waiting -= 1
            if claim.waiting or not self._release(claim):
                self._save(claim.key)

    def put_back(self, claim: Claim) -> None:
        """One of its requests has left memory, and is to be read from the store."""
        with self._lock:
            claim.waiting, claim.is_whole = claim.waiting - 1, False
            if not claim.waiting:
                self._release(claim)

    def split(self, key: Key, group: Sequence[Stored]) -> Iterator[list[Stored]]:
        """The runs of these files that may be merged: all sent, or all unsent and untouched."""
        with self._lock:
            cursor = self._cursors.get(key, Cursor(0))
            pinned = {*cursor.settled, *(claim.stored.name for claim in cursor.claims)}
            places = [
                (
                    cursor.span_of(each),
                    middle_of(each) < cursor.seen_ns,
                    each.name in pinned and each,
                )
                for each in group
            ]
        for _, run in itertools.groupby(zip(places, group, strict=True), lambda each: each[0]):
            yield [stored for _, stored in run]

    def _release(self, claim: Claim) -> int:
        cursor = self._cursors[claim.key]
        del cursor.claims[claim]
        if not claim.is_whole:
            return 0
        cursor.settled.pop(claim.stored.name, None)
        profiles = cursor.cut(claim.start_ns, claim.end_ns, claim.profiles)
        self._save(claim.key)
        return profiles

    def _path(self, key: Key) -> Path:
        # A policy's name may be as long as a file's can be.
        digest = hashlib.blake2b(key[0].encode(), digest_size=12).hexdigest()
        return self._folder / f"{digest}.{key[1].lower()}.json"

    def _save(self, key: Key) -> None:
        """What the disk refuses is kept in memory, and goes with the next change."""
        try:
            save(self._path(key), key, self._cursors[key])
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                logger.error("could not store an export cursor", extra={"error": error})
            self._is_failing = True


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
