"""What lay at an address when a stack was sampled, as far as a map can prove it.

Most compilers keep a *log*: they add a line before they run new code. The map's size at the times
of the samples then tells which lines had been written, and which might have been. An address has a
name only if all the code that might have been there has that one.

The JVM writes a *snapshot* when asked, and never says what it has changed since. An address has a
name only if the snapshots before and after the samples have the same code there.
"""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from fleetprof.profiles.model import Frame
from fleetprof_agent.runtimes.perfmap.entries import NEVER, CrowdedError, Entries
from fleetprof_agent.runtimes.perfmap.growth import Growth
from fleetprof_agent.symbols.generated import Sampled

MAX_SNAPSHOTS = 4


class Doubt(Enum):
    """Why an address has no name though the map lists it, with what a policy is told."""

    REPLACED = (
        "Other code took its place while it was being sampled, and {path} can't tell which ran. "
        "That passes. A shorter collection.interval loses fewer names."
    )
    LISTED_LATE = (
        "It ran before {path} listed it, and so may have been other code. Have the runtime write "
        "each line at once."
    )
    OLD_SNAPSHOT = (
        "Its {path} is a snapshot, which names code only if those before and after a sample "
        "agree. {how}"
    )


class Code(NamedTuple):
    """One piece that has lain at an address: from and to which position, or snapshot."""

    came: int
    went: int
    frame: Frame


Past = tuple[Code, ...]
Judge = Callable[[Past], Frame | Doubt | None]
_CROWDED = (Code(0, NEVER, Frame("one")), Code(0, NEVER, Frame("another")))


class Log(NamedTuple):
    readings: tuple[Entries, ...] = ()
    whole_from: int = 0
    """Before this position, there may have been code that no reading has."""

    def plus(self, reading: Entries) -> "Log":
        if not reading.progress.continues:
            return Log((reading,) if len(reading) else (), reading.progress.whole_from)
        return self._replace(readings=(*self.readings, reading)) if len(reading) else self

    def past_of(self, address: int, frame_for: Callable[[str], Frame]) -> Past:
        try:
            return tuple(
                Code(entry.position, self._end_of(*entry[:3]), frame_for(name))
                for reading in self.readings
                for entry in reading.overlapping(address, address + 1)
                if (name := reading.name_of(entry))
            )
        except CrowdedError:
            return _CROWDED

    def judge(self, sampled: Sampled, growth: Growth) -> Judge:
        written = growth.least_size_at(sampled.since_ns)
        by_last = growth.most_size_at(sampled.until_ns)
        by_first = growth.most_size_at(sampled.since_ns) if sampled.is_exact else by_last

        def verdict(past: Past) -> Frame | Doubt | None:
            present = [each for each in past if each.went > written]
            if not present:
                return None
            first = min(each.came for each in present)
            if first > by_first:
                return Doubt.LISTED_LATE
            frames = {each.frame for each in present if each.came <= by_last}
            may_lack_one = written < first and written < self.whole_from
            return frames.pop() if len(frames) == 1 and not may_lack_one else Doubt.REPLACED

        return verdict

    def _end_of(self, position: int, start: int, end: int) -> int:
        over = (each.position for own in self.readings for each in own.overlapping(start, end))
        return min((each for each in over if each > position), default=NEVER)


class Snapshots(NamedTuple):
    readings: tuple[Entries, ...] = ()
    taken: tuple[range, ...] = ()
    """The time within which each was."""

    def plus(self, reading: Entries, taken: range) -> "Snapshots":
        earlier = slice(1 - MAX_SNAPSHOTS, None)
        return Snapshots((*self.readings[earlier], reading), (*self.taken[earlier], taken))

    def past_of(self, address: int, frame_for: Callable[[str], Frame]) -> Past:
        past: list[Code] = []
        before: object = None
        for number, reading in enumerate(self.readings):
            try:
                (entry,) = reading.overlapping(address, address + 1)
            except (CrowdedError, ValueError):
                before = None
                continue
            now = entry.start, entry.end, reading.name_of(entry)
            came = past.pop().came if now == before else number
            past.append(Code(came, number, frame_for(now[2])))
            before = now
        return tuple(past)

    def judge(self, sampled: Sampled, _growth: Growth) -> Judge:
        before = sum(each.stop <= sampled.since_ns for each in self.taken) - 1
        after = sum(each.start < sampled.until_ns for each in self.taken)

        def verdict(past: Past) -> Frame | Doubt:
            lasting = (each.frame for each in past if each.came <= before and after <= each.went)
            return next(lasting, Doubt.OLD_SNAPSHOT)

        return verdict
