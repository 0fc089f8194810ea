"""A stack that is finished late, as those who wait for it see it."""

from array import array
from collections.abc import Sequence
from ctypes import sizeof
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.unwind.late.walker import Walk
from fleetprof_agent.unwind.stops import Stop, stop_in, with_stop

_HEADER_BYTES = sizeof(shared.stack_header)


class _RuntimeFrame(NamedTuple):
    head: int
    first: int
    second: int

    @property
    def mark(self) -> int:
        return self.head >> 16 & 0xFFFF

    @property
    def identity(self) -> int:
        """Its runtime and its mark."""
        return self.head & 0xFFFFFFFF


class LateStack:
    """One thread changes it, and any may read it."""

    __slots__ = ("_at_tick", "_known", "_sure_frames", "is_finished", "record")

    def __init__(self, record: bytes) -> None:
        self.record = record
        """A RECORD_STACK, with as much as is known so far."""
        self.is_finished = False
        self._at_tick, self._sure_frames = _frames_in(record), self.header.user_frames
        self._known = self._at_tick
        """The earliest reading of each frame."""

    @property
    def header(self) -> Any:
        return shared.stack_header.from_buffer_copy(self.record)

    def take(self, walk: Walk) -> None:
        """What was read of runtimes earlier stays, since their memory has changed by now.

        A process may have gone since the last walk, so one that is cut shorter is not taken.
        """
        header = self.header
        if stop_in(walk.flags) and len(walk.user) < header.user_frames and self._has_jit_frames:
            return
        frames = _merged(self._at_tick, self._known, walk, self._sure_frames)
        if walk.has_moved_on:
            seen = {each.identity for each in self._known}
            self._known = self._known + [each for each in frames if each.identity not in seen]
        header.flags = walk.flags | header.flags & shared.STACK_WITHOUT_KERNEL
        header.user_frames, header.runtime_frames = len(walk.user), len(frames)
        kernel = self.record[_HEADER_BYTES : _HEADER_BYTES + 8 * header.kernel_frames]
        self.record = bytes(header) + kernel + array("Q", chain(walk.user, *frames)).tobytes()

    @property
    def _has_jit_frames(self) -> bool:
        return any(each.mark for each in _frames_in(self.record))

    def give_up(self, cause: Stop) -> None:
        """For one that will never be walked."""
        self.restate(Stop.TABLE_NOT_READY, cause)
        self.is_finished = True

    def blame(self, cause: Stop) -> None:
        """Memory could not be had. Native frames may be whole even so, and a runtime's not."""
        header = self.header
        if stop_in(header.flags) in (None, Stop.UNREADABLE_STACK, Stop.BROKEN_CHAIN):
            header.flags = with_stop(header.flags, cause)
            self.record = bytes(header) + self.record[_HEADER_BYTES:]

    def restate(self, seeming: Stop, cause: Stop) -> None:
        """If it stopped for the first, that was for the second."""
        header = self.header
        if stop_in(header.flags) is seeming:
            header.flags = with_stop(header.flags, cause)
            self.record = bytes(header) + self.record[_HEADER_BYTES:]


def _runtime_frames(words: Sequence[int]) -> list[_RuntimeFrame]:
    return list(map(_RuntimeFrame, words[::3], words[1::3], words[2::3]))


def _frames_in(record: bytes) -> list[_RuntimeFrame]:
    count = shared.stack_header.from_buffer_copy(record).runtime_frames
    return _runtime_frames(array("Q", record[len(record) - count * sizeof(shared.runtime_frame) :]))


def _merged(
    at_tick: list[_RuntimeFrame], earlier: list[_RuntimeFrame], walk: Walk, sure_frames: int
) -> list[_RuntimeFrame]:
    """Past its `sure_frames`, the tick could only guess where its frames go among the native."""
    late = _runtime_frames(walk.runtime_words)
    in_heap = max(([it for it in each if not it.mark] for each in (late, at_tick)), key=len)
    known = {key: list(group) for key, group in groupby(earlier, attrgetter("identity"))}
    on_stack = [
        each._replace(head=head)
        for head, group in groupby((it for it in late if it.mark), attrgetter("head"))
        for each in known.get(head & 0xFFFFFFFF, group)
    ]
    kept_up_to = walk.first_frame if on_stack else sure_frames
    return [it for it in at_tick if it.mark and it.head >> 32 < kept_up_to] + on_stack + in_heap
