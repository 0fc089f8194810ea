"""The stacks that the kernel has sent, by id, each with the process image that it belongs to.

The kernel sends a stack once and then only counts its id, so the agent must remember it. To keep
that memory bounded, ids are salted with a seed. From time to time the agent starts a new table with
a new seed, the kernel sends afresh whatever is still running, and the old table is dropped whole.
"""

import os
import struct
import time
from collections.abc import Callable, Collection, Sequence
from ctypes import sizeof
from typing import Any, NamedTuple

from fleetprof.profiles.labels import process_labels
from fleetprof.profiles.model import FrameKind, Stack
from fleetprof_agent.bpfload.layout import shared, unpacker
from fleetprof_agent.collectors.processes import Processes
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.runtimes.registry import RuntimeTable
from fleetprof_agent.unwind.late.stack import LateStack
from fleetprof_agent.unwind.stops import Stop, stop_in

MAX_AGE_S = 300.0
MAX_BYTES = 24 << 20
_BYTES_PER_STACK = 400

_HEADER_BYTES = sizeof(shared.stack_header)
unpack_header = unpacker(shared.stack_header)
_RUNTIME_RECORD_BYTES = sizeof(shared.runtime_record)
unpack_runtime_record = unpacker(shared.runtime_record)
_ADDRESS = struct.Struct("Q")

OwnLabels = tuple[tuple[str, str], ...]
"""Names and values."""


class Nameless(NamedTuple):
    """The frames of a stack that have no name."""

    frames: int
    places: frozenset[tuple[str, FrameKind]]
    """Their binaries and kinds."""


class RawStack:
    """A stack as addresses. Equal only to itself."""

    __slots__ = (
        "_record",
        "_variants",
        "cgroup_id",
        "covered_by",
        "image",
        "labels",
        "late",
        "named",
        "nameless",
        "runtimes",
    )

    def __init__(
        self,
        record: bytes,
        image: ProcessImage | None,
        cgroup_id: int = 0,
        covered_by: Sequence[str] = (),
    ) -> None:
        self._record, self.cgroup_id = record, cgroup_id
        self.covered_by = covered_by
        """The policies whose targets included the process, if several did and any exports."""
        self.image = image
        self.runtimes: RuntimeTable | None = None
        self.late: LateStack | None = None
        """Where it was sampled before it could be unwound."""
        self.named: Stack | None = None
        """Filled in by whoever names it first."""
        self.nameless: Nameless | None = None
        """Of `named`, once that has been judged."""
        self.labels: OwnLabels = ()
        self._variants: dict[OwnLabels, RawStack] | None = None

    def labelled(self, labels: OwnLabels) -> "RawStack":
        """The variant with a collector's own labels, which is the same one each time.

        It is named on its own. So a kind whose names differ, if only by `trim`, needs some label.
        """
        if self._variants is None:
            self._variants = {}
        if labels not in self._variants:
            variant = self._variants[labels] = self._copy()
            variant.runtimes, variant.labels = self.runtimes, labels
        return self._variants[labels]

    def set_image(self, image: ProcessImage | None) -> None:
        """For one that is unfinished, and was counted before its process had been read."""
        for each in (self, *(self._variants or {}).values()):
            each.image = image

    def on_its_own(self, variants: Collection[OwnLabels]) -> "RawStack":
        """Once one of these is named, a copy that holds nothing that runtimes were sent."""
        known = self._variants or {}
        named = next(filter(None, (known[each].named for each in variants if each in known)), None)
        if named is None or self.runtimes is None:
            return self
        copy = self._copy()
        for each in variants:
            labels = process_labels(named.process, named.pid, named.pod, **dict(each))
            copy.labelled(each).named = Stack(named.frames, labels)
        return copy

    def _copy(self) -> "RawStack":
        copy = RawStack(self._record, self.image, self.cgroup_id, self.covered_by)
        copy.late = self.late
        return copy

    @property
    def is_finished(self) -> bool:
        return self.late is None or self.late.is_finished

    @property
    def first_sampled_ns(self) -> int:
        """By the monotonic clock. Zero if that is not known."""
        return int(unpack_header(self._record).sampled_ns)

    def decode(self) -> "Addresses":
        record = self.late.record if self.late else self._record
        header = unpack_header(record)
        words = memoryview(record)[_HEADER_BYTES:].cast("Q").tolist()
        name = header.name.partition(b"\0")[0].decode(errors="backslashreplace")
        flags, kernel_end = header.flags, header.kernel_frames
        return Addresses(
            self.image.name if self.image else name,
            header.pid,
            [] if flags & shared.STACK_WITHOUT_KERNEL else words[:kernel_end],
            words[kernel_end : kernel_end + header.user_frames],
            bool(flags & shared.STACK_TRUNCATED),
            bool(flags & shared.STACK_REACHED_NULL),
            stop_in(flags),
            words[len(words) - header.runtime_frames * shared.RUNTIME_FRAME_WORDS :],
            bool(flags & shared.STACK_BY_TABLES),
        )


class Addresses(NamedTuple):
    process: str
    pid: int
    kernel: list[int]
    user: list[int]
    truncated: bool
    reached_null: bool
    """Whether the unwind is known to have come to where the thread or fiber began."""
    stop: Stop | None = None
    """Why it ended early, where that is known. One by frame pointers may be whole even so."""
    runtime_words: Sequence[int] = ()
    """Each struct runtime_frame as three words. The first has the tag in its low half."""
    by_tables: bool = False


class StackTable:
    def __init__(self, processes: Processes, runtimes: RuntimeTable) -> None:
        self.processes, self.runtimes = processes, runtimes
        self.seed = int.from_bytes(os.urandom(8))
        self.stacks: dict[int, RawStack] = {}
        self._bytes = 0
        self._started_s = time.monotonic()

    @property
    def is_full(self) -> bool:
        return self._bytes + self.processes.size_bytes > MAX_BYTES or self.processes.is_full

    @property
    def is_old(self) -> bool:
        return time.monotonic() - self._started_s > MAX_AGE_S

    def add(
        self,
        header: Any,
        record: bytes,
        covered_by: Sequence[str],
        uids_in: Callable[[int], Sequence[str]],
    ) -> RawStack | None:
        """Returns the stack, if it is new."""
        if header.stack_id in self.stacks:
            return None
        image = None
        if header.user_frames and header.pid:
            (leaf,) = _ADDRESS.unpack_from(record, _HEADER_BYTES + 8 * header.kernel_frames)
            image = self.processes.image_for(header, leaf, uids_in)
        stack = self.stacks[header.stack_id] = RawStack(record, image, header.cgroup_id, covered_by)
        stack.runtimes = self.runtimes
        self._bytes += 2 * len(record) + _BYTES_PER_STACK
        return stack

    def add_runtime_record(self, record: bytes) -> None:
        header, content = unpack_runtime_record(record), record[_RUNTIME_RECORD_BYTES:]
        self._bytes += self.runtimes.add_record(header.runtime, header.id, content)
