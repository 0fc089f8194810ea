"""Tells the kernel which runtime owns which of a process's code: see bpf/unwind/handover.h."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.process.stat import ProcessKey

MAX_PROCESSES, MAX_SHARED = 1024, 256
"""Entries of one runtime: of single processes, and those that several share."""
MAX_ENTRIES = MAX_PROCESSES + MAX_SHARED
_MAX_LENGTH = 0xFFFFFFFF

Range = tuple[int, int]
"""A start and an end, as addresses in the process."""


class AdoptedKey(NamedTuple):
    """A struct adopted_key. The kernel tries these three in turn.

    All of it can be had from /proc, so a process can be entered before its first sample.
    """

    pid: int = 0
    start_stack: int = 0
    program: int = 0
    cgroup_id: int = 0

    @classmethod
    def of_process(cls, key: ProcessKey) -> "AdoptedKey":
        return cls(key.pid, key.start_stack)

    @classmethod
    def of_family(cls, key: ProcessKey, sizes: tuple[int, int]) -> "AdoptedKey":
        """A fork keeps the address of the stack, and an exec draws another."""
        return cls(0, key.start_stack, _program_of(*sizes))

    @classmethod
    def of_program(cls, cgroup_id: int, sizes: tuple[int, int]) -> "AdoptedKey":
        return cls(0, 0, _program_of(*sizes), cgroup_id)


def _program_of(code_bytes: int, data_bytes: int) -> int:
    return ((code_bytes << 32) + data_bytes) % (1 << 64)


def entry_for(claims: dict[int, list[Range]], program_start: int = 0) -> Any:
    """A struct code_ranges, from each tag's ranges. Those that don't fit are walked as native."""
    entry = shared.code_ranges(sum(1 << tag for tag in claims), program_start)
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
        self._claims: dict[AdoptedKey, dict[int, list[Range]]] = {}
        self._program_starts: dict[AdoptedKey, int] = {}
        self._map: Map | None = None

    @property
    def map_bytes(self) -> int:
        return self._map.bytes if self._map else 0

    def load(self, tag: int, name: str, maps: Sequence[Map]) -> None:
        """Loads bpf/runtimes/NAME.c. That takes a second or two, and raises ProblemError."""
        with self._lock:
            if self._map is None:
                shape = (2 * MAX_ENTRIES, shared.code_ranges, shared.adopted_key)
                self._map = Map("code_ranges", MapType.HASH, *shape)
                for key in self._claims:
                    self._write(key)
            maps = [self._map, *maps]
        self._programs.add_runtime(tag, name, maps, is_in_heap=False)

    def claim(
        self, key: AdoptedKey, tag: int, ranges: Iterable[Range], program_start: int = 0
    ) -> bool:
        """Replaces the runtime's ranges in a process. False if there is no room for another."""
        with self._lock:
            if key not in self._claims and len(self._claims) >= 2 * MAX_ENTRIES:
                return False
            self._claims.setdefault(key, {})[tag] = list(ranges)
            self._program_starts[key] = program_start
            self._write(key)
        return True

    def release(self, key: AdoptedKey, tag: int) -> None:
        with self._lock:
            if self._claims.get(key, {}).pop(tag, None) is None:
                return
            if self._claims[key]:
                self._write(key)
                return
            del self._claims[key], self._program_starts[key]
            if self._map:
                self._map.delete(shared.adopted_key(*key))

    def close(self) -> None:
        with self._lock:
            if self._map:
                self._map.close()
            self._map = None

    def _write(self, key: AdoptedKey) -> None:
        if self._map:
            entry = entry_for(self._claims[key], self._program_starts[key])
            self._map.set(shared.adopted_key(*key), entry)
