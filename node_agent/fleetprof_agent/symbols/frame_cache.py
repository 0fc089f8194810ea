"""Frames by address, within a bound on memory."""

from fleetprof.profiles.model import Frame

_ENTRY_BYTES = 400  # The key, the frame, and their place in the dictionary; not the name.

Key = tuple[int, int]
"""A binary's serial number and a position in it."""


class FrameCache:
    """Two generations: when the young one is full the old one goes, and a hit makes a frame young.

    That keeps what is in use, as an LRU would, but a hit is a single dictionary lookup.
    """

    def __init__(self, max_bytes: int = 8 << 20) -> None:
        self._generation_bytes = max_bytes // 2
        self._young: dict[Key, Frame] = {}
        self._old: dict[Key, Frame] = {}
        self._young_bytes = 0

    def clear(self) -> None:
        self._old, self._young, self._young_bytes = {}, {}, 0

    def get(self, key: Key) -> Frame | None:
        frame = self._young.get(key)
        if frame is None and (frame := self._old.pop(key, None)) is not None:
            self.put(key, frame)
        return frame

    def put(self, key: Key, frame: Frame) -> None:
        if self._young_bytes >= self._generation_bytes:
            self._old, self._young, self._young_bytes = self._young, {}, 0
        self._young[key] = frame
        self._young_bytes += _ENTRY_BYTES + len(frame.name) + len(frame.binary)
