"""A policy's off-CPU settings. There is no rate to lower, so it is thinned to one block in N.

Blocks are drawn at random before the stack is read, and their time is multiplied by N. Totals are
then right on average, but a rare long block is either missing or N times too wide. No thinning
saves the hook's work on every switch of the node. Nor does a longer `minBlock` save much, since
nobody knows at the start of a block how long it will be.
"""

from dataclasses import asdict, dataclass

from fleetprof.api import agent_pb2
from fleetprof.verdict.figures import MIN_SLOWDOWN_CPU_NS
from fleetprof_agent.collectors.plan import Settings
from fleetprof_agent.collectors.usage import FULL_RATE_HZ, Load, Usage


@dataclass(frozen=True)
class OffCpuSettings(Settings):
    min_block_ns: int
    one_in: int = 1
    terms: object = None
    """What the spec says of which blocks it wants. An edit of that calls for a census at once."""

    @property
    def rate_hz(self) -> float:
        return FULL_RATE_HZ / self.one_in

    @property
    def export_rank(self) -> int:
        return self.min_block_ns

    @property
    def log_fields(self) -> dict[str, object]:
        return {"one_block_in": str(self.one_in)}

    def load(
        self, latest: Usage, window: Usage, work_ns: int, capacity_ns: int, tick_cost_ns: int
    ) -> Load:
        load = Load(
            own_per_hz=(latest.sample_ns + work_ns) / capacity_ns / self.rate_hz,
            fixed=latest.filter_ns / capacity_ns,
        )
        for each in (latest, window):
            if each.target_cpu_ns >= MIN_SLOWDOWN_CPU_NS:
                # The targets' CPU time includes what is about to be thinned away.
                own_ns = max(each.target_cpu_ns - each.sample_ns, 1)
                return load._replace(
                    slowdown_per_hz=each.sample_ns / own_ns / self.rate_hz,
                    fixed_slowdown=each.filter_on_targets_ns / own_ns,
                )
        return load

    def report(self, report: agent_pb2.PolicyReport) -> None:
        report.one_in = self.one_in

    def measure(self, usage: Usage, measurement: agent_pb2.Measurement) -> None:
        # Measured from switch to switch, it replaces what the timer sampled.
        measurement.target_cpu_ns = usage.target_cpu_ns
        measurement.off_cpu.CopyFrom(
            agent_pb2.OffCpu(
                blocks=agent_pb2.CpuLedger(**asdict(usage.ledger)),
                one_in=self.one_in,
                blocked_ns=min(usage.counted, (1 << 64) - 1),
                hook_ns=usage.filter_ns,
                hook_on_targets_ns=usage.filter_on_targets_ns,
                stacks_ns=usage.sample_ns,
            )
        )
