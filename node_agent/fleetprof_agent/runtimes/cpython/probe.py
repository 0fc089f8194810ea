"""The programs of bpf/cpython.c, their maps, and the processes that they may read.

None of it exists until the first interpreter is seen. Compiling takes a second or two, in a thread
of its own; the processes that are added meanwhile wait for it.
"""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from ctypes import c_uint64
from typing import Any, NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType, ProgramType
from fleetprof_agent.bpfload.linker import load_programs
from fleetprof_agent.collectors.maps import Maps
from fleetprof_agent.collectors.offcpu.hook import Hook
from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.runtimes.cpython.builds import Build
from fleetprof_agent.system.host import CLOCK_TICK_NS
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import ProblemError, explaining_refusals
from fleetprof_agent.worker.disk import DiskCache

MAX_PROCESSES = 2048
RETRY_S = 240.0
_THREADS = 4096
_CHECKS_PER_SWEEP = 128
_FIRST_PROGRAM = "cpython_thread"
_STAGES = {
    "cpython_walk": shared.CPYTHON_STAGE_WALK,
    "cpython_identify": shared.CPYTHON_STAGE_IDENTIFY,
}

logger = logging.getLogger(__name__)


class ProcessKey(NamedTuple):
    """The fields of struct cpython_key. A fork, an exec or a reused PID has another."""

    pid: int
    start_ns: int
    exec_count: int
    start_stack: int

    @property
    def is_gone(self) -> bool:
        stat = read_stat(self.pid)
        # The stack's address reads as zero once the first thread has exited.
        return (
            stat is None
            or stat.exited
            or stat.start_ticks != self.start_ns // CLOCK_TICK_NS
            or stat.start_stack not in (self.start_stack, 0)
        )


class Probe:
    """For any thread. Only `close` waits."""

    def __init__(self, maps: Maps, meter: Meter, disk: DiskCache | None = None) -> None:
        self._shared_maps, self._meter, self._disk = maps, meter, disk
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._loader: threading.Thread | None = None
        self._load_at_s = 0.0
        self._entries: dict[ProcessKey, Any] = {}
        self._map: Map | None = None
        self._maps: dict[str, Map] = {}
        self._hook: Hook | None = None
        self.map_bytes = 0
        self.failure = ""
        """Why the programs could not be loaded."""

    @property
    def pids(self) -> set[int]:
        """The processes whose frames the kernel reads now."""
        with self._lock:
            return {key.pid for key in self._entries} if self._map else set()

    def add(self, key: ProcessKey, build: Build, runtime: int) -> bool:
        """Has the kernel read this process's frames. False if there is no room for it."""
        layout = build.layout
        entry = shared.cpython_process(
            runtime=runtime, minor=build.minor, frame_bytes=layout.frame_bytes, **layout._asdict()
        )
        if key not in self._entries and len(self._entries) >= MAX_PROCESSES:
            self.sweep()
        with self._lock:
            if key not in self._entries and len(self._entries) >= MAX_PROCESSES:
                return False
            self._entries[key] = entry
            if self._map:
                self._map.set(shared.cpython_key(*key), entry)
        self.load()
        return True

    def load(self) -> None:
        """Starts to, unless that is done, under way, or has failed lately."""
        with self._lock:
            if time.monotonic() >= self._load_at_s:
                self._load_at_s = float("inf")
                self._loader = threading.Thread(target=self._load, name="cpython", daemon=True)
                self._loader.start()

    def serve(self, hook: Hook) -> None:
        """Has blocks get Python frames too, from now on or as soon as ticks do."""
        with self._lock:
            self._hook = hook
            if self._map:
                self._loader = threading.Thread(target=self._serve, name="cpython", daemon=True)
                self._loader.start()

    def sweep(self, is_sampling: bool = True) -> None:
        """Removes processes that are gone. Many are checked in turn, over several calls."""
        with self._lock:
            keys = list(itertools.islice(self._entries, _CHECKS_PER_SWEEP if is_sampling else None))
            for key in keys:
                self._entries[key] = self._entries.pop(key)
        self._remove([key for key in keys if not is_sampling or key.is_gone])

    def close(self) -> None:
        with self._lock:
            loader = self._loader
            self._load_at_s = float("inf")
        if loader:
            loader.join()
        with self._lock:
            self._map, self._load_at_s = None, float("inf")
            self._resources.close()

    def _remove(self, keys: list[ProcessKey]) -> None:
        with self._lock:
            for key in keys:
                if self._entries.pop(key, None) is not None and self._map:
                    self._map.delete(shared.cpython_key(*key))

    def _load(self) -> None:
        try:
            with self._meter.preparing(), explaining_refusals(), contextlib.ExitStack() as made:
                maps = _create_maps(made.callback)
                self._load_into(maps, self._shared_maps, made.callback)
                with self._lock:
                    for key, entry in self._entries.items():
                        maps["py_processes"].set(shared.cpython_key(*key), entry)
                    self._map, self._resources = maps["py_processes"], made.pop_all()
                    self._maps, hook = maps, self._hook
            self.map_bytes, self.failure = sum(each.bytes for each in maps.values()), ""
            logger.info("loaded the BPF programs for CPython")
            if hook:
                self._serve()
        except ProblemError as error:
            self.failure, self._load_at_s = error.problem.message, time.monotonic() + RETRY_S
            logger.warning("could not load the BPF programs for CPython", extra={"error": error})

    def _serve(self) -> None:
        assert self._hook is not None
        try:
            with self._meter.preparing(), explaining_refusals():
                stages = Map("py_stages", MapType.PROG_ARRAY, len(_STAGES))
                at_end = self._resources.callback
                at_end(stages.close)
                self._load_into({**self._maps, stages.name: stages}, self._hook, at_end)
        except ProblemError as error:
            self.failure = f"For OffCPU: {error.problem.message}"
            logger.warning("could not load the BPF programs for CPython", extra={"error": error})

    def _load_into(
        self, maps: dict[str, Map], chain: Maps | Hook, at_end: Callable[..., object]
    ) -> None:
        named = [*chain.named_in_programs, *maps.values()]
        kind = ProgramType.RAW_TRACEPOINT if isinstance(chain, Hook) else ProgramType.PERF_EVENT
        programs = load_programs("cpython.c", [_FIRST_PROGRAM, *_STAGES], named, self._disk, kind)
        self._meter.add_child_preparation(programs.cpu_ns)
        for fd in programs.fds.values():
            at_end(os.close, fd)
        if programs.without_btf:
            raise ProblemError("NoBTF", programs.without_btf)
        for name, stage in _STAGES.items():
            maps["py_stages"].set(stage, programs.fds[name])
        chain.stages.set(shared.STAGE_INTERPRETER, programs.fds[_FIRST_PROGRAM])


def _create_maps(at_end: Callable[..., object]) -> dict[str, Map]:
    maps = {}
    for name, *shape in (
        ("py_stages", MapType.PROG_ARRAY, len(_STAGES)),
        ("py_walk", MapType.PERCPU_ARRAY, 1, shared.cpython_walk),
        ("py_processes", MapType.HASH, MAX_PROCESSES, shared.cpython_process, shared.cpython_key),
        # It only spares a search: what falls out is found again.
        ("py_threads", MapType.LRU_HASH, _THREADS, shared.cpython_thread, c_uint64),
    ):
        maps[name] = Map(name, *shape)
        at_end(maps[name].close)
    return maps
