"""A policy's on-CPU settings. It is thinned by a slower timer, which makes all of it cheaper."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from fleetprof.api import agent_pb2
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.collectors.oncpu.missed import estimate_missed
from fleetprof_agent.collectors.plan import Settings
from fleetprof_agent.collectors.usage import Load, Usage


@dataclass(frozen=True)
class OnCpuSettings(Settings):
    frequency_hz: int

    @property
    def rate_hz(self) -> float:
        return self.frequency_hz

    @property
    def hook(self) -> Hashable:
        return self.frequency_hz

    @property
    def export_rank(self) -> int:
        return -self.frequency_hz

    @property
    def log_fields(self) -> dict[str, object]:
        return {"frequency_hz": self.frequency_hz}

    def load(
        self, latest: Usage, window: Usage, work_ns: int, capacity_ns: int, tick_cost_ns: int
    ) -> Load:
        per_hz, samples = capacity_ns * self.frequency_hz, latest.interrupts_on_targets
        return Load(
            timer_per_hz=(latest.interrupts * tick_cost_ns + latest.filter_ns) / per_hz,
            own_per_hz=(latest.sample_ns + work_ns) / per_hz,
            # One target second has Hz samples, so a sample's cost in seconds is that for each Hz.
            slowdown_per_hz=latest.on_targets_ns(tick_cost_ns) / samples / 1e9 if samples else 0,
        )

    def estimate_missed(
        self,
        ledgers: Mapping[int, Ledger],
        busy_ns: Mapping[int, int],
        duration_ns: int,
        throttled_ns: Mapping[int, int],
    ) -> dict[int, Ledger]:
        return estimate_missed(ledgers, busy_ns, duration_ns, self.frequency_hz, throttled_ns)

    def report(self, report: agent_pb2.PolicyReport) -> None:
        report.frequency_hz = self.frequency_hz

    def measure(self, usage: Usage, measurement: agent_pb2.Measurement) -> None:
        measurement.frequency_hz = self.frequency_hz
        measurement.target_cpu_ns = usage.target_cpu_ns
