"""The part that is the same for each runtime whose BPF code must be told of its processes.

The worker recognises one of a process's files. `adopt` then reads the process for what BPF needs,
and is tried again for as long as the runtime is starting. The first process loads the BPF code.

An adoption also serves the process's relatives by fork, which have its addresses. A portable one
serves any process of that program in the cgroup too. So a worker or a script that lives for less
than an adoption takes has its frames even so. See `unwind/ranges.py`.
"""

import contextlib
import logging
import platform
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from fleetprof.api.reasons import StackReason
from fleetprof_agent.process.binaries import Binary
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.memory import LiveMemory, ProcessMemory, ReadError
from fleetprof_agent.process.stat import ProcessKey, read_stat
from fleetprof_agent.runtimes.interface import Runtime
from fleetprof_agent.runtimes.probe import Probe
from fleetprof_agent.runtimes.recognition import Recognised
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.unwind.late.finisher import MAX_WAIT_S
from fleetprof_agent.unwind.ranges import MAX_PROCESSES, AdoptedKey, Range
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler

STARTING_S = 20.0
"""A runtime that takes longer to start is tried only now and then, and no stack waits for it."""
_LEAST_RETRY_S = 0.02
_CHECKS_PER_REVIEW = 128
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class NotReadyError(ReadError):
    """The runtime has yet to set up what is needed."""


class UnsupportedError(ReadError):
    """Its message is what the process runs, with the version: "Ruby 2.7"."""


class Found(NamedTuple):
    image: ProcessImage
    binary: Binary
    """The file that holds the runtime."""
    build: Any
    """What its `inspection.py` gave. An error that a malformed one causes is caught."""
    bias: int
    """What turns one of the file's own addresses into the process's."""
    previous: Any = None
    """The `state` of the process's last adoption."""


class Adoption(NamedTuple):
    offsets: Any
    """The struct that BPF looks up."""
    ranges: Sequence[Range] = ()
    """The code that the runtime unwinds."""
    state: Any = None
    """For its namer."""
    is_portable: bool = False
    """`offsets` holds for any process of this program, given the walk's `program_shift`."""


@dataclass(eq=False)
class _Process:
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


class AdoptingRuntime(Runtime, ABC):
    """For any thread."""

    LANGUAGE: ClassVar[str]
    SUPPORTED: ClassVar[str]
    """As in "Ruby 3.1 to 4.0"."""
    LIBRARIES: ClassVar[re.Pattern[str]]
    """The usual paths of the files that hold it, programs too. A program is found by any name."""
    INSPECTION_VERSION: ClassVar[int] = 1
    """Raise it whenever its `inspection.py` would answer differently."""
    MACHINES: ClassVar[Sequence[str]] = ("x86_64",)
    READS_LATE: ClassVar[bool] = False
    """Its frames are on the native stack, so a copy of that can be read after the sample."""

    def __init__(self, scheduler: JobScheduler, probe: Probe) -> None:
        super().__init__(scheduler, probe)
        self._lock = threading.RLock()
        self._processes: dict[int, _Process] = {}
        self._timer: threading.Timer | None = None

    @abstractmethod
    def adopt(self, memory: ProcessMemory, found: Found) -> Adoption:
        """On the reader's thread, and again whenever the process has mapped more code.

        Raises NotReadyError or UnsupportedError. Any other ReadError counts as the first.
        """

    def libraries_of(self, program: Path) -> Iterable[Path]:
        """Where a launcher of this runtime will find it, if it is not linked with it."""
        return ()

    def found_in(self, image: ProcessImage | int) -> Found | None:
        """Takes an image, or the PID of a process that lives."""
        process = self._process_of(image)
        return process.found if process else None

    def state_of(self, image: ProcessImage | int) -> Any:
        """None unless this very process has been adopted."""
        process = self._process_of(image)
        return process.adoption.state if process and process.adoption else None

    def read(
        self, image: ProcessImage | int, job: Callable[[LiveMemory], Result]
    ) -> Future[Result]:
        """Runs a job on the reader's thread, at the cost of the process's policies."""
        if (process := self._process_of(image)) is None:
            failed = Future[Result]()
            failed.set_exception(ReadError("the process is not known"))
            return failed
        owner, scheduler = process.found.image.owner, self.scheduler

        def run() -> Result:
            with (
                self.probe.meter.preparing_within(owner.policies, scheduler.pace),
                contextlib.closing(LiveMemory(process.key)) as memory,
            ):
                return job(memory)

        return scheduler.reader.submit(scheduler.tenant_of(owner.cgroup_id), process.key.pid, run)

    def wait_for(self, future: Future[Any], pending: Pending) -> None:
        """For a namer's `prepare`."""
        if not future.done():
            self.scheduler.awaited.add(future)
            future.add_done_callback(self.scheduler.awaited.discard)
            pending.add(future)

    def take(self, key: ProcessKey, image: ProcessImage, binary: Binary, file: Recognised) -> None:
        """The process has a file of this runtime. Of several, the first counts."""
        if (address := image.address_of(binary, file.code_offset)) is None:
            return
        found = Found(image, binary, file.build, address - file.code_address)
        if not key.pid:  # A command that has yet to run.
            image.runtime_state[self] = _Process(key, found, None, 0, decided=self.probe.load())
            return
        with self._lock:
            process = self._processes.get(key.pid)
            if not process or process.key.start_stack != key.start_stack:
                self._forget(key.pid)
                program = next(it.binary for it in image.mappings if it.binary.identity)
                sizes = file.sizes if program is binary else None
                process = _Process(key, found, sizes, file.code_address)
                process.came_before_reader = not self.probe.map_bytes
                if len(self._processes) >= MAX_PROCESSES:
                    self.review(is_sampling=True)
                if len(self._processes) < MAX_PROCESSES:
                    self._processes[key.pid] = process
            image.runtime_state[self] = process
            if process.found.binary.identity == binary.identity:
                process.found = found
                self._try(process)

    def decided(self, image: ProcessImage) -> Future[None] | None:
        """Done once the kernel reads the process's frames, or is not about to."""
        process = self._process_of(image)
        return process.decided if process else None

    def reads_late(self, image: ProcessImage) -> bool:
        process = self._process_of(image)
        return bool(self.READS_LATE and process and process.adoption)

    def is_reserved(self, image: ProcessImage, address: int) -> bool:
        process = self._process_of(image)
        ranges = process.adoption.ranges if process and process.adoption else ()
        return any(start <= address < end for start, end in ranges)

    def problem_of(self, image: ProcessImage) -> Problem | None:
        if (process := self._process_of(image)) is None:
            return None
        subject = f"It has no {self.LANGUAGE} frames"
        if isinstance(process.error, UnsupportedError):
            what = "".join(filter(str.isprintable, str(process.error)[:200]))
            message = f"{subject}: it runs {what}. They need {self.SUPPORTED}."
            return Problem(StackReason.RUNTIME_UNSUPPORTED, message)
        if self.probe.without_btf:
            remedy = "Use a kernel with CONFIG_DEBUG_INFO_BTF, and no lockdown=confidentiality."
            message = f"{subject}: they need the kernel's BTF. {remedy}"
            return Problem(StackReason.RUNTIME_NEEDS_BTF, message)
        if self.probe.failure:
            message = f"{subject}: the programs that read them did not load. {self.probe.failure}"
            return Problem(StackReason.RUNTIME_NOT_LOADED, message)
        if process.ended_unread:
            message = (
                f"{subject}: it ended before the agent had read its runtime. That is slow only "
                "the first time, so profile it again."
            )
            return Problem(StackReason.RUNTIME_NOT_READ, message)
        if process.error and process.decided.done() and not process.key.is_gone:
            message = f"{subject}: {process.error}. The agent tries again."
            return Problem(StackReason.RUNTIME_NOT_READ, message)
        return None

    def why_unnamed(self, image: ProcessImage, policy: str) -> Problem | None:
        """A process that is read needs no perf map, and so is not asked for one."""
        if not ((process := self._process_of(image)) and process.adoption) or self.problem_of(
            image
        ):
            return None
        return Problem(
            StackReason.RUNTIME_NOT_READ,
            f"Some of its generated code has no names: it ran before the agent could read its "
            f"{self.LANGUAGE} frames, or a library compiled it. If that passes, nothing is needed.",
        )

    def review(self, is_sampling: bool) -> None:
        """Many processes are checked in turn, over several calls."""
        with self._lock:
            # Its stacks may be waiting for a table.
            may_linger = self.READS_LATE and len(self._processes) < MAX_PROCESSES // 2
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
                self.probe.remove_all()
            elif any(each.adoption for each in self._processes.values()):
                self.probe.load()  # If that has failed.

    def _process_of(self, image: ProcessImage | int) -> _Process | None:
        if isinstance(image, int):
            return self._processes.get(image)
        process: _Process | None = image.runtime_state.get(self)
        return process

    def _forget(self, pid: int) -> None:
        if process := self._processes.pop(pid, None):
            self.probe.remove(AdoptedKey.of_process(process.key))
            _finish(process.decided)

    def _try(self, process: _Process) -> None:
        if not process.is_in_hand:
            process.is_in_hand, process.retry_at_s, found = True, None, process.found
            adopting = self.read(found.image, partial(self._adopt, process, found))
            adopting.add_done_callback(partial(self._tried, process, found))

    def _adopt(self, process: _Process, found: Found, memory: ProcessMemory) -> None:
        if platform.machine() not in self.MACHINES:
            raise UnsupportedError(f"on {platform.machine()}, and not {' or '.join(self.MACHINES)}")
        previous = process.adoption.state if process.adoption else None
        try:
            adoption = self.adopt(memory, found._replace(previous=previous))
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
            self.probe.add(AdoptedKey.of_process(key), offsets, ranges, start)
            if any(sizes):
                self.probe.add(AdoptedKey.of_family(key, sizes), offsets, ranges, start)
            if any(sizes) and is_portable and (cgroup_id := found.image.owner.cgroup_id):
                self.probe.add(AdoptedKey.of_program(cgroup_id, sizes), offsets, (), start)

    def _tried(self, process: _Process, found: Found, adopting: Future[None]) -> None:
        error = adopting.exception()
        if error and not isinstance(error, ReadError):
            logger.error("could not adopt a process", exc_info=error)
        with self._lock:
            process.is_in_hand = False
            process.error = error if isinstance(error, Exception) and not process.adoption else None
            age_s = time.monotonic() - process.found_at_s
            is_starting = error and not isinstance(error, UnsupportedError) and age_s < STARTING_S
            if is_starting:
                self.probe.load()
            if process.found is not found:
                self._try(process)
            elif is_starting and not process.key.is_gone:
                process.retry_at_s = time.monotonic() + max(age_s / 4, _LEAST_RETRY_S)
                self._retry_soon()
            elif error:
                self._decide(process)
            if not error:
                self.probe.load().add_done_callback(lambda _: self._decide(process))

    def _decide(self, process: _Process) -> None:
        """A relative's adoption may have served one that has gone, but not before any could."""
        if not process.decided.done():
            needed_its_own = process.came_before_reader or (self.READS_LATE and process.error)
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
