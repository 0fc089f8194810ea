"""Empties the buffers, and takes each record to whoever its tag says it is for.

The agent's time on a record is charged to the policies that wanted it.
"""

import struct
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from fleetprof_agent.bpfload.layout import layout_of, shared
from fleetprof_agent.bpfload.ring import Ring
from fleetprof_agent.collectors.buffers import Buffers
from fleetprof_agent.collectors.collector import Collector
from fleetprof_agent.collectors.kept import KeptStacks
from fleetprof_agent.collectors.map_set import MapSet
from fleetprof_agent.collectors.stacks import unpack_header, unpack_runtime_record
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.unwind.unwinder import Unwinder

_NOTICE = layout_of(shared.filling_notice)
_LISTED = struct.Struct("HHI")
"""The tag, the map set and the policies."""


class RecordReader:
    def __init__(
        self,
        buffers: Buffers,
        kept: KeptStacks,
        map_sets: Sequence[MapSet],
        unwinder: Unwinder,
        meter: Meter,
    ) -> None:
        self._buffers, self._kept, self._map_sets = buffers, kept, map_sets
        self._unwinder, self._meter = unwinder, meter
        self._collectors: dict[int, Collector[Any]] = {}

    def add(self, collector: Collector[Any]) -> None:
        for tag in (collector.record_tag, *collector.notice_tags):
            self._collectors[tag] = collector

    def drain(self, active: MapSet) -> None:
        started_s = time.monotonic()
        for ring in self._buffers.rings:
            self._drain_ring(ring, active)
        self._kept.forget_unclaimed(started_s)
        for stream, uid in self._buffers.streams.items():
            with self._meter.working_for([uid]):
                for head, records in stream.read().items():
                    tag, index = memoryview(head).cast("H")
                    self._map_sets[index].streamed[tag, uid] += records

    def catch_up(self, active: MapSet) -> None:
        for ring in self._buffers.rings:
            ring.catch_up(partial(self._drain_ring, ring, active))

    def _drain_ring(self, ring: Ring, active: MapSet) -> None:
        started_ns = time.thread_time_ns()
        wanted_by: Counter[tuple[int, int]] = Counter()
        masks = {tag: active.plan.mask_of(each.kind) for tag, each in self._collectors.items()}
        records = ring.read()
        self._kept.read()
        for record in records:
            tag = record[0]
            if tag == shared.RECORD_STACK:
                header = unpack_header(record)
                map_set, covered_by = self._map_sets[header.map_set], header.covered_by
                covering = map_set.plan.uids_in(covered_by) if covered_by else ()
                stack = map_set.table.add(header, record, covering, map_set.plan.uids_in)
                if stack and header.flags & shared.STACK_UNFINISHED:
                    uids = map_set.plan.uids_in(header.policies)
                    sink = map_set.table.add_runtime_record
                    stack.late = self._kept.claim(header, record, stack.image, uids, sink)
                wanted_by[header.map_set, header.policies] += 1
            elif tag == shared.RECORD_RUNTIME:
                header = unpack_runtime_record(record)
                self._map_sets[header.map_set].table.add_runtime_record(record)
                wanted_by[header.map_set, header.policies] += 1
            elif tag in (shared.RECORD_LISTING, shared.RECORD_FILE):
                _, index, policies = _LISTED.unpack_from(record)
                self._map_sets[index].table.processes.add_record(record)
                wanted_by[index, policies] += 1
            elif tag == shared.RECORD_FILLING:
                _, index, policy = _NOTICE.unpack(record)
                map_set = self._map_sets[index]
                map_set.filling.update(map_set.plan.uids_in(1 << policy))
            elif tag == shared.RECORD_TABLE_WANTED:
                with self._meter.preparing():
                    self._unwinder.take_notice(record)
            else:
                self._collectors[tag].take_record(record)
                wanted_by[active.index, masks[tag]] += 1
        spent_ns, total = time.thread_time_ns() - started_ns, wanted_by.total()
        for (index, mask), count in wanted_by.items():
            uids = self._map_sets[index].plan.uids_in(mask)
            self._meter.charge(uids, spent_ns * count // total)
