"""The programs of bpf/collectors/offcpu.c, their maps, and their link to sched_switch.

None of it exists until a policy first asks for OffCPU, and the link only while one does.
"""

import contextlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from fleetprof_agent.bpfload.btf import member_offsets
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType, ProgramType, attach_to_tracepoint
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.collectors.maps import MAP_SETS
from fleetprof_agent.collectors.offcpu.call_cost import CallCost
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import ProblemError, explaining_refusals

MAX_OPEN_BLOCKS = 32768
"""Threads that are off the CPU at one moment, once for each policy that records them."""
_MAP_BYTES_PER_OPEN_BLOCK = 2048
"""Of the node's ceiling, so that their map takes a fourteenth of it."""
_DRAIN_EVERY_S = 0.02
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
SWITCH_OFFSET_NAMES = (*_STATE, *_WAITING_FOR_CPU)

logger = logging.getLogger(__name__)


class Hook:
    """Raises ProblemError where this kernel cannot have it.

    Compiling takes a second or two. `meanwhile` is called often during it, on the caller's thread.
    """

    def __init__(
        self,
        programs: Programs,
        meter: Meter,
        max_map_bytes: int,
        meanwhile: Callable[[], None],
    ) -> None:
        self._link: int | None = None
        self._meter, self._programs = meter, programs
        self._own: list[Map] = []
        with explaining_refusals(), contextlib.ExitStack() as self._resources:
            per_cpu, both = MapType.PERCPU_ARRAY, len(MAP_SETS) * shared.MAX_POLICIES
            entries = max(min(MAX_OPEN_BLOCKS, max_map_bytes // _MAP_BYTES_PER_OPEN_BLOCK), 1)
            self.blocks = self._add(
                Map("blocks", MapType.HASH, entries, shared.block, shared.block_key)
            )
            self._ledgers = self._add(
                Map("hook_ledgers", per_cpu, len(MAP_SETS), shared.hook_ledger)
            )
            self.block_ledgers = self._add(Map("block_ledgers", per_cpu, both, shared.block_ledger))
            self._clock = self._add(Map("hook_clock", per_cpu, 1, shared.hook_clock))
            gaps = self._add(Map("call_gaps", per_cpu, 1, shared.call_gaps))
            with ThreadPoolExecutor(1, thread_name_prefix="offcpu") as thread:
                loading = thread.submit(self._load)
                while not wait([loading], _DRAIN_EVERY_S).done:
                    meanwhile()
            fds = loading.result()
            self._program_fd = fds["offcpu_switch"]
            self.call_cost = CallCost(fds["offcpu_calibrate"], gaps)
            kept = self._resources.pop_all()
        self._resources = kept
        logger.info("loaded the BPF programs for OffCPU")

    @property
    def map_bytes(self) -> int:
        return sum(each.bytes for each in self._own)

    @property
    def is_attached(self) -> bool:
        return self._link is not None

    def attach(self) -> None:
        if self._link is None:
            # A block that was open when the hook last left has ended unseen.
            self.blocks.take_all()
            self._clock.take(0)
            for index in MAP_SETS:
                self._ledgers.take(index)
            for index in range(self.block_ledgers.entries):
                self.block_ledgers.take(index)
            self._link = attach_to_tracepoint("sched_switch", self._program_fd)

    def take_ledger(self, map_set: int) -> list[Any]:
        """Each CPU's struct hook_ledger, with what the kernel's calls of the hook cost."""
        rows = list(self._ledgers.take(map_set))
        call_ns = self.call_cost.of_each(sum(row.switches for row in rows))
        for row in rows:
            row.filter_ns += row.switches * call_ns
            row.wanted_filter_ns += row.wanted * call_ns
        return rows

    def detach(self) -> None:
        if self._link is not None:
            os.close(self._link)
            self._link = None

    def close(self) -> None:
        self.detach()
        self._resources.close()

    def _add(self, created: Map) -> Map:
        self._own.append(created)
        self._resources.callback(created.close)
        return created

    def _load(self) -> dict[str, int]:
        with self._meter.preparing():
            try:
                offsets = _offsets()
            except LookupError as error:
                raise needs_btf(str(error)) from None
            kind = ProgramType.RAW_TRACEPOINT
            return self._programs.load_collector("offcpu", kind, self._own, offsets)


def _offsets() -> dict[str, int]:
    try:
        return member_offsets(_STATE | _WAITING_FOR_CPU)
    except LookupError:
        return member_offsets(_STATE) | dict.fromkeys(_WAITING_FOR_CPU, 0)


def needs_btf(why: str) -> ProblemError:
    return ProblemError(
        "OffCPUNeedsBTF",
        f"OffCPU needs the kernel's BTF ({why}). Use a kernel from 5.15 on with "
        "CONFIG_DEBUG_INFO_BTF and no lockdown=confidentiality, or take OffCPU out of profiles.",
    )
