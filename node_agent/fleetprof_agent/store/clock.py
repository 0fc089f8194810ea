"""The window's own time: the wall clock with its steps taken out.

Files are named, aged and found by it, so a step of the wall clock expires nothing and leaves "five
minutes ago" what it was. Within a boot it follows the boot clock, which runs on while no agent
does. Across boots only the wall clock can tell how much time has passed.
"""

import time
from collections import deque
from typing import NamedTuple

_LEAST_STEP_NS = 100_000_000
_LONGEST_WRITE_NS = 20 * 10**9


def read_clocks() -> tuple[int, int]:
    """The wall clock and the boot clock at one moment, even if the thread is held up between."""
    while True:
        boot_ns, wall_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME), time.time_ns()
        if time.clock_gettime_ns(time.CLOCK_BOOTTIME) - boot_ns < _LEAST_STEP_NS // 10:
            return wall_ns, boot_ns


def boot_ns_at(monotonic_s: float) -> int:
    """The two differ by the time that the machine has slept. A hold-up only adds to a reading."""
    slept_ns = min(
        -time.monotonic_ns() + time.clock_gettime_ns(time.CLOCK_BOOTTIME) for _ in range(3)
    )
    return round(monotonic_s * 1e9) + slept_ns


class Setting(NamedTuple):
    boot: str
    origin_ns: int
    """The window's time at that boot."""
    skew_ns: int
    """How far the wall clock is ahead of the window's."""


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

        `follows_ns` is where the one before it ended, in the window's time.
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
