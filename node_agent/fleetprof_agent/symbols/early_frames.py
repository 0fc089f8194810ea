"""Frames that are written before their symbols have come, and the names that they get afterwards.

A part waits only so long, and what is stored is never changed. So such a frame gets a tag, which
stands for one file of one container in this run of the agent. Its place is remembered, and once
more is known of it, the profile's next interval carries that as a late name. Those who add the
intervals up put it in: see fleetprof.profiles.renaming.
"""

import os
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from fleetprof.profiles.model import Frame, LateNames

MAX_FRAMES = 50_000
"""About 4 MB. One profile may have half of what the others leave."""
MAX_WAIT_S = 900.0
"""Since a file's last early frame. A job that failed is tried again well within it."""
_MAX_LATE_TEXT = 2 << 20

Later = Callable[[int], Frame]
"""Gives the frame at an early frame's offset as it is by now, with a tag if it is still early."""


@dataclass(slots=True)
class _Waiting:
    later: Later
    until_s: float = 0.0
    told: dict[int, int] = field(default_factory=dict)
    """By offset, how much the profile has been told of the frame there."""


class EarlyFrames:
    """For the thread that names stacks. `profile` is whatever tells one from another."""

    def __init__(self) -> None:
        self._run = os.urandom(6).hex()
        self._offered: dict[str, Later] = {}
        self._waiting: dict[Hashable, dict[str, _Waiting]] = {}
        self._room: int | None = None

    def tagged(self, frame: Frame, serial: int, later: Later) -> Frame:
        """`serial` is that of its Binary."""
        self._offered[tag := f"{self._run}-{serial}"] = later
        return frame.tagged(tag)

    def note(self, profile: Hashable, frames: Iterable[Frame]) -> bool:
        """Takes a stack that has just been named for a part. True if it has early frames."""
        early = [each for each in frames if each.tag] if self._offered else []
        for frame in early:
            if self._room is None:
                others = sum(map(self._count, self._waiting.keys() - {profile}))
                self._room = (MAX_FRAMES - others) // 2 - self._count(profile)
            own = self._waiting.setdefault(profile, {})
            if (waiting := own.get(frame.tag)) is None:
                waiting = own[frame.tag] = _Waiting(self._offered[frame.tag])
            waiting.until_s = time.monotonic() + MAX_WAIT_S
            if frame.offset in waiting.told or self._room > 0:
                self._room -= frame.offset not in waiting.told
                waiting.told[frame.offset] = _knowledge(frame)
        return bool(early)

    def late_names(self, profile: Hashable) -> LateNames:
        """Ends a part. Gives what has been learnt of the early frames of those before it."""
        names, text = LateNames(), 0
        for tag, waiting in self._waiting.get(profile, {}).items():
            for offset, told in list(waiting.told.items()):
                frame = waiting.later(offset)
                if _knowledge(frame) > told and text < _MAX_LATE_TEXT:
                    names[tag, offset] = frame.untagged
                    text += len(frame.name) + len(frame.binary)
                    waiting.told[offset] = _knowledge(frame)
                    if not frame.tag:
                        del waiting.told[offset]
        now_s = time.monotonic()
        self._waiting = {
            key: left
            for key, own in self._waiting.items()
            if (left := {tag: w for tag, w in own.items() if w.told and now_s < w.until_s})
        }
        self._offered, self._room = {}, None
        return names

    def _count(self, profile: Hashable) -> int:
        return sum(len(each.told) for each in self._waiting.get(profile, {}).values())


def _knowledge(frame: Frame) -> int:
    """Nothing, its build ID, its function's extent, or all that there is to know."""
    if not frame.tag:
        return 3
    return 2 if frame.size else bool(frame.untagged.build_id)
