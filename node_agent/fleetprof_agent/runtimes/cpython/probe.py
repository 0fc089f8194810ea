"""The functions of bpf/runtimes/cpython.c, their maps, and the processes that they may read.

None of it exists until the first interpreter is seen. Compiling takes a second or two, in a thread
of its own; the processes that are added meanwhile wait for it.
"""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable
from ctypes import c_uint64
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes.cpython.builds import Build
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import ProblemError, explaining_refusals
from fleetprof_agent.unwind.ranges import CodeRanges, Range

MAX_PROCESSES = 2048
RETRY_S = 240.0
_THREADS = 4096
_CHECKS_PER_SWEEP = 128
TAG = 1

logger = logging.getLogger(__name__)


class Probe:
    """For any thread. Only `close` waits."""

    def __init__(self, ranges: CodeRanges, meter: Meter) -> None:
        self._ranges, self._meter = ranges, meter
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._loader: threading.Thread | None = None
        self._load_at_s = 0.0
        self._entries: dict[ProcessKey, Any] = {}
        self._map: Map | None = None
        self.map_bytes = 0
        self.failure = ""
        """Why the programs could not be loaded."""

    @property
    def pids(self) -> set[int]:
        """The processes whose frames the kernel reads now."""
        with self._lock:
            return {key.pid for key in self._entries} if self._map else set()

    def add(self, key: ProcessKey, build: Build, runtime: int, loop: list[Range]) -> bool:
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
            if not self._ranges.claim(key, TAG, loop):
                return False
            self._entries[key] = entry
            if self._map:
                self._map.set(shared.process_key(*key), entry)
        self.load()
        return True

    def load(self) -> None:
        """Starts to, unless that is done, under way, or has failed lately."""
        with self._lock:
            if time.monotonic() >= self._load_at_s:
                self._load_at_s = float("inf")
                self._loader = threading.Thread(target=self._load, name="cpython", daemon=True)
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
                self._ranges.release(key, TAG)
                if self._entries.pop(key, None) is not None and self._map:
                    self._map.delete(shared.process_key(*key))

    def _load(self) -> None:
        try:
            with self._meter.preparing(), explaining_refusals(), contextlib.ExitStack() as made:
                maps = _create_maps(made.callback)
                self._ranges.load(TAG, "cpython", list(maps.values()))
                with self._lock:
                    for key, entry in self._entries.items():
                        maps["py_processes"].set(shared.process_key(*key), entry)
                    self._map, self._resources = maps["py_processes"], made.pop_all()
            self.map_bytes, self.failure = sum(each.bytes for each in maps.values()), ""
            logger.info("loaded the BPF programs for CPython")
        except ProblemError as error:
            self.failure, self._load_at_s = error.problem.message, time.monotonic() + RETRY_S
            logger.warning("could not load the BPF programs for CPython", extra={"error": error})


def _create_maps(at_end: Callable[..., object]) -> dict[str, Map]:
    maps = {}
    for name, *shape in (
        ("py_walk", MapType.PERCPU_ARRAY, 1, shared.cpython_walk),
        ("py_processes", MapType.HASH, MAX_PROCESSES, shared.cpython_process, shared.process_key),
        # It only spares a search: what falls out is found again.
        ("py_threads", MapType.LRU_HASH, _THREADS, shared.cpython_thread, c_uint64),
    ):
        maps[name] = Map(name, *shape)
        at_end(maps[name].close)
    return maps
