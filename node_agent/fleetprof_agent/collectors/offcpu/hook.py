"""The off-CPU programs, their maps, and their links to sched_switch and cgroup_attach_task.

None of it exists until a policy first asks for OffCPU, and the links only while one does.
"""

import contextlib
import os
from typing import Any

from fleetprof.api.reasons import FailureReason
from fleetprof_agent.bpfload.btf import member_offsets
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType, ProgramType, attach_to_tracepoint
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.collectors.maps import MAP_SETS, MapGroup
from fleetprof_agent.collectors.offcpu.call_cost import CallCost
from fleetprof_agent.collectors.offcpu.iterator import CENSUS_OFFSET_NAMES, ThreadIterator
from fleetprof_agent.system.problems import ProblemError

MAX_OPEN_BLOCKS = 32768
"""Threads that are off the CPU at one moment, once for each policy that records them."""
_MAP_BYTES_PER_OPEN_BLOCK = 2048
"""Of the node's ceiling, so that their map takes a fourteenth of it."""
_STATE = {"TASK_STATE": "task_struct.__state"}
_WAITING_FOR_CPU = {
    "TASK_RUN_DELAY": "task_struct.sched_info.run_delay",
    "TASK_LAST_QUEUED": "task_struct.sched_info.last_queued",
    "TASK_LAST_ARRIVAL": "task_struct.sched_info.last_arrival",
    "TASK_CFS_RQ": "task_struct.se.cfs_rq",
    "CFS_RQ_RQ": "cfs_rq.rq",
    "RQ_CLOCK": "rq.clock",
}
"""Without CONFIG_SCHED_INFO or CONFIG_FAIR_GROUP_SCHED these are 0, and a block keeps one state."""
SWITCH_OFFSET_NAMES = (*_STATE, *_WAITING_FOR_CPU, *CENSUS_OFFSET_NAMES)


class Hook:
    def __init__(self, programs: Programs, own: MapGroup, max_map_bytes: int) -> None:
        offsets = _offsets(programs)
        per_cpu, sets = MapType.PERCPU_ARRAY, len(MAP_SETS)
        entries = max(min(MAX_OPEN_BLOCKS, max_map_bytes // _MAP_BYTES_PER_OPEN_BLOCK), 1)
        self.blocks = own.add(Map("blocks", MapType.HASH, entries, shared.block, shared.block_key))
        self._ledgers = own.add(Map("hook_ledgers", per_cpu, sets, shared.hook_ledger))
        rows = sets * shared.MAX_POLICIES
        self.block_ledgers = own.add(Map("block_ledgers", per_cpu, rows, shared.block_ledger))
        self._clock = own.add(Map("hook_clock", per_cpu, 1, shared.hook_clock))
        gaps = own.add(Map("call_gaps", per_cpu, 1, shared.call_gaps))
        self.threads = ThreadIterator(own)
        offsets |= self.threads.offsets
        fds = programs.load_collector("offcpu", ProgramType.RAW_TRACEPOINT, own, offsets)
        self._switch_fd, self._moved_fd = fds["offcpu_switch"], fds["offcpu_moved"]
        self.threads.load(programs)
        self.call_cost = CallCost(fds["offcpu_calibrate"], gaps)
        self._links: list[int] = []

    @property
    def is_attached(self) -> bool:
        return bool(self._links)

    def attach(self) -> None:
        if not self._links:
            # A block that was open when the hook last left has ended unseen.
            self.blocks.take_all()
            for array in (self._clock, self._ledgers, self.block_ledgers):
                for index in range(array.entries):
                    array.take(index)
            self._links.append(attach_to_tracepoint("sched_switch", self._switch_fd))
            with contextlib.suppress(FileNotFoundError):  # A kernel without cgroups.
                self._links.append(attach_to_tracepoint("cgroup_attach_task", self._moved_fd))

    def take_ledger(self, map_set: int) -> list[Any]:
        """Each CPU's struct hook_ledger, with what the kernel's calls of the hook cost."""
        rows = list(self._ledgers.take(map_set))
        call_ns = self.call_cost.of_each(sum(row.switches for row in rows))
        for row in rows:
            row.filter_ns += row.switches * call_ns
            row.wanted_filter_ns += row.wanted * call_ns
        return rows

    def detach(self) -> None:
        while self._links:
            os.close(self._links.pop())


def _offsets(programs: Programs) -> dict[str, int]:
    if not (why := programs.without_btf):
        with contextlib.suppress(LookupError):
            return member_offsets(_STATE | _WAITING_FOR_CPU)
        try:
            return member_offsets(_STATE) | dict.fromkeys(_WAITING_FOR_CPU, 0)
        except LookupError as error:
            why = str(error)
    raise ProblemError(
        FailureReason.OFF_CPU_NEEDS_BTF,
        f"OffCPU needs the kernel's BTF ({why}). Use a kernel from 5.15 on with "
        "CONFIG_DEBUG_INFO_BTF and no lockdown=confidentiality, or take OffCPU out of profiles.",
    )
