"""One of the two copies of everything that the programs read or count."""

from collections import defaultdict
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.ring import Ring
from fleetprof_agent.collectors.buffers import Stream
from fleetprof_agent.collectors.config import FilterKey, config_for, filters_for
from fleetprof_agent.collectors.maps import Maps
from fleetprof_agent.collectors.plan import Plan
from fleetprof_agent.collectors.stacks import RawStack, StackTable

Counts = defaultdict[int, dict[RawStack, int]]
"""By the `policy` of struct count_key: its position, plus the kind's multiple of MAX_POLICIES."""


class MapSet:
    """Only the idle one may be written or read."""

    def __init__(self, index: int, maps: Maps, table: StackTable) -> None:
        self.index, self._maps = index, maps
        self.plan = Plan()
        self.table = table
        self.ring: Ring | None = None
        self.streams: dict[str, Stream] = {}
        self.streamed: defaultdict[tuple[int, str], list[bytes]] = defaultdict(list)
        """The records that have been taken from its streams so far, by tag and UID."""
        self.epoch = 0
        """Differs from each swap to the next."""
        self.filling: set[str] = set()
        """The policies that have asked to be read early."""
        self._filters: dict[FilterKey, tuple[int, ...]] = {}
        self._filtered_for: object = None

    def row_of(self, position: int) -> int:
        """In an array that has MAX_POLICIES rows for each map set."""
        return int(self.index * shared.MAX_POLICIES + position)

    def use_ring(self, ring: Ring) -> None:
        if ring is not self.ring:
            self._maps.rings.set(self.index, ring.map.fd)
            self.ring = ring

    def write(self, plan: Plan, table: StackTable, epoch: int, with_start_times: bool) -> Any:
        """Returns the struct config, for collectors to complete. Its streams must be in place."""
        self.plan, self.table, self.epoch, self.filling = plan, table, epoch, set()
        self._maps.resize_counts(self.index, plan.map_entries)
        # A policy's bit is its position, which mappings don't compare.
        if (basis := (plan, [*plan.slots])) != self._filtered_for:
            self._filtered_for = None
            self._write_filters(plan, with_start_times)
            self._filtered_for = basis
        first_buffers = {uid: stream.first_key for uid, stream in self.streams.items()}
        return config_for(plan, self.index, table.seed, epoch, first_buffers)

    def _write_filters(self, plan: Plan, with_start_times: bool) -> None:
        filters = filters_for(plan, with_start_times)
        for key in self._filters.keys() - filters.keys():
            self._maps.filters.delete(shared.filter_key(self.index, *key))
            del self._filters[key]
        for key, masks in filters.items() - self._filters.items():
            self._maps.filters.set(shared.filter_key(self.index, *key), shared.filter_value(*masks))
            self._filters[key] = masks

    def take_counts(self) -> Counts:
        """Its table must have every stack that was sent before the swap."""
        packed_keys, packed_counts = self._maps.counts[self.index].take_all()
        keys, values = memoryview(packed_keys).cast("Q"), memoryview(packed_counts).cast("Q")
        counts: Counts = defaultdict(dict)
        stacks = self.table.stacks
        for stack_id, policy, count in zip(keys[::2], keys[1::2], values, strict=True):
            if count:
                counts[policy][stacks[stack_id]] = count
        return counts
