"""Reads the stacks of the threads that a census has found.

A stack has its kernel frames at once, and is counted from then on. The rest is unwound late, on a
copy of the thread's stack. Whatever else the walk misses, such as an interpreter's frames, is
copied when it does. A process's threads share those pages, and only so many threads are in hand at
a time: the others are asleep, and can wait.

Each process is first tried from the reader's thread. Only if that does not hang does the engine's
thread read its mappings, which takes the same lock.
"""

import contextlib
import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakValueDictionary

from fleetprof_agent.bpfload.layout import layout_of, shared
from fleetprof_agent.collectors.collector import Context
from fleetprof_agent.collectors.offcpu.blocks import View, Wait
from fleetprof_agent.collectors.offcpu.iterator import Sleeper
from fleetprof_agent.collectors.offcpu.thread_memory import SleepingThread
from fleetprof_agent.collectors.stacks import RawStack, StackTable
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.process.reader import Reader
from fleetprof_agent.unwind.late.finisher import Kept, Source
from fleetprof_agent.unwind.late.memory import PAGE_BYTES, Pages, SecretMemory
from fleetprof_agent.unwind.late.stack import LateStack
from fleetprof_agent.unwind.stops import Stop, StoppedError, cause_of, stop_in, with_stop

_IN_HAND, _LEAST_IN_HAND = 512, 4
"""For all tenants together, and for each."""
_SETTLED_AT_ONCE = 256
_MAX_UNREAD, _MAX_UNREAD_PER_TENANT = 12288, 8192
"""Each takes under 3 KB. Those beyond are read by a later census."""
_FIRST_COPY_BYTES = 32 << 10
_RED_ZONE_BYTES = 128
_THREAD_BYTES = 2048
"""From its thread pointer on, where a runtime may have the thread's state."""
_LAST_WAIT_S = 0.25
_MAY_PASS = (Stop.TABLE_NOT_READY, Stop.NO_ROOM_TO_KEEP, Stop.MEMORY_NOT_READ)
_HEADER = layout_of(shared.stack_header)

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Process:
    """As one census found it."""

    table: StackTable
    tenant: Hashable
    image: ProcessImage | None = None
    uids: set[str] = field(default_factory=set)
    """Empty until it has been tried."""
    deferred: list[Callable[[], None]] | None = field(default_factory=list)
    """What waits for its image. None once the engine has looked for that."""
    pages: WeakValueDictionary[tuple[int, int], SecretMemory] = field(
        default_factory=WeakValueDictionary
    )
    """By their addresses, and by how many threads had been found when they were copied."""
    found: int = 0


@dataclass(eq=False, slots=True)
class _Thread:
    sleeper: Sleeper
    view: View
    waits: Sequence[Wait]
    process: _Process
    stack: RawStack
    late: LateStack

    @property
    def uids(self) -> list[str]:
        return [each.uid for each in self.waits]

    @property
    def memory(self) -> SleepingThread:
        sighting, marker, _, header, _ = self.sleeper
        return SleepingThread(header.pid, marker.thread, sighting.switches)


class SleepingStacks:
    """Its public methods are for the engine's thread, which `wake` must have call `advance`."""

    def __init__(self, context: Context, wake: Callable[[], None]) -> None:
        self._meter, self._scheduler = context.meter, context.scheduler
        self._finisher, self._wake = context.finisher, wake
        self._reader = Reader()
        self._processes: dict[tuple[int, int, int, int], _Process] = {}
        self._untried = 0
        self._tried = SimpleQueue[tuple[_Thread, Future[None]]]()
        """With the first thread of each process."""
        self._finished = deque[_Thread]()
        self._alike: dict[tuple[bytes, tuple[str, ...]], RawStack] = {}
        self._started_ns = 0
        self._lock = threading.Lock()
        self._queues = defaultdict[Hashable, deque[_Thread]](deque)
        self._in_hand = defaultdict[Hashable, int](int)
        self._unread = Counter[Hashable]()
        self._is_closed = False
        self.has_failed = False
        """Whether a stack is incomplete for a cause that may pass. The census resets it."""

    def start_afresh(self, now_ns: int) -> None:
        """Call before and after each census. Mappings are read again if they are older."""
        self._processes, self._started_ns = {}, now_ns

    def read(
        self,
        sleeper: Sleeper,
        view: View,
        waits: Sequence[Wait],
        covering: Sequence[str],
        table: StackTable,
    ) -> None:
        """Gives these waits of one thread their stack."""
        header = sleeper.header._replace(announced_ns=self._started_ns)
        has_user_stack = bool(header.start_stack and sleeper.sighting.ip)
        record = _first_record(sleeper._replace(header=header), view, has_user_stack)
        stack = RawStack(record, None, header.cgroup_id, covering)
        for each in waits:
            each.stack, each.view, each.is_to_be_read_again = stack, view, False
        if not has_user_stack:
            return
        stack.late, stack.runtimes = LateStack(record), table.runtimes
        key = (header.pid, header.start_ns, header.exec_count, table.seed)
        tenant = self._scheduler.tenant_of(header.cgroup_id)
        process = self._processes.setdefault(key, _Process(table, tenant))
        process.found += 1
        thread = _Thread(sleeper, view, waits, process, stack, stack.late)
        self._finisher.expect(1)
        with self._lock:
            self._unread[tenant] += 1
            is_full = self._unread[tenant] > _MAX_UNREAD_PER_TENANT
            is_full |= self._unread.total() > _MAX_UNREAD
        if is_full:
            self._give_up(thread, Stop.NO_ROOM_TO_KEEP)
            self._let_go(thread)
            return
        if not process.uids:
            self._untried += 1
            tried = self._submit(thread, thread.memory.try_memory)
            tried.add_done_callback(partial(self._hand_to_engine, thread))
        process.uids.update(thread.uids)
        self._with_image(process, lambda: stack.set_image(process.image))
        with self._lock:
            self._queues[tenant].append(thread)
        self._take_in_hand(tenant)

    @property
    def has_work(self) -> bool:
        return not self._tried.empty() or self._must_settle

    @property
    def _must_settle(self) -> bool:
        return len(self._finished) >= (_SETTLED_AT_ONCE if self._unread else 1)

    def advance(self) -> None:
        """Takes one short step."""
        self.settle()
        if not self._tried.empty():
            self._take_image(*self._tried.get())

    def settle(self) -> None:
        """Call before counting."""
        while self._finished:
            self._settle(self._finished.popleft())

    def wait_for_images(self) -> None:
        """Call when the engine may be about to stop. The rest goes on without it."""
        until_s = time.monotonic() + _LAST_WAIT_S
        while self._untried and (not self._tried.empty() or time.monotonic() < until_s):
            with contextlib.suppress(Empty):
                self._take_image(*self._tried.get(timeout=max(until_s - time.monotonic(), 0)))

    def close(self) -> None:
        self._is_closed = True

    def _hand_to_engine(self, first: _Thread, tried: Future[None]) -> None:
        self._tried.put((first, tried))
        self._wake()

    def _take_image(self, first: _Thread, tried: Future[None]) -> None:
        self._untried -= 1
        process = first.process
        if not _cause_of(tried):
            with self._meter.preparing_for(process.uids, self._scheduler.pace):
                process.image = process.table.processes.image_for(
                    first.late.header, first.sleeper.sighting.ip, lambda _: list(process.uids)
                )
        with self._lock:
            deferred, process.deferred = process.deferred, None
        for step in deferred or ():
            step()

    def _with_image(self, process: _Process, step: Callable[[], None]) -> None:
        with self._lock:
            if process.deferred is not None:
                process.deferred.append(step)
                return
        step()

    def _take_in_hand(self, tenant: Hashable, done: int = 0) -> None:
        with self._lock:
            queue = self._queues[tenant]
            share = max(_IN_HAND // len(self._queues), _LEAST_IN_HAND)
            count = min(len(queue), max(share - self._in_hand[tenant] + done, 0))
            taken = [queue.popleft() for _ in range(count)]
            self._in_hand[tenant] += count - done
            if not self._in_hand[tenant]:
                del self._in_hand[tenant], self._queues[tenant]
        for each in taken:
            copied = self._submit(each, partial(self._copy_stack, each))
            copied.add_done_callback(partial(self._wait_for_image, each))

    def _copy_stack(self, thread: _Thread) -> Pages:
        sighting, header = thread.sleeper.sighting, thread.sleeper.header
        if not self._finisher.room.has_room(header.cgroup_id):
            raise StoppedError(Stop.NO_ROOM_TO_KEEP)
        sp, pointer = sighting.sp, sighting.thread_pointer
        ends = (at for at in (header.start_stack + 8, pointer) if at > sp)
        end = min([*ends, sp + _FIRST_COPY_BYTES])
        spans = ((sp - _RED_ZONE_BYTES, end), (pointer, pointer + _THREAD_BYTES))
        return thread.memory.copy(
            {at for start, end in spans for at in range(start & -PAGE_BYTES, end, PAGE_BYTES)}
        )

    def _wait_for_image(self, thread: _Thread, copied: Future[Pages]) -> None:
        self._with_image(thread.process, partial(self._unwind, thread, copied))

    def _unwind(self, thread: _Thread, copied: Future[Pages]) -> None:
        image, cause = thread.process.image, _cause_of(copied)
        if cause or not image or self._is_closed:
            self._give_up(thread, cause or Stop.MEMORY_NOT_READ)
            self._put_down(thread)
            return
        sleeper, view, process = thread.sleeper, thread.view, thread.process
        start = shared.kept_stack(
            by_tables=shared.STACK_BY_TABLES * (view.unwind != "FramePointer"),
            depth_wanted=view.depth,
            may_guess=view.unwind != "Dwarf",
            thread_pointer=sleeper.sighting.thread_pointer,
            registers=tuple(memoryview(sleeper.registers).cast("Q")),
        )
        pages = {at: (page.address, page) for at, page in copied.result().items()}
        source = Source(
            lambda addresses: self._submit(thread, partial(_copy_more, thread, addresses)),
            partial(self._put_down, thread),
        )
        kept = Kept(start, pages, process.table.add_runtime_record, source)
        self._finisher.add(thread.late, kept, image, thread.uids)

    def _put_down(self, thread: _Thread) -> None:
        self._let_go(thread)
        self._take_in_hand(thread.process.tenant, done=1)

    def _let_go(self, thread: _Thread) -> None:
        self._finisher.expect(-1)
        self._finished.append(thread)
        with self._lock:
            self._unread -= Counter([thread.process.tenant])
        if self._must_settle:
            self._wake()

    def _give_up(self, thread: _Thread, cause: Stop) -> None:
        thread.late.give_up(cause)
        self._scheduler.awaited.notify()

    def _settle(self, thread: _Thread) -> None:
        """Threads that wait in one place share a stack from here on."""
        key = (thread.late.record, tuple(thread.stack.covered_by))
        alike = self._alike.setdefault(key, thread.stack)
        has_failed = stop_in(thread.late.header.flags) in _MAY_PASS
        self.has_failed |= has_failed
        for each in thread.waits:
            if each.stack is thread.stack:
                each.stack, each.is_to_be_read_again = alike, has_failed
        if not (self._finished or self._unread):
            self._alike = {}

    def _submit(self, thread: _Thread, read: Callable[[], Any]) -> Future[Any]:
        def run() -> Any:
            if self._is_closed:
                raise StoppedError(Stop.TABLE_NOT_READY)
            with self._meter.preparing_for(thread.uids, self._scheduler.pace):
                return read()

        return self._reader.submit(thread.process.tenant, thread.sleeper.header.pid, run)


def _first_record(sleeper: Sleeper, view: View, has_user_stack: bool) -> bytes:
    """Its kernel frames, and the user frame that called the kernel."""
    flags, frames = shared.STACK_REACHED_NULL, sleeper.kernel_frames
    if has_user_stack:
        flags = shared.STACK_BY_TABLES * (view.unwind != "FramePointer")
        flags = with_stop(flags, Stop.TABLE_NOT_READY)
        frames += sleeper.sighting.ip.to_bytes(8, "little")
    flags |= shared.STACK_WITHOUT_KERNEL * (not view.kernel_stacks)
    return _HEADER.pack(*sleeper.header._replace(flags=flags, user_frames=has_user_stack)) + frames


def _copy_more(thread: _Thread, addresses: Collection[int]) -> Pages:
    """A page that was copied after this thread was found shows it as it still is."""
    known, found = thread.process.pages, thread.process.found
    pages = {at: page for at in addresses if (page := known.get((at, found)))}
    pages |= thread.memory.copy([at for at in addresses if at not in pages])
    known.update({(at, found): page for at, page in pages.items()})
    return pages


def _cause_of(read: Future[Any]) -> Stop | None:
    error = read.exception()
    if error is None or isinstance(error, ReadError):
        return cause_of(error) if error else None
    logger.error("could not read a sleeping thread", exc_info=error)
    return Stop.MEMORY_NOT_READ
