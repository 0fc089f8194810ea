"""The names in an agent's folder of one policy. They say all that is needed without opening a file.

    START_DURATIONus_FIRST-LAST_LEVEL.oncpu.stacks   a profile
    START_DURATIONus.oncpu.REASON                    empty: a loss, as the first release marks one

Intervals are numbered as they are written, and a file holds those from FIRST to LAST. A merged file
takes effect by one rename: from then on, any file whose numbers lie within its own is a leftover.
Numbers do this rather than times, which a clock can repeat.
"""

import calendar
import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fleetprof.api.protocol import GapReason
from fleetprof.profiles import packed
from fleetprof.profiles.kinds import ProfileKind

_KINDS = {kind.lower(): kind for kind in ProfileKind}
_REASONS = {reason.lower(): reason for reason in GapReason}
_TIME = r"(\d{8}T\d{6}\.\d{6})Z"
_KIND = f"({'|'.join(_KINDS)})"
_NUMBERS = r"(\d{1,15})us_(\d{1,15})-(\d{1,15})_(\d)"
_PROFILE = re.compile(rf"{_TIME}_{_NUMBERS}\.{_KIND}(\.[a-z0-9]+|\.pb\.gz)")
_LOSS = re.compile(rf"{_TIME}_(\d{{1,17}})us\.{_KIND}\.({'|'.join(_REASONS)})")


class Stored(NamedTuple):
    """Times are in nanoseconds, and a name keeps whole microseconds of them."""

    kind: ProfileKind
    start_ns: int
    end_ns: int
    first: int
    last: int
    level: int = 0
    """0 as it was sampled, and higher for each coarser merge."""
    suffix: str = packed.SUFFIX
    """Or `.pb.gz`, from a release that knew no other, and numbers its files by themselves."""

    @property
    def is_of_a_later_release(self) -> bool:
        return self.suffix not in (packed.SUFFIX, ".pb.gz")

    @property
    def name(self) -> str:
        numbers = f"{self.first}-{self.last}_{self.level}"
        return f"{_span(self.start_ns, self.end_ns)}_{numbers}.{self.kind.lower()}{self.suffix}"


class Loss(NamedTuple):
    kind: ProfileKind
    start_ns: int
    end_ns: int
    reason: GapReason

    @property
    def name(self) -> str:
        return f"{_span(self.start_ns, self.end_ns)}.{self.kind.lower()}.{self.reason.lower()}"


def parse_name(name: str) -> Stored | Loss | None:
    parsed: Stored | Loss | None = None
    with contextlib.suppress(ValueError, OverflowError):
        if found := _PROFILE.fullmatch(name):
            numbers = int(found[3]), int(found[4]), int(found[5])
            parsed = Stored(_KINDS[found[6]], *_times(found[1], found[2]), *numbers, found[7])
        elif found := _LOSS.fullmatch(name):
            parsed = Loss(_KINDS[found[3]], *_times(found[1], found[2]), _REASONS[found[4]])
    return parsed if parsed and parsed.name == name else None


def leftovers(files: Iterable[Stored]) -> set[Stored]:
    """Those of one folder whose samples are in a merged file too."""
    found: set[Stored] = set()
    reached: dict[tuple[ProfileKind, str], int] = {}
    for each in sorted(files, key=lambda each: (each.first, -each.last, -each.level)):
        if each.last <= reached.get((each.kind, each.suffix), -1):
            found.add(each)
        else:
            reached[each.kind, each.suffix] = each.last
    return found


@contextlib.contextmanager
def held_still(folder: str | os.PathLike[str], to_merge: bool = False) -> Iterator[None]:
    """No merge takes effect while a reader is between listing a folder and its last file.

    A merge does not wait for readers: it gets BlockingIOError.
    """
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB if to_merge else fcntl.LOCK_SH)
        yield
    finally:
        os.close(fd)


def _span(start_ns: int, end_ns: int) -> str:
    start_us, end_us = start_ns // 1000, end_ns // 1000
    second = time.strftime("%Y%m%dT%H%M%S", time.gmtime(start_us // 10**6))
    return f"{second}.{start_us % 10**6:06}Z_{end_us - start_us}us"


def _times(start: str, duration_us: str) -> tuple[int, int]:
    fields = (start[:4], start[4:6], start[6:8], start[9:11], start[11:13], start[13:15])
    start_us = calendar.timegm(tuple(map(int, fields))) * 10**6 + int(start[16:])
    return start_us * 1000, (start_us + int(duration_us)) * 1000
