"""Finds the interpreter in each sampled process, and has bpf/runtimes/cpython.c read its frames.

The worker finds a build's version, `_PyRuntime` and the code of its evaluation loop. In a sample,
BPF finds the thread's state and walks its frames, and sends each code object once. So the agent
never reads a process's memory: a process can't make it wait, and one that has exited is named.
"""

import re
from collections.abc import Sequence
from ctypes import c_uint64
from typing import NamedTuple

from fleetprof.api.reasons import StackReason
from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import MapType
from fleetprof_agent.process.binaries import Binary
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes.cpython.builds import INSPECTION, Build, unpack_build
from fleetprof_agent.runtimes.cpython.codes import Codes
from fleetprof_agent.runtimes.cpython.interleave import place_runs
from fleetprof_agent.runtimes.cpython.layouts import LAYOUTS
from fleetprof_agent.runtimes.inspections import Inspections
from fleetprof_agent.runtimes.interface import FrameNamer, Placement, RawFrames, Runtime
from fleetprof_agent.runtimes.probe import Probe
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.unwind.ranges import MAX_PROCESSES
from fleetprof_agent.worker.scheduler import JobScheduler

# Not an extension module, such as _json.cpython-312-x86_64-linux-gnu.so.
_NAMED_LIKE_PYTHON = re.compile(r"(?<!\.c)python[^/]*$")
_VERSION_IN_NAME = re.compile(r"python3\.([0-9]{1,2})(\.so[.0-9]*)?$")
_SUPPORTED = f"3.{min(LAYOUTS)} to 3.{max(LAYOUTS)}"
_THREADS = 4096


class Interpreter(NamedTuple):
    binary: Binary
    build: Build
    is_left_out: bool = False

    def is_loop(self, frame: Frame) -> bool:
        return (
            frame.binary == self.binary.path
            and frame.kind is FrameKind.NATIVE
            and self.build.in_loop(frame.offset)
        )


class CPython(Runtime):
    MAPS = (
        ("py_processes", MapType.HASH, MAX_PROCESSES, shared.cpython_process, shared.process_key),
        ("py_walk", MapType.PERCPU_ARRAY, 1, shared.cpython_walk),
        # It only spares a search: what falls out is found again.
        ("py_threads", MapType.LRU_HASH, _THREADS, shared.cpython_thread, c_uint64),
    )

    def __init__(self, scheduler: JobScheduler, probe: Probe) -> None:
        super().__init__(scheduler, probe)
        self._inspections = Inspections(
            scheduler, INSPECTION, _NAMED_LIKE_PYTHON, unpack_build, self._adopt
        )

    def note_process(self, key: ProcessKey, image: ProcessImage) -> None:
        for binary in self._inspections.note(key, image):
            # The name is nearly always right, and compiling takes longer than the inspection.
            if (version := _VERSION_IN_NAME.search(binary.path)) and int(version[1]) in LAYOUTS:
                self.probe.load()

    def new_namer(self) -> FrameNamer:
        return _Namer(self)

    def review(self, is_sampling: bool) -> None:
        self._inspections.review(is_sampling)

    def interpreter_of(self, image: ProcessImage) -> Interpreter | None:
        return image.runtime_state.get(self)

    def problem_of(self, image: ProcessImage) -> Problem | None:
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
        if interpreter.is_left_out:
            return Problem(
                StackReason.TOO_MANY_PYTHON_PROCESSES,
                f"{subject} in some processes: those of {MAX_PROCESSES:,} are read already. "
                "Narrow the policies' targets.",
            )
        return None

    def _adopt(self, key: ProcessKey, image: ProcessImage, binary: Binary, build: Build) -> None:
        image.runtime_state[self] = Interpreter(binary, build)
        if build.unsupported or self.probe.without_btf:
            return
        code = image.address_of(binary, build.code_offset)
        if code is None:
            return
        layout, shift = build.layout, code - build.code_offset
        offsets = shared.cpython_process(
            runtime=(code + build.runtime) % 2**64,
            minor=build.minor,
            frame_bytes=layout.frame_bytes,
            **layout._asdict(),
        )
        loop = [(start + shift, end + shift) for start, end in build.loop]
        if not self.probe.add(key, offsets, loop):
            image.runtime_state[self] = Interpreter(binary, build, is_left_out=True)


class _Namer(Codes):
    def __init__(self, runtime: CPython) -> None:
        super().__init__()
        self._runtime = runtime

    def place(
        self, image: ProcessImage | None, native: Sequence[Frame], is_whole: bool, raw: RawFrames
    ) -> Placement:
        """Not where BPF met them, since it can't tell a loop that has no Python frame yet."""
        interpreter = self._runtime.interpreter_of(image) if image else None
        loops = [at for at, each in enumerate(native) if interpreter and interpreter.is_loop(each)]
        flags = [position >> 32 for _, position in raw.words]
        return place_runs(loops, len(native), is_whole, self.frames(image, raw.words), flags)


RUNTIME = CPython
