"""The agent's BPF programs: those of each collector, with the node's runtimes linked in.

A collector's filter stays on its hook, and reaches its record program through a program array of
one slot. That one holds the unwinders and every runtime as functions, so a sample takes one tail
call however deep or mixed its stack is. A new runtime is linked into a new record program, which
takes the slot between two samples.

Where the kernel has no BTF, or refuses what reads its structs, timers get reduced programs. The
agent holds only descriptors, so all programs go when it does.
"""

import contextlib
import os
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fleetprof.api.reasons import FailureReason, NoticeReason
from fleetprof_agent.bpfload import linker
from fleetprof_agent.bpfload.btf import kernel_offsets
from fleetprof_agent.bpfload.compiler import compiled
from fleetprof_agent.bpfload.layout import BPF_FOLDER
from fleetprof_agent.bpfload.libbpf import Map, MapType, ProgramType
from fleetprof_agent.system import host
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.worker.disk import DiskCache

HOST_CONSTANTS = ("CLOCK_TICK_NS", "BOOTTIME_OFFSET_NS")
NAMESPACE_CONSTANTS = ("PID_NAMESPACE_INODE", "PID_NAMESPACE_DEVICE")
STACK_SOURCES = (
    "collectors/stack.c",
    "unwind/user_stack.c",
    "unwind/frame_pointers.c",
    "unwind/tables.c",
    "unwind/guesses.c",
    "unwind/instructions.c",
    "unwind/keep.c",
    "unwind/late.c",
    "unwind/vmas.c",
    "unwind/listing.c",
)
"""Compiled with the first collector, since starting BCC takes as long as compiling them."""
_LATE = "late_walk"


def collector_sources(name: str) -> tuple[str, ...]:
    return tuple(sorted(f"collectors/{each.name}" for each in BPF_FOLDER.glob(f"*/{name}*.c")))


def runtime_sources(name: str, is_in_heap: bool) -> tuple[str, ...]:
    return f"unwind/{'heap_runtimes' if is_in_heap else 'handover'}.c", f"runtimes/{name}.c"


class _Parts(NamedTuple):
    """What a program is linked from."""

    functions: dict[str, bytes]
    constants: dict[str, int]
    maps: list[Map]

    def plus(self, other: "_Parts") -> "_Parts":
        return _Parts(
            self.functions | other.functions,
            self.constants | other.constants,
            self.maps + other.maps,
        )


class Programs:
    """For any thread. Loading takes a second or two, and raises ProblemError.

    The maps that it is given stay their owners', who keep them open for as long as it loads.
    """

    def __init__(self, maps: Sequence[Map], disk: DiskCache | None, meter: Meter) -> None:
        self._disk, self._meter = disk, meter
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._common = _Parts({}, _host_constants(), list(maps))
        self._collectors: dict[str, tuple[ProgramType, _Parts]] = {}
        self.recorders: dict[str, Map] = {}
        """Each collector's program array."""
        self.edition = 0
        """Goes up with each runtime."""
        self.without_btf = ""
        """Why the reduced programs were loaded, which read no kernel structs."""
        try:
            self._common.constants.update(kernel_offsets())
        except LookupError as error:
            self.without_btf = str(error)

    def load_collector(
        self,
        name: str,
        kind: ProgramType,
        maps: Sequence[Map] = (),
        offsets: Mapping[str, int] | None = None,
    ) -> dict[str, int]:
        """Loads bpf/collectors/NAME*.c. Returns the descriptors of the programs to attach."""
        own = _Parts({}, dict(offsets or {}), list(maps))
        with self._lock:
            try:
                return self._load_collector(name, kind, own)
            except ProblemError as error:
                can_reduce = kind is ProgramType.PERF_EVENT and not self._collectors
                if (
                    error.problem.reason != FailureReason.PROGRAM_REFUSED
                    or self.without_btf
                    or not can_reduce
                ):
                    raise
                # Lockdown, for one, forbids reading kernel memory and allows the rest.
                self.without_btf = f"the kernel refused the programs that use it: {error}"
            self._common = self._common._replace(constants=_host_constants())
            return self._load_collector(name, kind, own)

    def load_beside(self, collector: str, name: str, kind: ProgramType) -> int:
        """A program of a loaded collector that is not of the same kind as its others."""
        with self._lock:
            parts = self._common.plus(self._collectors[collector][1])
            return _load(name, parts, kind, self._resources)

    def add_runtime(self, tag: int, name: str, maps: Sequence[Map], is_in_heap: bool) -> None:
        """Links bpf/runtimes/NAME.c into every collector, now and later, or else into none."""
        if self.without_btf:
            raise ProblemError(NoticeReason.NO_BTF, self.without_btf)
        functions = self._compile(runtime_sources(name, is_in_heap), self._common.constants)
        functions[f"{'heap_' * is_in_heap}runtime_{tag}"] = functions.pop(f"{name}_unwind")
        with self._lock, contextlib.ExitStack() as loaded:
            common, fds = self._common.plus(_Parts(functions, {}, list(maps))), {}
            for collector, (kind, own) in self._collectors.items():
                fds[collector] = _load(f"{collector}_record", common.plus(own), kind, loaded)
            for collector, fd in fds.items():
                self.recorders[collector].set(0, fd)
            self._common = common
            self.edition += 1

    def load_late(self, maps: Sequence[Map]) -> int:
        """The program of bpf/unwind/late.c, with these maps in place of their namesakes.

        A tick may interrupt it, so it has its own of all per-CPU room. The caller closes it.
        """
        with self._lock:
            common = self._common
        with contextlib.ExitStack() as passing:
            room = [
                passing.enter_context(contextlib.closing(each.for_one_cpu()))
                for each in common.maps
                if each.kind is MapType.PERCPU_ARRAY
            ]
            program = linker.link(_LATE, *common.plus(_Parts({}, {}, [*room, *maps])))
            return linker.load(_LATE, program, ProgramType.RAW_TRACEPOINT)

    def close(self) -> None:
        with self._lock:
            self._collectors.clear()
            self._resources.close()

    def _load_collector(self, name: str, kind: ProgramType, own: _Parts) -> dict[str, int]:
        sources = (*collector_sources(name), *(() if self._collectors else STACK_SOURCES))
        functions = self._compile(sources, self._common.constants | own.constants)
        common = self._common.plus(_Parts(functions, {}, []))
        with contextlib.ExitStack() as kept, contextlib.ExitStack() as passing:
            recorder = Map("recorder", MapType.PROG_ARRAY, 1)
            kept.callback(recorder.close)
            own = own._replace(maps=[*own.maps, recorder])
            parts, record = common.plus(own), f"{name}_record"
            recorder.set(0, _load(record, parts, kind, passing))
            others = [each for each in functions if each.startswith(f"{name}_") and each != record]
            fds = {each: _load(each, parts, kind, kept) for each in others}
            self._resources.push(kept.pop_all())
        self._common, self._collectors[name] = common, (kind, own)
        self.recorders[name] = recorder
        return fds

    def _compile(self, sources: Sequence[str], constants: Mapping[str, int]) -> dict[str, bytes]:
        functions, cpu_ns = compiled(sources, constants, self._disk)
        self._meter.add_child_preparation(cpu_ns)
        return functions


def _load(name: str, parts: _Parts, kind: ProgramType, holder: contextlib.ExitStack) -> int:
    live = {each: code for each, code in parts.functions.items() if not each.startswith("late_")}
    fd = linker.load(name, linker.link(name, *parts._replace(functions=live)), kind)
    holder.callback(os.close, fd)
    return fd


def _host_constants() -> dict[str, int]:
    values = (host.CLOCK_TICK_NS, host.boottime_offset_ns())
    constants = dict(zip(HOST_CONSTANTS, values, strict=True))
    if namespace := host.nested_pid_namespace():
        device = os.major(namespace.st_dev) << 20 | os.minor(namespace.st_dev)
        constants.update(zip(NAMESPACE_CONSTANTS, (namespace.st_ino, device), strict=True))
    return constants
