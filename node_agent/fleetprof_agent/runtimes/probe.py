"""A runtime's BPF code, its maps, and the processes that it may read.

That of a runtime whose frames are in the heap is loaded before anything is sampled. Of another,
none exists until its first process is seen, so a node that has none pays nothing. Compiling then
takes a second or two, in a thread of its own.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import ProblemError, explaining_refusals
from fleetprof_agent.unwind.ranges import MAX_ENTRIES, MAX_SHARED, AdoptedKey, CodeRanges, Range

RETRY_S = 240.0

MapShape = tuple[str, MapType, int, *tuple[Any, ...]]
"""The arguments of a `Map`."""

logger = logging.getLogger(__name__)


def processes_map(name: str, offsets: Any) -> MapShape:
    """The first of an adopting runtime's maps, which holds each process's struct of this type."""
    return name, MapType.HASH, MAX_ENTRIES, offsets, shared.adopted_key


class Probe:
    """For any thread. Only `attach` and `close` wait. `layouts` are for a runtime in the heap."""

    def __init__(
        self,
        name: str,
        tag: int,
        shapes: Sequence[MapShape],
        meter: Meter,
        layouts: Sequence[Any] | None = None,
    ) -> None:
        self.tag = tag
        """By which BPF knows the runtime. Zero for one with no BPF file."""
        self._name, self._shapes, self.meter, self._layouts = name, shapes, meter, layouts
        self._lock = threading.RLock()
        self._resources = contextlib.ExitStack()
        self._loading = Future[None]()
        self._loading.set_result(None)
        self._load_at_s = math.inf
        self._offsets: dict[AdoptedKey, Any] = {}
        self._map: Map | None = None
        self._programs: Programs
        self._ranges: CodeRanges
        self.map_bytes = 0
        self.without_btf = self.failure = ""
        """Why it can never be loaded, and why it last could not be."""

    def attach(self, programs: Programs, ranges: CodeRanges) -> None:
        """If its code is needed at once and can't be loaded, that is only noted in `failure`."""
        self._programs, self._ranges, self.without_btf = programs, ranges, programs.without_btf
        if self.without_btf:
            return
        if self._layouts is None:
            self._load_at_s = 0.0
        else:
            self._load()

    def add(self, key: AdoptedKey, offsets: Any, ranges: Sequence[Range], start: int) -> None:
        """Has the kernel read these processes' frames. `start` is that of the program's code."""
        with self._lock:
            shared_keys = [each for each in self._offsets if not each.pid] if not key.pid else []
            if key not in self._offsets and len(shared_keys) >= MAX_SHARED:
                self.remove(shared_keys[0])
            self._offsets.pop(key, None)
            self._offsets[key] = offsets
            if self._map:
                self._map.set(shared.adopted_key(*key), offsets)
            if not self._ranges.claim(key, self.tag, ranges, start):
                self.remove(key)

    def remove(self, key: AdoptedKey) -> None:
        with self._lock:
            if self._offsets.pop(key, None) is not None:
                self._ranges.release(key, self.tag)
                if self._map:
                    self._map.delete(shared.adopted_key(*key))

    def remove_all(self) -> None:
        with self._lock:
            for key in list(self._offsets):
                self.remove(key)

    def point_out(self, key: ProcessKey) -> None:
        """For a runtime in the heap: a process of its own, though no sample may have shown that."""
        with self._lock:
            if self._map:
                self._map.set(shared.process_key(*key), 1)

    def load(self) -> Future[None]:
        """Starts to, unless that is done, under way, or has failed lately. It ends either way."""
        with self._lock:
            if time.monotonic() >= self._load_at_s:
                self._load_at_s = math.inf
                loader = ThreadPoolExecutor(1, thread_name_prefix=self._name)
                self._loading = loader.submit(self._load)
                loader.shutdown(wait=False)
            return self._loading

    def close(self) -> None:
        with self._lock:
            loading, self._load_at_s = self._loading, math.inf
        loading.result()
        with self._lock:
            self._map, self._load_at_s = None, math.inf
            self._resources.close()

    def _load(self) -> None:
        about = {"runtime": self._name}
        try:
            with self.meter.preparing(), explaining_refusals(), contextlib.ExitStack() as made:
                maps = _create_maps(self._shapes, made.callback)
                if self._layouts is None:
                    self._ranges.load(self.tag, self._name, maps)
                else:
                    for index, layout in enumerate(self._layouts):
                        maps[1].set(index, layout)
                    self._programs.add_runtime(self.tag, self._name, maps, is_in_heap=True)
                with self._lock:
                    self._resources = made.pop_all()
                    for key, offsets in self._offsets.items():
                        maps[0].set(shared.adopted_key(*key), offsets)
                    self._map = maps[0]
            self.map_bytes, self.failure = sum(each.bytes for each in maps), ""
            logger.info("loaded a runtime's BPF programs", extra=about)
        except ProblemError as error:
            self.failure, self._load_at_s = error.problem.message, time.monotonic() + RETRY_S
            logger.warning(
                "could not load a runtime's BPF programs", extra={**about, "error": error}
            )


def _create_maps(shapes: Sequence[MapShape], at_end: Callable[..., object]) -> list[Map]:
    maps = []
    for shape in shapes:
        maps.append(Map(*shape))
        at_end(maps[-1].close)
    return maps
