"""The programs of bpf/collectors/offcpu_census.c, and what they say of each thread."""

import contextlib
import os
from collections.abc import Iterator
from ctypes import c_uint64, sizeof
from typing import Any, NamedTuple

from fleetprof_agent.bpfload.btf import member_offsets
from fleetprof_agent.bpfload.layout import shared, unpacker
from fleetprof_agent.bpfload.libbpf import Map, MapType, ProgramType, start_iterator
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.collectors.maps import MapGroup
from fleetprof_agent.collectors.stacks import unpack_header
from fleetprof_agent.system.problems import ProblemError

_MEMBERS = {
    "TASK_ON_CPU": "task_struct.on_cpu",
    "TASK_VOLUNTARY_SWITCHES": "task_struct.nvcsw",
    "TASK_FORCED_SWITCHES": "task_struct.nivcsw",
    "TASK_EXEC_START": "task_struct.se.exec_start",
    "TASK_PID": "task_struct.pid",
    "TASK_CGROUPS": "task_struct.cgroups",
    "CSS_SET_CGROUP": "css_set.dfl_cgrp",
    "CGROUP_LEVEL": "cgroup.level",
    "CGROUP_NODE": "cgroup.kn",
    "NODE_ID": "kernfs_node.id",
    "RQ_CURRENT": "rq.curr",
    "RQ_TASK_CLOCK": "rq.clock_task",
}
_ANCESTORS = {"CGROUP_ANCESTORS": "cgroup.ancestors", "CGROUP_ANCESTOR_IDS": "cgroup.ancestor_ids"}
"""A kernel has one or the other."""
CENSUS_OFFSET_NAMES = (*_MEMBERS, *_ANCESTORS)

_REMEMBERED_MOVES = 1024
_READ_BYTES = 1 << 20
"""More than the kernel gives at once, so that nothing is left over from under an earlier plan."""
_unpack_sighting, _unpack_block = unpacker(shared.sighting), unpacker(shared.block)
_MARKER_AT, _REGISTERS_AT, _HEADER_AT, _FRAMES_AT = (
    getattr(shared.sleeper, name).offset for name in ("marker", "registers", "header", "frames")
)


class Sleeper(NamedTuple):
    """The parts of a struct sleeper. The last three are valid only if a policy is unserved."""

    sighting: Any
    marker: Any
    registers: bytes
    header: Any
    kernel_frames: bytes


class ThreadIterator:
    """Make it before the collector's programs are loaded, and `load` it after."""

    def __init__(self, own: MapGroup) -> None:
        own.add(Map("sleeper", MapType.ARRAY, 1, shared.sleeper))
        self._moves = own.add(Map("moves", MapType.LRU_HASH, _REMEMBERED_MOVES, c_uint64, c_uint64))
        self.failure = ""
        """Why this kernel can have no census."""
        self.offsets = dict.fromkeys(CENSUS_OFFSET_NAMES, 0)
        self._program_fd = -1
        self._fd: int | None = None
        try:
            self.offsets |= member_offsets(_MEMBERS) | _ancestors_offset()
        except LookupError as error:
            self.failure = str(error)

    def load(self, programs: Programs) -> None:
        if not self.failure:
            try:
                self._program_fd = programs.load_beside(
                    "offcpu", "census_visit", ProgramType.TASK_ITERATOR
                )
            except (ProblemError, OSError) as error:
                self.failure = str(error)

    @property
    def is_under_way(self) -> bool:
        return self._fd is not None

    def start(self) -> None:
        """The next move of a process is announced again. Raises OSError."""
        self.stop()
        if self.failure:
            raise OSError(self.failure)
        with contextlib.suppress(FileNotFoundError):
            self._moves.delete(c_uint64(0))
        self._fd = start_iterator(self._program_fd)

    def read(self) -> Iterator[Sleeper]:
        """Visits the next threads, until some fifty have been found. Raises OSError."""
        assert self._fd is not None
        try:
            data, at = os.read(self._fd, _READ_BYTES), 0
        except BlockingIOError:  # It has passed a million threads, and found none.
            return
        if not data:
            self.stop()
        while at < len(data):
            head = data[at : at + _FRAMES_AT]
            header = unpack_header(head[_HEADER_AT:])
            end = at + _FRAMES_AT + sizeof(c_uint64) * header.kernel_frames
            yield Sleeper(
                _unpack_sighting(head),
                _unpack_block(head[_MARKER_AT:_REGISTERS_AT]),
                head[_REGISTERS_AT:_HEADER_AT],
                header,
                data[at + _FRAMES_AT : end],
            )
            at = end

    def stop(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def _ancestors_offset() -> dict[str, int]:
    for name, path in _ANCESTORS.items():
        with contextlib.suppress(LookupError):
            return member_offsets({name: path})
    raise LookupError("the kernel's BTF has no cgroup.ancestors")
