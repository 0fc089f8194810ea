"""A stack that is finished late, as those who wait for it see it."""

from array import array
from ctypes import sizeof
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.unwind.late.walker import Walk
from fleetprof_agent.unwind.stops import Stop, stop_in, with_stop

_HEADER_BYTES = sizeof(shared.stack_header)


class LateStack:
    """One thread changes it, and any may read it."""

    __slots__ = ("is_finished", "record")

    def __init__(self, record: bytes) -> None:
        self.record = record
        """A RECORD_STACK, with as much as is known so far."""
        self.is_finished = False

    @property
    def header(self) -> Any:
        return shared.stack_header.from_buffer_copy(self.record)

    def take(self, walk: Walk) -> None:
        """An interpreter's frames are not on the stack, so those that were read at once stay."""
        header = self.header
        words = array("Q", self.record[_HEADER_BYTES:])
        earlier = words[len(words) - header.runtime_frames * shared.RUNTIME_FRAME_WORDS :]
        runtime_words = max(walk.runtime_words, earlier, key=len)
        header.flags = walk.flags | header.flags & shared.STACK_WITHOUT_KERNEL
        header.user_frames = len(walk.user)
        header.runtime_frames = len(runtime_words) // shared.RUNTIME_FRAME_WORDS
        words[header.kernel_frames :] = array("Q", [*walk.user, *runtime_words])
        self.record = bytes(header) + words.tobytes()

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
