"""On-CPU profiles: a sample at each tick of a timer. For each policy and CPU, exactly:

    ticks = filtered + recorded + dropped

The programs count ticks by timer, apart from their outcomes, which they count by policy. A policy
is charged its whole timer, filtered ticks too, as it would pay alone. An idle CPU has no ticks.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec
from fleetprof.api.reasons import NoticeReason
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.bpfload.layout import layout_of, shared
from fleetprof_agent.bpfload.libbpf import ProgramType
from fleetprof_agent.collectors.collector import Collector, Context, Metrics, Swap
from fleetprof_agent.collectors.maps import MapGroup
from fleetprof_agent.collectors.oncpu.calibration import Calibration
from fleetprof_agent.collectors.oncpu.settings import OnCpuSettings
from fleetprof_agent.collectors.oncpu.tick_cost import read_tick_costs_ns, where_ticks_land
from fleetprof_agent.collectors.oncpu.timers import Timers, period_ns, usable_rate_hz
from fleetprof_agent.collectors.plan import Plan, PolicyReading
from fleetprof_agent.collectors.stacks import RawStack
from fleetprof_agent.collectors.usage import Usage
from fleetprof_agent.system.host import Limits
from fleetprof_agent.system.problems import Problem

_STREAMED = layout_of(shared.stream_sample)

logger = logging.getLogger(__name__)


class OnCpuCollector(Collector[OnCpuSettings]):
    kind = ProfileKind.ON_CPU
    metrics = Metrics(
        ledger=(
            "ticks_total",
            "Timer ticks: filtered, recorded, or dropped as map_full, buffer_full, missed or "
            "unwritten.",
        ),
        policy={"frequency_hertz": ("frequency_hz", "The sampling rate in force.")},
        node={"timers": ("timers", "Open timers: one for each distinct rate and CPU.")},
    )
    record_tag = shared.RECORD_SAMPLE
    has_timer = True

    @staticmethod
    def asked_hz(spec: PolicySpec) -> int:
        return spec.sampling.frequency_hz

    @staticmethod
    def settings_for(
        spec: PolicySpec, rate_hz: int, limits: Limits
    ) -> tuple[OnCpuSettings, list[Problem]]:
        usable_hz = usable_rate_hz(limits)
        if rate_hz <= usable_hz:
            return OnCpuSettings(rate_hz), []
        message = (
            f"Sampling at {usable_hz} Hz, not {spec.sampling.frequency_hz}, to stay clear of "
            f"kernel.perf_event_max_sample_rate ({limits.max_sample_rate_hz}). Raise that sysctl."
        )
        return OnCpuSettings(usable_hz), [Problem(NoticeReason.RATE_LIMITED, message)]

    @staticmethod
    def most_events_per_s(spec: PolicySpec, cpus: int) -> float:
        return spec.sampling.frequency_hz * cpus

    def __init__(self, context: Context, own: MapGroup) -> None:
        self._maps, self._meter = context.maps, context.meter
        self._fds = context.programs.load_collector("oncpu", ProgramType.PERF_EVENT)
        self._timers = Timers(self._fds["oncpu_filter"])
        self._tickless_cpus: set[int] = set()
        """Where some timer never fired: the CPU was idle, or the timer is dead."""
        self._calibration = Calibration(self._read_tick_costs_ns)
        self._timers_hz, self._max_rate_hz, self._has_calibrated = 0, 1, False
        self._busy_ns: Mapping[int, int] = {}

    def _rates_hz(self, plan: Plan) -> list[int]:
        """A timer's position here is its index to the programs."""
        return sorted({settings.frequency_hz for _, _, settings in self.policies(plan)})

    def detach_dead(self, cpus_changed: bool) -> bool:
        return self._timers.close_stopped(None if cpus_changed else self._tickless_cpus)

    def attach(self, plan: Plan, config: Any) -> None:
        rates_hz = self._rates_hz(plan)
        for at, _, settings in self.policies(plan):
            timer = config.timers[rates_hz.index(settings.frequency_hz)]
            timer.period_ns = period_ns(settings.frequency_hz)
            timer.policies |= 1 << at
        self._timers.start(rates_hz, plan.cpus)

    def detach(self, plan: Plan) -> None:
        self._timers.keep_only(self._rates_hz(plan), plan.cpus)

    def read(self, swap: Swap) -> tuple[Usage, dict[str, PolicyReading]]:
        old, throttled_ns = swap.old, self._timers.take_throttled_ns()
        timers = {
            hz: self._maps.timer_ledgers.take(old.row_of(at))
            for at, hz in enumerate(self._rates_hz(old.plan))
        }
        self._tickless_cpus = {
            cpu for timer in timers.values() for cpu in old.plan.cpus if not timer[cpu].ticks
        }
        rows = [row for timer in timers.values() for row in timer]
        node = Usage(
            interrupts=sum(row.ticks for row in rows),
            filter_ns=sum(row.filter_ns for row in rows),
            sample_ns=sum(row.sample_ns for row in rows),
        )
        self._calibration.count_ticks(node.interrupts)
        readings = {}
        for at, uid, settings in self.policies(old.plan):
            hz, own_rows = settings.frequency_hz, self._maps.policy_ledgers.take(old.row_of(at))
            reading = readings[uid] = _reading_of(timers[hz], own_rows, hz)
            reading.counts, reading.throttled_ns = swap.counts[at], throttled_ns.get(hz, {})
            if streamed := old.streamed.get((self.record_tag, uid)):
                with self._meter.working_for([uid]):
                    _add_timeline(reading, streamed, old.table.stacks)
            _keep_to_the_counts(reading)
        return node, readings

    def calibrate(self, plan: Plan, limits: Limits, busy_ns: Mapping[int, int]) -> None:
        self._timers_hz, self._busy_ns = sum(self._rates_hz(plan)), busy_ns
        self._max_rate_hz = usable_rate_hz(limits)
        if self._timers_hz:
            with self._meter.preparing():
                self._calibration.follow(self._timers_hz, self._max_rate_hz)

    def recalibrate(self) -> None:
        if self._timers_hz and self._calibration.is_due:
            self._calibration.refresh(self._max_rate_hz)

    def _read_tick_costs_ns(self, rate_hz: int, readings: int) -> list[float]:
        program_fd, self._has_calibrated = self._fds["oncpu_calibrate"], True
        try:
            with where_ticks_land(self._busy_ns, self._timers_hz):
                return read_tick_costs_ns(program_fd, self._maps.calibration, rate_hz, readings)
        except OSError as error:
            logger.warning("could not calibrate", extra={"error": error})
            return []

    @property
    def tick_cost_ns(self) -> int | None:
        return self._calibration.tick_cost_ns

    @property
    def problems(self) -> list[Problem]:
        return [noisy] if self._has_calibrated and (noisy := self._calibration.problem) else []

    def report(self, host: agent_pb2.Host) -> None:
        host.timers, host.tick_cost_ns = len(self._timers), self.tick_cost_ns or 0


def _reading_of(timer_rows: Sequence[Any], own_rows: Sequence[Any], hz: int) -> PolicyReading:
    reading = PolicyReading()
    for cpu, (timer, own) in enumerate(zip(timer_rows, own_rows, strict=True)):
        if timer.ticks:
            filtered = timer.unwanted + own.filtered
            reading.ledgers[cpu] = Ledger(
                timer.ticks, filtered, own.recorded, own.map_full, own.buffer_full
            )
            reading.interrupts += timer.ticks
            reading.interrupts_on_targets += timer.ticks - filtered
            reading.filter_ns += timer.filter_ns
            reading.filter_on_targets_ns += own.filter_ns
            reading.sample_ns += own.sample_ns
    reading.target_cpu_ns = reading.interrupts_on_targets * period_ns(hz)
    return reading


def _add_timeline(
    reading: PolicyReading, records: list[bytes], stacks: Mapping[int, RawStack]
) -> None:
    to_wall_ns = time.time_ns() - time.monotonic_ns()
    for _, _, thread, time_ns, stack_id in _STREAMED.iter_unpack(b"".join(records)):
        reading.timeline[stacks[stack_id]].append((time_ns + to_wall_ns, thread))
    reading.counts = {stack: len(times) for stack, times in reading.timeline.items()}


def _keep_to_the_counts(reading: PolicyReading) -> None:
    """A sample is recorded only if a stack has it. The counts don't say on which CPU."""
    lacking = sum(each.recorded for each in reading.ledgers.values()) - sum(reading.counts.values())
    for cpu, ledger in reading.ledgers.items():
        if taken := min(lacking, ledger.recorded):  # Below zero where the counts have more.
            reading.ledgers[cpu] = replace(ledger, recorded=ledger.recorded - taken)
            lacking -= taken
