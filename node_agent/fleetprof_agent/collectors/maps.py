"""The maps that the programs in bpf/ use, and what they cost in memory."""

import contextlib
import mmap
from ctypes import c_uint64, sizeof

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType, map_bytes, possible_cpus
from fleetprof_agent.unwind.late.maps import KeepingMaps
from fleetprof_agent.unwind.maps import UnwindMaps

MAP_SETS = (0, 1)
MAX_FILTER_ENTRIES = 8192
"""Cgroups and PIDs, of all policies together."""

_RING_BYTES_PER_CPU = 256 << 10
_MIN_RING_BYTES, _MAX_FIRST_RING_BYTES = 2 << 20, 4 << 20
_SENT_STACKS = 32768
_PROCESSES = 8192
BYTES_PER_COUNT = len(MAP_SETS) * (map_bytes(MapType.HASH, sizeof(shared.count_key), 8, 1) + 16)
"""At most: the kernel rounds the number of buckets up to a power of two."""


def first_ring_bytes() -> int:
    wanted = _RING_BYTES_PER_CPU << (possible_cpus() - 1).bit_length()
    return min(max(wanted, _MIN_RING_BYTES), _MAX_FIRST_RING_BYTES)


class MapGroup(list[Map]):
    """Maps that last as long as each other."""

    def add(self, created: Map) -> Map:
        self.append(created)
        return created

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self)

    def close(self) -> None:
        for each in self:
            each.close()


class Maps:
    def __init__(self) -> None:
        self.fixed = MapGroup()
        """Those that the programs name."""
        self.counts = MapGroup()
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            self._create()
            on_error.pop_all()

    def _create(self) -> None:
        add, both = self.fixed.add, len(MAP_SETS) * shared.MAX_POLICIES
        with contextlib.closing(Map("ring", MapType.RINGBUF, mmap.PAGESIZE)) as template:
            self.rings = add(Map("rings", MapType.ARRAY_OF_MAPS, 2, inner=template))
        self.buffers = add(Map("buffers", MapType.PERF_EVENT_ARRAY, both * possible_cpus()))
        self.configs = [add(Map(f"config{n}", MapType.ARRAY, 1, shared.config)) for n in MAP_SETS]
        self.active = add(Map("active", MapType.ARRAY_OF_MAPS, 1, inner=self.configs[0]))
        configs = add(Map("configs", MapType.ARRAY_OF_MAPS, 2, inner=self.configs[0]))
        for index in MAP_SETS:
            configs.set(index, self.configs[index].fd)
            self.counts.append(_new_counts(0))
        self._counts_by_set = add(Map("counts", MapType.ARRAY_OF_MAPS, 2, inner=self.counts[0]))
        entries = len(MAP_SETS) * (MAX_FILTER_ENTRIES + shared.MAX_POLICIES)
        filters = (entries, shared.filter_value, shared.filter_key)
        self.filters = add(Map("filters", MapType.HASH, *filters))
        per_cpu = MapType.PERCPU_ARRAY
        self.timer_ledgers = add(Map("timer_ledgers", per_cpu, both, shared.timer_ledger))
        self.policy_ledgers = add(Map("policy_ledgers", per_cpu, both, shared.policy_ledger))
        self.calibration = add(Map("calibration", MapType.ARRAY, 1, shared.calibration_ledger))
        add(Map("sample", per_cpu, 1, shared.sample))
        # Both only spare the agent work: what falls out of them is sent again.
        add(Map("sent", MapType.LRU_HASH, _SENT_STACKS, key=c_uint64))
        add(Map("processes", MapType.LRU_HASH, _PROCESSES, shared.process_state, c_uint64))
        self.unwind = UnwindMaps(add)
        self.keeping = KeepingMaps(add, first_ring_bytes())

    def resize_counts(self, index: int, entries: int) -> None:
        """That map set must be idle and read."""
        if self.counts[index].entries != max(entries, 1):
            resized = _new_counts(entries)
            self._counts_by_set.set(index, resized.fd)
            self.counts[index].close()
            self.counts[index] = resized

    def close(self) -> None:
        self.fixed.close()
        self.counts.close()


def _new_counts(entries: int) -> Map:
    return Map("set_counts", MapType.HASH, max(entries, 1), c_uint64, shared.count_key)
