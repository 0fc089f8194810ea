"""A runtime's BPF code, its maps, and the processes that it may read.

That of a runtime whose frames are in the heap is loaded before anything is sampled. Of another,
none exists until its first process is seen, so a node that has none pays nothing. Compiling then
takes a second or two, in a thread of its own. A process is entered under its PID, start time and
exec count, so an entry never applies to another program, however late it is removed.
"""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import ProblemError, explaining_refusals
from fleetprof_agent.unwind.ranges import CodeRanges, Range

RETRY_S = 240.0
_CHECKS_PER_SWEEP = 128

MapShape = tuple[str, MapType, int, *tuple[Any, ...]]
"""The arguments of a `Map`."""

logger = logging.getLogger(__name__)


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
        self._name, self._shapes, self._meter, self._layouts = name, shapes, meter, layouts
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._loader: threading.Thread | None = None
        self._load_at_s = math.inf
        self._offsets: dict[ProcessKey, Any] = {}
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

    def add(self, key: ProcessKey, offsets: Any, ranges: Sequence[Range]) -> bool:
        """Has the kernel read this process's frames. False if it reads too many already."""
        if not self._enter(key, offsets, ranges):
            self.sweep()
            if not self._enter(key, offsets, ranges):
                return False
        self.load()
        return True

    def point_out(self, key: ProcessKey) -> None:
        """For a runtime in the heap: a process of its own, though no sample may have shown that."""
        with self._lock:
            if self._map:
                self._map.set(shared.process_key(*key), 1)

    def load(self) -> None:
        """Starts to, unless that is done, under way, or has failed lately."""
        with self._lock:
            if time.monotonic() >= self._load_at_s:
                self._load_at_s = math.inf
                self._loader = threading.Thread(target=self._load, name=self._name, daemon=True)
                self._loader.start()

    def sweep(self, is_sampling: bool = True) -> None:
        """Removes processes that are gone. Many are checked in turn, over several calls."""
        with self._lock:
            keys = list(itertools.islice(self._offsets, _CHECKS_PER_SWEEP if is_sampling else None))
            for key in keys:
                self._offsets[key] = self._offsets.pop(key)
        gone = [key for key in keys if not is_sampling or key.is_gone]
        with self._lock:
            for key in gone:
                if self._offsets.pop(key, None) is not None:
                    self._ranges.release(key, self.tag)
                    if self._map:
                        self._map.delete(shared.process_key(*key))

    def close(self) -> None:
        with self._lock:
            loader, self._load_at_s = self._loader, math.inf
        if loader:
            loader.join()
        with self._lock:
            self._map, self._load_at_s = None, math.inf
            self._resources.close()

    def _enter(self, key: ProcessKey, offsets: Any, ranges: Sequence[Range]) -> bool:
        with self._lock:
            if not self._ranges.claim(key, self.tag, ranges):
                return False
            self._offsets[key] = offsets
            if self._map:
                self._map.set(shared.process_key(*key), offsets)
            return True

    def _load(self) -> None:
        about = {"runtime": self._name}
        try:
            with self._meter.preparing(), explaining_refusals(), contextlib.ExitStack() as made:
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
                        maps[0].set(shared.process_key(*key), offsets)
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
