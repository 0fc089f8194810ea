"""The store's own time: the wall clock with its steps taken out.

Files are named, aged and found by it, so a step of the wall clock expires nothing and leaves "five
minutes ago" what it was. Within a boot it follows the boot clock, which runs on while no agent
does. Across boots only the wall clock can tell how much time has passed: if it is wrong then,
so are the ages of the earlier files. An answer is dated by what the wall clock shows now.
"""

import json
import logging
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from fleetprof.base.private_files import write_privately
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.state_files import set_aside

VERSION = 1
_LEAST_STEP_NS = 100_000_000
_LONGEST_WRITE_NS = 20 * 10**9

logger = logging.getLogger(__name__)


def read_clocks() -> tuple[int, int]:
    """The wall clock and the boot clock at one moment, even if the thread is held up between."""
    while True:
        boot_ns, wall_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME), time.time_ns()
        if time.clock_gettime_ns(time.CLOCK_BOOTTIME) - boot_ns < _LEAST_STEP_NS // 10:
            return wall_ns, boot_ns


class Setting(NamedTuple):
    boot: str
    origin_ns: int
    """The store's time at that boot."""
    skew_ns: int
    """How far the wall clock is ahead of the store's."""


class Clock:
    def __init__(self, boot: str, saved: Setting | None, not_before_ns: int) -> None:
        wall_ns, boot_ns = read_clocks()
        skew_ns = saved.skew_ns if saved else 0
        if saved and saved.boot == boot:
            self.setting = saved
        else:
            self.setting = Setting(boot, max(wall_ns - skew_ns, not_before_ns) - boot_ns, skew_ns)
        self._earlier: deque[tuple[int, int]] = deque(maxlen=8)
        """Former skews, and when each was seen to be over."""
        self.now_ns()
        self._earlier.clear()

    @property
    def skew_ns(self) -> int:
        return self.setting.skew_ns

    def at(self, monotonic_s: float) -> int:
        """A time of the monotonic clock, which leaves out the time that the machine has slept."""
        # A hold-up only adds to a reading.
        slept_ns = min(
            -time.monotonic_ns() + time.clock_gettime_ns(time.CLOCK_BOOTTIME) for _ in range(3)
        )
        return self.setting.origin_ns + round(monotonic_s * 1e9) + slept_ns

    def now_ns(self) -> int:
        """Also notices a step."""
        wall_ns, boot_ns = read_clocks()
        now_ns = self.setting.origin_ns + boot_ns
        if abs(wall_ns - now_ns - self.setting.skew_ns) > _LEAST_STEP_NS:
            self._earlier.append((self.setting.skew_ns, now_ns))
            self.setting = self.setting._replace(skew_ns=wall_ns - now_ns)
        return now_ns

    def skew_of(self, wall_start_ns: int, wall_end_ns: int, follows_ns: int) -> int:
        """For an interval that is over, and was dated as it began, perhaps before a step.

        `follows_ns` is where the one before it ended, in the store's time.
        """
        now_ns = self.now_ns()
        skews_ns = [skew for skew, until_ns in self._earlier if wall_start_ns - skew <= until_ns]
        possible = [
            skew_ns
            for skew_ns in (self.setting.skew_ns, *skews_ns)
            if follows_ns - _LEAST_STEP_NS <= wall_start_ns - skew_ns
            and wall_end_ns - skew_ns <= now_ns + _LEAST_STEP_NS
        ]
        adjoining = [ns for ns in possible if wall_start_ns - ns <= follows_ns + _LEAST_STEP_NS]
        if possible:
            return min(adjoining or possible)
        # The clock has been somewhere else and come back, unseen.
        if now_ns - follows_ns - (wall_end_ns - wall_start_ns) < _LONGEST_WRITE_NS:
            return wall_start_ns - follows_ns
        return wall_end_ns - now_ns


class Saved(NamedTuple):
    clock: Setting | None = None
    sampling: tuple[tuple[str, ProfileKind, int], ...] = ()
    """Of the first release: the policies that had an interval open, and since when."""
    forgotten: tuple[tuple[str, int], ...] = ()
    """Of the same, by namespace: until when even the marks of what was evicted had to go."""
    is_without_record: bool = False
    """The first release wrote it, which kept no coverage record."""


class ClockFile:
    """window.json."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved: Setting | None = None
        self.problems: list[Problem] = []

    def load(self) -> Saved:
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["version"] > VERSION:
                self.problems.append(set_aside(self._path, int(stored["version"])))
                return Saved()
            boot, origin_ns, skew_ns = stored["clock"]
            return Saved(
                Setting(str(boot), _time(origin_ns), _time(skew_ns)),
                tuple((str(p), ProfileKind(kind), _time(ns)) for p, kind, ns in stored["sampling"]),
                tuple((name, _time(ns)) for name, ns in stored["forgotten"].items()),
                not stored.get("hasRecord"),
            )
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            fields = {"path": self._path, "error": repr(error)}
            logger.error("the store's clock file is unreadable; starting a new one", extra=fields)
        return Saved()

    def save(self, clock: Setting) -> None:
        """If it has changed, or is gone. Raises OSError."""
        if clock != self._saved or not self._path.exists():
            fields = {"version": VERSION, "clock": clock, "sampling": [], "forgotten": {}}
            write_privately(self._path, json.dumps(fields | {"hasRecord": True}).encode())
            self._saved = clock


def _time(value: object) -> int:
    if type(value) is not int or abs(value) >= 1 << 62:
        raise ValueError("a time is out of range")
    return value
