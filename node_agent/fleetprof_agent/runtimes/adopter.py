"""Has one runtime adopt its processes, tries again while they start, and forgets them.

An adoption also serves the process's relatives by fork, which have its addresses. A portable one
serves any process of that program in the cgroup too. So a worker or a script that lives for less
than an adoption takes has its frames even so. See `unwind/ranges.py`.
"""

import contextlib
import logging
import platform
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import ClassVar, Protocol, TypeVar

from fleetprof_agent.process.binaries import Binary
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.memory import LiveMemory, ProcessMemory, ReadError
from fleetprof_agent.process.stat import ProcessKey, read_stat
from fleetprof_agent.runtimes.adoption import Adoption, Found, UnsupportedError
from fleetprof_agent.runtimes.probe import Probe
from fleetprof_agent.runtimes.recognition import Recognised
from fleetprof_agent.unwind.late.finisher import MAX_WAIT_S
from fleetprof_agent.unwind.ranges import MAX_PROCESSES, AdoptedKey
from fleetprof_agent.worker.scheduler import JobScheduler

STARTING_S = 20.0
"""A runtime that takes longer to start is tried only now and then, and no stack waits for it."""
_LEAST_RETRY_S = 0.02
_CHECKS_PER_REVIEW = 128
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class Reads(Protocol):
    MACHINES: ClassVar[Sequence[str]]
    READS_LATE: ClassVar[bool]

    def adopt(self, memory: ProcessMemory, found: Found) -> Adoption: ...


@dataclass(eq=False)
class Process:
    key: ProcessKey
    found: Found
    sizes: tuple[int, int] | None
    """Of the program's code and data, if the runtime's file is the program."""
    code_address: int
    adoption: Adoption | None = None
    error: Exception | None = None
    is_in_hand: bool = False
    came_before_reader: bool = False
    ended_unread: bool = False
    found_at_s: float = field(default_factory=time.monotonic)
    retry_at_s: float | None = None
    gone_at_s: float | None = None
    decided: Future[None] = field(default_factory=Future)


class Adopter:
    """For any thread."""

    def __init__(self, runtime: Reads, scheduler: JobScheduler, probe: Probe) -> None:
        self._runtime, self._scheduler, self._probe = runtime, scheduler, probe
        self._lock = threading.RLock()
        self._processes: dict[int, Process] = {}
        self._timer: threading.Timer | None = None

    def read(
        self, image: ProcessImage | int, job: Callable[[LiveMemory], Result]
    ) -> Future[Result]:
        if (process := self.process_of(image)) is None:
            failed = Future[Result]()
            failed.set_exception(ReadError("the process is not known"))
            return failed
        owner, scheduler = process.found.image.owner, self._scheduler

        def run() -> Result:
            with (
                self._probe.meter.preparing_within(owner.policies, scheduler.pace),
                contextlib.closing(LiveMemory(process.key)) as memory,
            ):
                return job(memory)

        return scheduler.reader.submit(scheduler.tenant_of(owner.cgroup_id), process.key.pid, run)

    def take(self, key: ProcessKey, image: ProcessImage, binary: Binary, file: Recognised) -> None:
        """The process has a file of this runtime. Of several, the first counts."""
        if (address := image.address_of(binary, file.code_offset)) is None:
            return
        found = Found(image, binary, file.build, address - file.code_address)
        if not key.pid:  # A command that has yet to run.
            image.runtime_state[self._runtime] = Process(
                key, found, None, 0, decided=self._probe.load()
            )
            return
        with self._lock:
            process = self._processes.get(key.pid)
            if not process or process.key.start_stack != key.start_stack:
                self._forget(key.pid)
                program = next(it.binary for it in image.mappings if it.binary.identity)
                sizes = file.sizes if program is binary else None
                process = Process(key, found, sizes, file.code_address)
                process.came_before_reader = not self._probe.map_bytes
                if len(self._processes) >= MAX_PROCESSES:
                    self.review(is_sampling=True)
                if len(self._processes) < MAX_PROCESSES:
                    self._processes[key.pid] = process
            image.runtime_state[self._runtime] = process
            if process.found.binary.identity == binary.identity:
                process.found = found
                self._try(process)

    def review(self, is_sampling: bool) -> None:
        """Many processes are checked in turn, over several calls."""
        with self._lock:
            # Its stacks may be waiting for a table.
            may_linger = self._runtime.READS_LATE and len(self._processes) < MAX_PROCESSES // 2
            most = _CHECKS_PER_REVIEW if is_sampling else None
            for pid, process in list(islice(self._processes.items(), most)):
                self._processes[pid] = self._processes.pop(pid)
                if not is_sampling:
                    self._forget(pid)
                elif process.key.is_gone:
                    process.gone_at_s = process.gone_at_s or time.monotonic()
                    if not may_linger or process.gone_at_s + MAX_WAIT_S < time.monotonic():
                        self._forget(pid)
                elif process.error and not isinstance(process.error, UnsupportedError):
                    self._try(process)
            if not is_sampling:
                self._probe.remove_all()
            elif any(each.adoption for each in self._processes.values()):
                self._probe.load()  # If that has failed.

    def process_of(self, image: ProcessImage | int) -> Process | None:
        if isinstance(image, int):
            return self._processes.get(image)
        process: Process | None = image.runtime_state.get(self._runtime)
        return process

    def _forget(self, pid: int) -> None:
        if process := self._processes.pop(pid, None):
            self._probe.remove(AdoptedKey.of_process(process.key))
            _finish(process.decided)

    def _try(self, process: Process) -> None:
        if not process.is_in_hand:
            process.is_in_hand, process.retry_at_s, found = True, None, process.found
            adopting = self.read(found.image, partial(self._adopt, process, found))
            adopting.add_done_callback(partial(self._tried, process, found))

    def _adopt(self, process: Process, found: Found, memory: ProcessMemory) -> None:
        if platform.machine() not in (machines := self._runtime.MACHINES):
            raise UnsupportedError(f"on {platform.machine()}, and not {' or '.join(machines)}")
        previous = process.adoption.state if process.adoption else None
        try:
            adoption = self._runtime.adopt(memory, found._replace(previous=previous))
        except _MALFORMED as error:
            logger.debug("could not make sense of a runtime", exc_info=True)
            raise UnsupportedError("a build with an unknown layout") from error
        key, stat = process.key, read_stat(process.key.pid)
        if stat and stat.code and key.matches(stat):
            sizes, start = (len(stat.code), len(stat.data)), stat.code.start
        else:
            sizes, start = process.sizes or (0, 0), found.bias + process.code_address
        with self._lock:
            process.adoption = adoption
            if self._processes.get(key.pid) is not process:
                raise ReadError(f"the agent reads {MAX_PROCESSES:,} such processes already")
            offsets, ranges, _, is_portable = adoption
            self._probe.add(AdoptedKey.of_process(key), offsets, ranges, start)
            if any(sizes):
                self._probe.add(AdoptedKey.of_family(key, sizes), offsets, ranges, start)
            if any(sizes) and is_portable and (cgroup_id := found.image.owner.cgroup_id):
                self._probe.add(AdoptedKey.of_program(cgroup_id, sizes), offsets, (), start)

    def _tried(self, process: Process, found: Found, adopting: Future[None]) -> None:
        error = adopting.exception()
        if error and not isinstance(error, ReadError):
            logger.error("could not adopt a process", exc_info=error)
        with self._lock:
            process.is_in_hand = False
            process.error = error if isinstance(error, Exception) and not process.adoption else None
            age_s = time.monotonic() - process.found_at_s
            is_starting = error and not isinstance(error, UnsupportedError) and age_s < STARTING_S
            if is_starting:
                self._probe.load()
            if process.found is not found:
                self._try(process)
            elif is_starting and not process.key.is_gone:
                process.retry_at_s = time.monotonic() + max(age_s / 4, _LEAST_RETRY_S)
                self._retry_soon()
            elif error:
                self._decide(process)
            if not error:
                self._probe.load().add_done_callback(lambda _: self._decide(process))

    def _decide(self, process: Process) -> None:
        """A relative's adoption may have served one that has gone, but not before any could."""
        if not process.decided.done():
            needed_its_own = process.came_before_reader or (
                self._runtime.READS_LATE and process.error
            )
            process.ended_unread = bool(needed_its_own) and process.key.is_gone
            _finish(process.decided)

    def _retry_soon(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(_LEAST_RETRY_S, self._retry)
            self._timer.daemon = True
            self._timer.start()

    def _retry(self) -> None:
        with self._lock:
            self._timer = None
            for process in list(self._processes.values()):
                if process.retry_at_s and process.retry_at_s <= time.monotonic():
                    self._try(process)
                elif process.retry_at_s:
                    self._retry_soon()


def _finish(future: Future[None]) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_result(None)
