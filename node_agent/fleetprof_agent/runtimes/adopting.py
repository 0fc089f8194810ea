"""The base of each runtime whose BPF code must be told of its processes.

The worker recognises one of a process's files. `adopt` then reads the process for what BPF needs,
and is tried again for as long as the runtime is starting. The first process loads the BPF code.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, ClassVar

from fleetprof.api.reasons import StackReason
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.memory import LiveMemory, ProcessMemory
from fleetprof_agent.runtimes.adopter import Adopter, Result
from fleetprof_agent.runtimes.adoption import Adoption, Found, UnsupportedError
from fleetprof_agent.runtimes.interface import Runtime
from fleetprof_agent.runtimes.probe import Probe
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler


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
        self.adopter = Adopter(self, scheduler, probe)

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
        process = self.adopter.process_of(image)
        return process.found if process else None

    def state_of(self, image: ProcessImage | int) -> Any:
        """None unless this very process has been adopted."""
        process = self.adopter.process_of(image)
        return process.adoption.state if process and process.adoption else None

    def read(
        self, image: ProcessImage | int, job: Callable[[LiveMemory], Result]
    ) -> Future[Result]:
        """Runs a job on the reader's thread, at the cost of the process's policies."""
        return self.adopter.read(image, job)

    def wait_for(self, future: Future[Any], pending: Pending) -> None:
        """For a namer's `prepare`."""
        if not future.done():
            self.scheduler.awaited.add(future)
            future.add_done_callback(self.scheduler.awaited.discard)
            pending.add(future)

    def decided(self, image: ProcessImage) -> Future[None] | None:
        """Done once the kernel reads the process's frames, or is not about to."""
        process = self.adopter.process_of(image)
        return process.decided if process else None

    def reads_late(self, image: ProcessImage) -> bool:
        process = self.adopter.process_of(image)
        return bool(self.READS_LATE and process and process.adoption)

    def is_reserved(self, image: ProcessImage, address: int) -> bool:
        process = self.adopter.process_of(image)
        ranges = process.adoption.ranges if process and process.adoption else ()
        return any(start <= address < end for start, end in ranges)

    def problem_of(self, image: ProcessImage) -> Problem | None:
        if (process := self.adopter.process_of(image)) is None:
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
        process = self.adopter.process_of(image)
        if not (process and process.adoption) or self.problem_of(image):
            return None
        return Problem(
            StackReason.RUNTIME_NOT_READ,
            f"Some of its generated code has no names: it ran before the agent could read its "
            f"{self.LANGUAGE} frames, or a library compiled it. If that passes, nothing is needed.",
        )

    def review(self, is_sampling: bool) -> None:
        self.adopter.review(is_sampling)
