"""One of the two copies of everything that a tick reads or counts."""

import time
from collections.abc import Callable
from typing import Any

from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.collectors.buffers import Ring, Stream
from fleetprof_agent.collectors.maps import Maps
from fleetprof_agent.collectors.offcpu.blocks import STATES
from fleetprof_agent.collectors.plan import Plan, PolicyReading, Reading
from fleetprof_agent.collectors.settings import FilterKey, config_for, filters_for
from fleetprof_agent.collectors.stacks import StackTable

_RING_PATIENCE_S = 5.0

Streamed = tuple[int, int, int, int, int]
"""The fields of struct stream_sample."""


class Side:
    """Only the idle side may be written or read."""

    def __init__(self, index: int, maps: Maps, table: StackTable) -> None:
        self.index, self._maps = index, maps
        self.plan = Plan()
        self.table = table
        self.ring: Ring | None = None
        self.streams: dict[str, Stream] = {}
        self.streamed: dict[str, list[Streamed]] = {}
        """What has been taken from its streams so far, by UID."""
        self.streamed_blocks: list[Any] = []
        self.epoch = self.off_cpu_mask = 0
        self.filling: set[str] = set()
        """The policies that have asked to be read early."""
        self._filters: dict[FilterKey, tuple[int, ...]] = {}
        self._filtered_for: object = None

    def uids_in(self, mask: int) -> list[str]:
        return [uid for at, uid in enumerate(self.plan.slots) if mask >> at & 1]

    def use_ring(self, ring: Ring) -> None:
        if ring is not self.ring:
            self._maps.rings.set(self.index, ring.map.fd)
            self.ring = ring

    def write(self, plan: Plan, table: StackTable, epoch: int, with_start_times: bool) -> None:
        """Its ring and streams must be in place."""
        maps, self.plan, self.table = self._maps, plan, table
        maps.resize_counts(self.index, plan.map_entries)
        # A policy's bit is its position, which mappings don't compare.
        if (basis := (plan, [*plan.slots])) != self._filtered_for:
            self._filtered_for = None
            self._write_filters(plan, with_start_times)
            self._filtered_for = basis
        first_buffers = {uid: stream.first_key for uid, stream in self.streams.items()}
        config = config_for(plan, self.index, table.seed, first_buffers)
        config.epoch = self.epoch = epoch
        self.off_cpu_mask = config.with_off_cpu
        maps.side_configs[self.index].set(0, config)

    def _write_filters(self, plan: Plan, with_start_times: bool) -> None:
        filters = filters_for(plan, with_start_times)
        for key in self._filters.keys() - filters.keys():
            self._maps.filters.delete(shared.filter_key(self.index, *key))
            del self._filters[key]
        for key, masks in filters.items() - self._filters.items():
            self._maps.filters.set(shared.filter_key(self.index, *key), shared.filter_value(*masks))
            self._filters[key] = masks

    def take_ledgers(self, swapped_at_s: float) -> Reading:
        plan, first = self.plan, self.index * shared.MAX_POLICIES
        timers = {
            hz: self._maps.timer_ledgers.take(first + at) for at, hz in enumerate(plan.rates_hz)
        }
        reading = Reading(swapped_at_s)
        for timer in timers.values():
            reading.tickless_cpus.update(cpu for cpu in plan.cpus if not timer[cpu].ticks)
            reading.ticks += sum(cpu.ticks for cpu in timer)
            reading.filter_ns += sum(cpu.filter_ns for cpu in timer)
            reading.sample_ns += sum(cpu.sample_ns for cpu in timer)
        for at, (uid, slot) in enumerate(plan.slots.items()):
            policy = reading.policies[uid] = PolicyReading()
            if not slot.frequency_hz:
                continue
            own_rows = self._maps.policy_ledgers.take(first + at)
            for cpu, (timer, own) in enumerate(
                zip(timers[slot.frequency_hz], own_rows, strict=True)
            ):
                if timer.ticks:
                    policy.filter_ns += timer.filter_ns
                    policy.sample_ns += own.sample_ns
                    policy.filter_on_targets_ns += own.filter_ns
                    filtered = timer.unwanted + own.filtered
                    policy.ledgers[cpu] = Ledger(
                        timer.ticks, filtered, own.recorded, own.map_full, own.buffer_full
                    )
        return reading

    def take_stacks(self, reading: Reading, drain: Callable[[], None]) -> None:
        """Fills in the counts and timelines. Its buffers must have been drained since the swap."""
        packed_keys, packed_counts = self._maps.side_counts[self.index].take_all()
        keys, counts = memoryview(packed_keys).cast("Q"), memoryview(packed_counts).cast("Q")
        stack_ids, stacks = keys[::2].tolist(), self.table.stacks
        streamed, self.streamed, self.filling = self.streamed, {}, set()
        awaited = {each[-1] for samples in streamed.values() for each in samples}.union(stack_ids)
        # A record that another CPU is still writing hides the finished ones behind it.
        deadline_s = time.monotonic() + _RING_PATIENCE_S
        while not awaited <= stacks.keys():
            if time.monotonic() > deadline_s:
                raise RuntimeError("the kernel counted a stack that it never sent")
            drain()

        policies = list(reading.policies.values())
        for stack_id, slot, count in zip(stack_ids, keys[1::2], counts, strict=True):
            if slot < shared.MAX_POLICIES:
                policies[slot].counts[stacks[stack_id]] = count
            elif count and (off_cpu := policies[slot % shared.MAX_POLICIES].off_cpu):
                state = STATES[slot // shared.MAX_POLICIES]
                off_cpu.counts[stacks[stack_id].in_state(state)] = count
        to_wall_ns = time.time_ns() - time.monotonic_ns()
        for uid, samples in streamed.items():
            policy = reading.policies[uid]
            for _, _, thread, time_ns, stack_id in samples:
                policy.timeline[stacks[stack_id]].append((time_ns + to_wall_ns, thread))
            policy.counts = {stack: len(times) for stack, times in policy.timeline.items()}
