"""Tells the kernel which runtime owns which of a process's code: see bpf/unwind/handover.h."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.process.stat import ProcessKey

MAX_PROCESSES = 2048
_MAX_LENGTH = 0xFFFFFFFF

Range = tuple[int, int]
"""A start and an end, as addresses in the process."""


def entry_for(claims: dict[int, list[Range]]) -> Any:
    """A struct code_ranges, from each tag's ranges. Those that don't fit are walked as native."""
    entry = shared.code_ranges(runtimes=sum(1 << tag for tag in claims))
    ranges = [
        shared.code_range(start, min(end - start, _MAX_LENGTH), tag)
        for tag, own in claims.items()
        for start, end in own
        if start < end
    ][: shared.MAX_CODE_RANGES]
    entry.ranges[: len(ranges)] = ranges
    return entry


class CodeRanges:
    """For any thread. Its map exists from when the first runtime that owns code is loaded."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._lock = threading.Lock()
        self._claims: dict[ProcessKey, dict[int, list[Range]]] = {}
        self._map: Map | None = None

    @property
    def map_bytes(self) -> int:
        return self._map.bytes if self._map else 0

    def load(self, tag: int, name: str, maps: Sequence[Map]) -> None:
        """Loads bpf/runtimes/NAME.c. That takes a second or two, and raises ProblemError."""
        with self._lock:
            if self._map is None:
                shape = (MAX_PROCESSES, shared.code_ranges, shared.process_key)
                self._map = Map("code_ranges", MapType.HASH, *shape)
                for key in self._claims:
                    self._write(key)
            maps = [self._map, *maps]
        self._programs.add_runtime(tag, name, maps, is_in_heap=False)

    def claim(self, key: ProcessKey, tag: int, ranges: Iterable[Range]) -> bool:
        """Replaces the runtime's ranges in a process. False if there is no room for another."""
        with self._lock:
            if key not in self._claims and len(self._claims) >= MAX_PROCESSES:
                return False
            self._claims.setdefault(key, {})[tag] = list(ranges)
            self._write(key)
        return True

    def release(self, key: ProcessKey, tag: int) -> None:
        with self._lock:
            if self._claims.get(key, {}).pop(tag, None) is None:
                return
            if self._claims[key]:
                self._write(key)
                return
            del self._claims[key]
            if self._map:
                self._map.delete(shared.process_key(*key))

    def close(self) -> None:
        with self._lock:
            if self._map:
                self._map.close()
            self._map = None

    def _write(self, key: ProcessKey) -> None:
        if self._map:
            self._map.set(shared.process_key(*key), entry_for(self._claims[key]))
