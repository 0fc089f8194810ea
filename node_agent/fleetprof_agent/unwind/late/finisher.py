"""Walks each kept stack, asks for the table that it lacks, and walks it again when that has come.

Its memory is let go as soon as it is finished, its table has failed, or it has waited too long.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

from fleetprof_agent.bpfload.layout import shared, unpacker
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.unwind.late.live_pages import LivePages, Read, Span
from fleetprof_agent.unwind.late.memory import PAGE_BYTES, Pages, Room, SecretMemory
from fleetprof_agent.unwind.late.records import Sink
from fleetprof_agent.unwind.late.stack import LateStack
from fleetprof_agent.unwind.late.steps import Payers, Steps
from fleetprof_agent.unwind.late.walker import Walk, Walker
from fleetprof_agent.unwind.loaded_tables import LoadedTables
from fleetprof_agent.unwind.pages import entries_of, pages_of
from fleetprof_agent.unwind.stops import Stop, cause_of
from fleetprof_agent.worker.scheduler import JobScheduler

MAX_WAIT_S = 120.0
_MAX_STACK_BYTES = 8 << 20

_unpack_header = unpacker(shared.stack_header)

logger = logging.getLogger(__name__)


class Source(NamedTuple):
    """A thread that is asleep, whose other memory is still as it was. None of these may wait."""

    fetch: Callable[[Collection[int]], Future[Pages]]
    """Takes the addresses of pages, and gives those that can be read, or ReadError."""
    on_finished: Callable[[], None]


class Kept(NamedTuple):
    """All that a walk starts from."""

    start: Any
    """A struct kept_stack."""
    pages: Mapping[int, tuple[Hashable, SecretMemory]]
    """By address, each with a key that it shares only with pages that are the same."""
    take_record: Sink
    source: Source | None = None


class Runtimes(Protocol):
    def awaited(self, image: ProcessImage) -> Future[None] | None: ...

    def live_reader(self, image: ProcessImage) -> Read | None: ...


@dataclass(eq=False)
class _Process:
    """While it has stacks waiting, its files stay known to the kernel, though it may have gone."""

    image: ProcessImage
    files: list[int]
    mappings: Mapping[bytes, bytes]
    waiting: int = 0


@dataclass(eq=False)
class _Waiting:
    stack: LateStack
    kept: Kept
    process: _Process
    cgroup_id: int
    payers: Payers
    pages: Pages
    since_s: float = field(default_factory=time.monotonic)
    tried_files: set[int] = field(default_factory=set)
    was_walked: bool = False
    tried_pages: set[int] = field(default_factory=set)
    unread_for: Stop | None = None
    """Why no more of its memory can be had."""


class Finisher:
    """For any thread."""

    def __init__(
        self,
        programs: Programs,
        tables: LoadedTables,
        room: Room,
        runtimes: Runtimes,
        scheduler: JobScheduler,
        meter: Meter,
    ) -> None:
        self._programs, self._tables, self.room = programs, tables, room
        self._runtimes = runtimes
        self._live: tuple[_Process, LivePages] | None = None
        self._wake_writer = scheduler.awaited.notify
        self._steps = Steps(meter, scheduler.pace, self._after_steps)
        self._walker: Walker | None = None
        self._lock = threading.Lock()
        self._processes: dict[ProcessImage, _Process] = {}
        self._waiting: dict[_Waiting, None] = {}
        """Oldest first."""
        self._expected = 0
        self._has_finished_some = False

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._expected)

    def load(self) -> None:
        """Call once, when the runtimes have been linked. If it fails, no stack is finished."""
        try:
            self._walker = Walker(self._programs)
        except (OSError, ProblemError) as error:
            logger.error("could not load the program for late stacks", extra={"error": error})

    def expect(self, stacks: int) -> None:
        """For those whose memory has yet to come. Take it back once they are finished."""
        with self._lock:
            self._expected += stacks

    def add(self, stack: LateStack, kept: Kept, image: ProcessImage, uids: Sequence[str]) -> None:
        """Ask `room` first."""
        header = _unpack_header(stack.record)
        pages = {at: self.room.share(header.cgroup_id, *page) for at, page in kept.pages.items()}
        self.room.count(header.cgroup_id, 1)
        payers = Payers(tuple(uids), follows_rate=not kept.source)
        with self._lock:
            process = self._processes.get(image) or self._hold(header, image)
            process.waiting += 1
            each = _Waiting(
                stack, kept._replace(pages={}), process, header.cgroup_id, payers, pages
            )
            self._waiting[each] = None
        self._later(self._advance, each)

    def review(self) -> None:
        """Call now and then."""
        since_s = time.monotonic() - MAX_WAIT_S
        with self._lock:
            old = list(takewhile(lambda each: each.since_s < since_s, self._waiting))
        for each in old:
            self._later(self._finish, each)

    def close(self) -> None:
        self._steps.close()
        for each in list(self._waiting):
            self._finish(each)
        if self._walker:
            self._walker.close()

    def _hold(self, header: Any, image: ProcessImage) -> _Process:
        key = ProcessKey(header.pid, header.start_ns, header.exec_count, header.start_stack)
        files = [self._tables.hold(mapping.binary) for mapping in image.mappings]
        process = _Process(image, files, pages_of(key, 0, entries_of(image, files)))
        self._processes[image] = process
        return process

    def _later(
        self, step: Callable[[_Waiting], None], each: _Waiting, after: Future[Any] | None = None
    ) -> None:
        def run() -> None:
            try:
                if not each.stack.is_finished:
                    step(each)
            except Exception:
                logger.exception("could not finish a stack")
                self._finish(each)

        self._steps.add(run, each.payers, after)

    def _after_steps(self) -> None:
        self._live = None
        if self._walker:
            self._walker.forget()
        if self._has_finished_some:
            self._has_finished_some = False
            self._wake_writer()

    def _advance(self, each: _Waiting) -> None:
        # A sleeper is walked meanwhile, since it may wake.
        if (adopting := self._runtimes.awaited(each.process.image)) and not each.kept.source:
            self._later(self._advance, each, adopting)
            return
        read = None if each.kept.source else self._runtimes.live_reader(each.process.image)
        # What other stacks of the process wait for, this one would most likely lack too. But a JIT
        # compiler's frames are read at once, since they may not outlast the wait.
        may_wait = not (each.kept.source or (read and not each.was_walked))
        if may_wait and (coming := self._tables.coming(each.process.files)):
            self._later(self._advance, each, coming)
            return
        if not self._walker:
            self._finish(each)
            return
        walker = partial(
            self._walker.walk, each.stack.record, each.kept.start, each.pages, each.process.mappings
        )
        if read:
            walk = self._walk_with_live_pages(each, partial(walker, each.kept.take_record), read)
        else:
            walk = walker(each.kept.take_record if each.kept.source else None)
        each.was_walked = True
        each.stack.take(walk)
        if not (each.kept.source or each.kept.start.is_whole):
            each.stack.restate(Stop.UNREADABLE_STACK, Stop.TOO_DEEP_TO_KEEP)
        if self._wait_for_memory(each, walk) or self._wait_for_table(each, walk):
            return
        if adopting:
            self._later(self._advance, each, adopting)
        else:
            self._finish(each)

    def _walk_with_live_pages(
        self, each: _Waiting, walker: Callable[[list[Span]], Walk], read: Read
    ) -> Walk:
        process, live = self._live or (None, None)
        if not live or process is not each.process or live.since_s < each.since_s or live.is_full:
            live = LivePages(read)
        self._live = each.process, live
        stack = _own_stack(each)
        walk = walker(live.spans_outside(stack))
        while live.fetch([at for at in walk.missed if at not in stack]):
            walk = walker(live.spans_outside(stack))
        return walk

    def _wait_for_memory(self, each: _Waiting, walk: Walk) -> bool:
        wanted = walk.missed - each.tried_pages
        if not each.kept.source or not wanted or each.unread_for:
            return False
        if len(each.pages) >= shared.MAX_KEPT_SPANS:
            each.unread_for = Stop.TOO_DEEP_TO_KEEP
        elif not self.room.has_room(each.cgroup_id):
            each.unread_for = Stop.NO_ROOM_TO_KEEP
        if each.unread_for:
            return False
        each.tried_pages |= wanted

        def take(each: _Waiting) -> None:
            try:
                for address, page in fetched.result().items():
                    each.pages[address] = self.room.share(each.cgroup_id, page.address, page)
            except ReadError as error:
                each.unread_for = cause_of(error)
            self.room.count(each.cgroup_id, 0)
            self._advance(each)

        fetched = each.kept.source.fetch(wanted)
        self._later(take, each, fetched)
        return True

    def _wait_for_table(self, each: _Waiting, walk: Walk) -> bool:
        file, files, image = walk.lacked_file, each.process.files, each.process.image
        if file is None or file in each.tried_files or file not in files:
            return False
        each.tried_files.add(file)
        coming = self._tables.request(file, image.mappings[files.index(file)].binary, image)
        self._later(self._advance, each, coming)
        return True

    def _finish(self, each: _Waiting) -> None:
        each.pages.clear()
        self.room.count(each.cgroup_id, -1)
        with self._lock:
            del self._waiting[each]
            each.process.waiting -= 1
            if not each.process.waiting:
                del self._processes[each.process.image]
                self._tables.release(each.process.files)
        if each.unread_for:
            each.stack.blame(each.unread_for)
        each.stack.is_finished = self._has_finished_some = True
        if each.kept.source:
            each.kept.source.on_finished()


def _own_stack(each: _Waiting) -> range:
    """What was kept of it, and whatever lies beyond that."""
    start = end = min(each.pages, default=0)
    while end in each.pages:
        end += PAGE_BYTES
    return range(start, end if each.kept.start.is_whole else start + _MAX_STACK_BYTES)
