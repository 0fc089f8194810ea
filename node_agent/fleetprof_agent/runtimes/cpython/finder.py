"""Finds the interpreter in each process that is sampled, and says why one cannot be read.

A process's program, and any library with "python" in its name, is inspected once by the worker. So
a renamed interpreter is found, and so is one that another program embeds.
"""

import functools
import re
import threading
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.process.binaries import VDSO, Binary
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes.cpython.builds import INSPECTION, Build, unpack_build
from fleetprof_agent.runtimes.cpython.layouts import LAYOUTS
from fleetprof_agent.runtimes.cpython.probe import MAX_PROCESSES, Probe
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.jobs import Outcome
from fleetprof_agent.worker.scheduler import JobScheduler

_MAX_CANDIDATES = 4
# Not an extension module, such as _json.cpython-312-x86_64-linux-gnu.so.
_NAMED_LIKE_PYTHON = re.compile(r"(?<!\.c)python[^/]*$")
_VERSION_IN_NAME = re.compile(r"python3\.([0-9]{1,2})(\.so[.0-9]*)?$")
_SUPPORTED = f"3.{min(LAYOUTS)} to 3.{max(LAYOUTS)}"


class Interpreter(NamedTuple):
    binary: Binary
    build: Build

    def is_loop(self, frame: Frame) -> bool:
        return (
            frame.binary == self.binary.path
            and frame.kind is FrameKind.NATIVE
            and self.build.in_loop(frame.offset)
        )


class _Waiting:
    """For one file's inspection."""

    def __init__(self) -> None:
        self.processes = WeakKeyDictionary[ProcessImage, ProcessKey]()
        self.done: Callable[[Outcome], None] | None = None
        self.has_failed = False


class Interpreters:
    """For any thread. Nothing here waits."""

    def __init__(self, scheduler: JobScheduler, probe: Probe, without_btf: str) -> None:
        self._scheduler, self._probe, self._without_btf = scheduler, probe, without_btf
        self._lock = threading.Lock()
        self._builds: dict[Identity, Build | None] = {}
        self._waiting: dict[Identity, _Waiting] = {}
        self._found = WeakKeyDictionary[ProcessImage, Interpreter]()
        self._left_out = WeakKeyDictionary[ProcessImage, bool]()

    def note(self, key: ProcessKey, image: ProcessImage) -> None:
        """Call when a process's mappings have been read."""
        for identity, binary in _candidates(image):
            with self._lock:
                is_known, build = identity in self._builds, self._builds.get(identity)
                if is_known:
                    remember(self._builds, identity, build)
                else:
                    self._waiting.setdefault(identity, _Waiting()).processes[image] = key
            if build:
                self._adopt(key, image, Interpreter(binary, build))
                return
            if not is_known:
                self._request(identity, binary, image)

    def review(self, is_sampling: bool) -> None:
        """Call now and then: it forgets what is gone, and asks again where an inspection failed."""
        with self._lock:
            self._waiting = {
                identity: waiting
                for identity, waiting in self._waiting.items()
                if is_sampling and waiting.processes
            }
            failed = [each for each in self._waiting.values() if each.has_failed]
            again = [pair for each in failed for pair in islice(each.processes.items(), 1)]
        self._probe.sweep(is_sampling)
        for image, key in again:
            self.note(key, image)

    def interpreter_of(self, image: ProcessImage | None) -> Interpreter | None:
        with self._lock:
            return self._found.get(image) if image else None

    def problem_of(self, image: ProcessImage | None) -> Problem | None:
        """Why a process that runs CPython has only native frames."""
        interpreter = self.interpreter_of(image)
        if image is None or interpreter is None:
            return None
        subject = f"{interpreter.binary.path} has only native frames"
        if what := interpreter.build.unsupported:
            return Problem(
                "PythonUnsupported",
                f"{subject}: it is {what}. Python frames need a 64-bit release build of CPython "
                f"{_SUPPORTED} with the GIL.",
            )
        if self._without_btf:
            return Problem(
                "PythonNeedsBTF",
                f"{subject}: Python frames need the kernel's BTF. Use a kernel with "
                "CONFIG_DEBUG_INFO_BTF, and no lockdown=confidentiality.",
            )
        if self._probe.failure:
            cause = f"the programs that read Python frames did not load. {self._probe.failure}"
            return Problem("PythonNotLoaded", f"{subject}: {cause}")
        if image in self._left_out:
            return Problem(
                "TooManyPythonProcesses",
                f"{subject} in some processes: those of {MAX_PROCESSES:,} are read already. "
                "Narrow the policies' targets.",
            )
        return None

    def _request(self, identity: Identity, binary: Binary, image: ProcessImage) -> None:
        """Each process asks, since the file is had through whichever of them still lives."""
        # The name is nearly always right, and compiling takes longer than the inspection.
        version = _VERSION_IN_NAME.search(binary.path)
        if version and int(version[1]) in LAYOUTS and not self._without_btf:
            self._probe.load()
        with self._lock:
            waiting = self._waiting.get(identity)
            if waiting is None:
                return
            waiting.has_failed = False
            done = waiting.done = waiting.done or functools.partial(self._inspected, identity)
        if not self._scheduler.request(binary, INSPECTION, done, image):
            waiting.has_failed = True

    def _inspected(self, identity: Identity, outcome: Outcome) -> None:
        build = unpack_build(outcome.content) if outcome.content else None
        with self._lock:
            waiting = self._waiting.get(identity, _Waiting())
            if not outcome.is_final:
                waiting.has_failed = True
                return
            remember(self._builds, identity, build)
            self._waiting.pop(identity, None)
            processes = list(waiting.processes.items()) if build else []
        for image, key in processes:
            self.note(key, image)

    def _adopt(self, key: ProcessKey, image: ProcessImage, interpreter: Interpreter) -> None:
        with self._lock:
            self._found[image] = interpreter
        if interpreter.build.unsupported or self._without_btf:
            return
        base, build = _base_address(image, interpreter), interpreter.build
        if base is None:
            return
        runtime = (base + build.code_offset + build.runtime) % 2**64
        loop = [(base + start, base + end) for start, end in build.loop]
        if not self._probe.add(key, build, runtime, loop):
            with self._lock:
                self._left_out[image] = True


def _candidates(image: ProcessImage) -> list[tuple[Identity, Binary]]:
    """The program comes first: it is mapped below its libraries."""
    files = {each.identity: each for *_, each in image.mappings if each.identity != VDSO}
    return [
        (identity, binary)
        for at, (identity, binary) in enumerate(pair for pair in files.items() if pair[0])
        if identity and (not at or _NAMED_LIKE_PYTHON.search(binary.path))
    ][:_MAX_CANDIDATES]


def _base_address(image: ProcessImage, interpreter: Interpreter) -> int | None:
    """Where the start of the file would be, by the mapping of its code."""
    binary, build = interpreter
    for start, end, offset, mapped in image.mappings:
        if mapped is binary and offset <= build.code_offset < offset + end - start:
            return start - offset
    return None
