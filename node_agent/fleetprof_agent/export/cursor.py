"""How far one policy's files of one kind have been seen, and which spans before that are unsent.

New intervals go first, so after an outage there may be several spans. Times are the store's. A
file is unsent if its middle lies in a span, which holds for a merged file too, since no merge
crosses the edge of one. A span always starts where a file did: if that file is no longer there,
it has left the store unsent.

A cursor is the file STATE_DIR/v1/export/DESTINATION/DIGEST.KIND.json, with `version`, `policy`,
`kind`, `seenNs`, `unsent` as [start, end, profiles], and `settled`: by a file's name and a part's
number (encoding.py), a bit in hex for each series of which that part is done with.
"""

import bisect
import contextlib
import itertools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fleetprof.base.private_files import write_privately
from fleetprof.coverage.stored import Stored
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.store.folders import Key

VERSION = 1
_BLOCK_BYTES = 4096
UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Span(NamedTuple):
    start_ns: int
    end_ns: int
    profiles: int


@dataclass(eq=False)
class Claim:
    """A file that is being read, or whose requests are in memory. No merge takes it meanwhile."""

    key: Key
    stored: Stored
    start_ns: int
    end_ns: int
    """Up to the next file's start, so that what is left begins with a file."""
    profiles: int | None = None
    """If it is known how many its span was counted as."""
    waiting: int = 0
    """Requests that are neither settled nor put back."""
    is_whole: bool = True
    """Whether nothing of the file is left once they are settled."""


@dataclass
class Cursor:
    seen_ns: int
    unsent: tuple[Span, ...] = ()
    settled: dict[str, dict[int, int]] = field(default_factory=dict)
    """By name, of the files that are sent in part."""
    claims: dict[Claim, None] = field(default_factory=dict)

    def span_of(self, stored: Stored) -> int:
        """2N + 1 within span N, and the even numbers between them."""
        at = bisect.bisect(
            self.unsent, middle_ns := middle_of(stored), key=lambda each: each.start_ns
        )
        return 2 * at - bool(at and middle_ns < self.unsent[at - 1].end_ns)

    def cut(self, start_ns: int, end_ns: int, profiles: int | None = None) -> int:
        """Returns the profiles in that time: if they are not given, its share of each span's."""
        left, taken = [], 0
        for span in self.unsent:
            if span.end_ns <= start_ns or end_ns <= span.start_ns:
                left.append(span)
                continue
            rests = [(span.start_ns, start_ns), (end_ns, span.end_ns)]
            rests = [(since_ns, until_ns) for since_ns, until_ns in rests if since_ns < until_ns]
            rest_ns = sum(until_ns - since_ns for since_ns, until_ns in rests)
            share = round(span.profiles * (1 - rest_ns / (span.end_ns - span.start_ns)))
            taken += (own := max(share if profiles is None else profiles, 1))
            for since_ns, until_ns in rests:
                rest = round((span.profiles - own) * (until_ns - since_ns) / rest_ns)
                left.append(Span(since_ns, until_ns, max(rest, 1)))
        self.unsent = tuple(left)
        return taken

    def extend(self, stored: Stored, profiles: int) -> Span:
        """Adds a new file to what is unsent, and returns its part of that."""
        start_ns = stored.start_ns
        if self.unsent and (last := self.unsent[-1]).end_ns == self.seen_ns:
            # Neighbours can overlap by what their clocks differ.
            start_ns = max(start_ns, last.start_ns + 1)
            for claim in self.claims:
                if claim.end_ns == last.end_ns:
                    claim.end_ns = start_ns
            earlier, joined = self.unsent[:-1], Span(last.start_ns, 0, last.profiles + profiles)
        else:
            earlier, joined = self.unsent, Span(start_ns, 0, profiles)
        self.seen_ns = max(stored.end_ns, start_ns + 1)
        self.unsent = (*earlier, joined._replace(end_ns=self.seen_ns))
        return Span(start_ns, self.seen_ns, profiles)


def middle_of(stored: Stored) -> int:
    return (stored.start_ns + stored.end_ns) // 2


def save(path: Path, key: Key, cursor: Cursor) -> None:
    """Raises OSError."""
    settled = {
        name: {part: f"{bits:x}" for part, bits in parts.items()}
        for name, parts in cursor.settled.items()
    }
    fields = {"seenNs": cursor.seen_ns, "unsent": cursor.unsent, "settled": settled}
    head = {"version": VERSION, "policy": key[0], "kind": key[1]}
    _write(path, json.dumps(head | fields).encode())


def load(path: Path) -> tuple[Key, Cursor]:
    """Raises one of UNREADABLE."""
    stored = json.loads(path.read_bytes())
    if stored["version"] != VERSION:
        raise ValueError(f"its version is {stored['version']}, not {VERSION}")
    unsent, seen_ns = tuple(Span(*each) for each in stored["unsent"]), stored["seenNs"]
    numbers = [seen_ns, *itertools.chain(*unsent)]
    if not all(type(each) is int and 0 <= each < 1 << 62 for each in numbers):
        raise ValueError("a number is out of range")
    if any(each.start_ns >= each.end_ns for each in unsent):
        raise ValueError("a span is empty")
    settled = {
        name: {int(part): int(bits, 16) for part, bits in parts.items()}
        for name, parts in stored["settled"].items()
    }
    key = stored["policy"].encode().decode(), ProfileKind(stored["kind"])
    return key, Cursor(seen_ns, tuple(sorted(unsent)), settled)


def _write(path: Path, content: bytes) -> None:
    """Over the file's own block if it fits. A full disk allows that, and no kill cuts it short.

    It is done after each request, and a rename would have the file system flush each time.
    """
    content = content.ljust(_BLOCK_BYTES)
    if len(content) == _BLOCK_BYTES:
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.suppress(FileNotFoundError), open(os.open(path, flags), "wb", 0) as file:
            if os.fstat(file.fileno()).st_size == _BLOCK_BYTES == file.write(content):
                return
    path.parent.parent.mkdir(0o700, exist_ok=True)
    path.parent.mkdir(0o700, exist_ok=True)
    write_privately(path, content)
