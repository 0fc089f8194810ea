"""Names and places the frames that bpf/runtimes/cpython.c has read.

In a sample, BPF finds the thread's state and its version's layout by itself, walks its frames, and
sends each code object once. So a process has frames from its first sample, and one that has exited
is named. For a thread that was found asleep, the same code runs on copies of its pages.

The worker finds the build's version, and the code of its evaluation loop. Naming waits for that: it
says where the frames go among the native ones, and whether the kernel was right to read them. If no
file holds an interpreter that the worker knows, or none can be had, the kernel's checks have to do.
"""

import re
from collections.abc import Sequence
from ctypes import c_uint32
from typing import NamedTuple

from fleetprof.api.reasons import StackReason
from fleetprof.profiles.model import Frame
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import MapType
from fleetprof_agent.process.binaries import Binary
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes.cpython.builds import INSPECTION, Build, unpack_build
from fleetprof_agent.runtimes.cpython.codes import Codes
from fleetprof_agent.runtimes.cpython.layouts import LAYOUTS
from fleetprof_agent.runtimes.cpython.loops import Loops, find_loops
from fleetprof_agent.runtimes.inspections import Inspections
from fleetprof_agent.runtimes.interface import FrameNamer, Placement, RawFrames, Runtime
from fleetprof_agent.runtimes.interleave import place_runs
from fleetprof_agent.runtimes.probe import Probe
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler

# Not an extension module, such as _json.cpython-312-x86_64-linux-gnu.so.
_NAMED_LIKE_PYTHON = re.compile(r"(?<!\.c)python[^/]*$")
_SUPPORTED = f"3.{min(LAYOUTS)} to 3.{max(LAYOUTS)}"
_PROCESSES = 1024
_WAS_WITHHELD = "python frames were withheld"


class Interpreter(NamedTuple):
    binary: Binary
    build: Build


class CPython(Runtime):
    MAPS = (
        ("py_processes", MapType.LRU_HASH, _PROCESSES, c_uint32, shared.process_key),
        ("py_layouts", MapType.ARRAY, shared.MAX_PYTHON_LAYOUTS, shared.cpython_layout),
        ("py_walk", MapType.PERCPU_ARRAY, 1, shared.cpython_walk),
    )
    IS_IN_HEAP = True
    # The newest first, since trying one from before 3.12 may take a search.
    LAYOUTS = tuple(
        shared.cpython_layout(minor=minor, frame_bytes=layout.frame_bytes, **layout._asdict())
        for minor, layout in sorted(LAYOUTS.items(), reverse=True)
    )

    def __init__(self, scheduler: JobScheduler, probe: Probe) -> None:
        super().__init__(scheduler, probe)
        self._inspections = Inspections(
            scheduler, INSPECTION, _NAMED_LIKE_PYTHON, unpack_build, self._adopt
        )

    def note_process(self, key: ProcessKey, image: ProcessImage) -> None:
        self._inspections.note(key, image)

    def new_namer(self) -> FrameNamer:
        return _Namer(self)

    def review(self, is_sampling: bool) -> None:
        self._inspections.review(is_sampling)

    def interpreter_of(self, image: ProcessImage) -> Interpreter | None:
        return image.runtime_state.get(self)

    def wait_for_interpreter(self, image: ProcessImage, pending: Pending) -> None:
        """For a process that has Python frames."""

        def look_further(pending: Pending) -> None:
            if not self.is_undecided(image) and not self.interpreter_of(image):
                self._inspections.note_other_files(image)
                self._inspections.wait_for(image, pending)

        if self.is_undecided(image):
            self._inspections.wait_for(image, pending, look_further)
        else:
            look_further(pending)

    def is_undecided(self, image: ProcessImage) -> bool:
        """Whether an inspection may yet find the process's interpreter."""
        return bool(self._inspections.unanswered(image)) and not self.interpreter_of(image)

    def problem_of(self, image: ProcessImage) -> Problem | None:
        if _WAS_WITHHELD in image.runtime_state and self.is_undecided(image):
            return Problem(
                StackReason.PYTHON_NOT_INSPECTED,
                "It has only native frames until the agent has read which build of CPython it "
                "runs. If that lasts, raise budget.maxCPUTax, or the agent's memory limit.",
            )
        if (interpreter := self.interpreter_of(image)) is None:
            return None
        subject = f"{interpreter.binary.path} has only native frames"
        if what := interpreter.build.unsupported:
            return Problem(
                StackReason.PYTHON_UNSUPPORTED,
                f"{subject}: it is {what}. Python frames need a 64-bit release build of CPython "
                f"{_SUPPORTED} with the GIL.",
            )
        if self.probe.without_btf:
            return Problem(
                StackReason.PYTHON_NEEDS_BTF,
                f"{subject}: Python frames need the kernel's BTF. Use a kernel with "
                "CONFIG_DEBUG_INFO_BTF, and no lockdown=confidentiality.",
            )
        if self.probe.failure:
            cause = f"the programs that read Python frames did not load. {self.probe.failure}"
            return Problem(StackReason.PYTHON_NOT_LOADED, f"{subject}: {cause}")
        return None

    def _adopt(self, key: ProcessKey, image: ProcessImage, binary: Binary, build: Build) -> None:
        """Of several in one process, the first counts."""
        image.runtime_state.setdefault(self, Interpreter(binary, build))
        if not build.unsupported:
            self.probe.point_out(key)
            self.probe.load()  # If that failed at the start.


class _Namer(Codes):
    def __init__(self, runtime: CPython) -> None:
        super().__init__()
        self._runtime = runtime

    def prepare(self, image: ProcessImage, pending: Pending) -> None:
        self._runtime.wait_for_interpreter(image, pending)

    def place(
        self, image: ProcessImage | None, native: Sequence[Frame], is_whole: bool, raw: RawFrames
    ) -> Placement:
        if image and self._runtime.is_undecided(image):
            image.runtime_state[_WAS_WITHHELD] = True
            return Placement({}, is_final=False)
        interpreter = self._runtime.interpreter_of(image) if image else None
        flags = [position >> 32 for _, position in raw.words]
        if interpreter and interpreter.build.minor != flags[0] >> shared.PYTHON_MINOR_SHIFT:
            return Placement({})
        loops, handlers = (
            find_loops(native, interpreter.binary.path, interpreter.build)
            if interpreter
            else Loops()
        )
        placement = place_runs(loops, len(native), is_whole, self.frames(image, raw.words), flags)
        placement.runs.update((at, []) for at in handlers if at + 1 in placement.runs)
        # A later image of the process may have the interpreter's file.
        return placement._replace(is_final=bool(interpreter or not image))


RUNTIME = CPython
