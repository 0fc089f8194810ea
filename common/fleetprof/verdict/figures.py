"""The figures in a measurement: the ledger, the tax, and whether they are within a budget."""

from dataclasses import fields
from typing import NamedTuple

from fleetprof.api.agent_pb2 import CpuLedger, Measurement
from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import Cause
from fleetprof.api.status import Dropped, Microcores
from fleetprof.profiles.ledger import Ledger

FRESH_INTERVALS = 3
"""A measurement older than this many intervals supports no verdict."""
MIN_SLOWDOWN_SAMPLES = 15
MIN_SLOWDOWN_CPU_NS = 250_000_000
"""With OffCPU, where the targets' CPU time is measured and not sampled."""


class Limits(NamedTuple):
    """The numbers in a spec that a measurement is judged by."""

    max_cpu_tax: float
    max_drop_rate: float
    max_age_s: float
    max_target_slowdown: float

    @classmethod
    def of(cls, spec: PolicySpec) -> "Limits":
        return cls(
            spec.budget.max_cpu_tax_share,
            spec.budget.max_drop_rate_share,
            FRESH_INTERVALS * spec.collection.interval_s,
            spec.budget.max_target_slowdown_share,
        )

    def is_fresh(self, age_s: float) -> bool:
        return age_s <= self.max_age_s

    def cost_breach(self, tax: float | None, slowdown: float | None) -> str:
        """The budget that is broken, or empty. Of both, always the tax, so that no reason flaps."""
        if tax is None:
            return ""
        if tax > self.max_cpu_tax:
            return Cause.CPU_TAX.value
        return Cause.TARGET_SLOWDOWN.value if (slowdown or 0) > self.max_target_slowdown else ""

    def dropping(self, drop_rate: float | None) -> bool | None:
        return None if drop_rate is None else drop_rate > self.max_drop_rate


def ledger_of(measurement: Measurement) -> Ledger:
    """The sum over all CPUs, and over both kinds of profile."""
    ticks = filtered = recorded = map_full = buffer_full = missed = unwritten = 0
    for cpu in measurement.cpus:
        ticks += cpu.ticks
        filtered += cpu.filtered
        recorded += cpu.recorded
        map_full += cpu.map_full
        buffer_full += cpu.buffer_full
        missed += cpu.missed
        unwritten += cpu.unwritten
    blocks = measurement.off_cpu.blocks
    outcomes = (filtered, recorded, map_full, buffer_full, missed, blocks.short, blocks.thinned)
    return Ledger(ticks, *outcomes, unwritten)


def block_ledger_of(measurement: Measurement) -> Ledger:
    """The off-CPU part of that."""
    blocks = measurement.off_cpu.blocks
    return Ledger(*(getattr(blocks, each.name) for each in fields(Ledger)))


def cpu_tax(measurement: Measurement) -> float | None:
    """The share of the node's CPU capacity, or None where the agent could not measure it."""
    if not measurement.HasField("cost") or not measurement.capacity_ns:
        return None
    cost = measurement.cost
    total_ns = cost.interrupt_ns + cost.bpf_ns + cost.agent_work_ns + cost.agent_fixed_ns
    return total_ns / measurement.capacity_ns


def target_slowdown(measurement: Measurement) -> float | None:
    """The kernel-side cost that fell on the targets, over their own CPU time.

    None where it is unknown, or rests on so few samples that one cold cache would decide it.
    """
    samples = measurement.target_cpu_ns * measurement.frequency_hz / 1e9
    is_enough = round(samples) >= MIN_SLOWDOWN_SAMPLES or (
        measurement.HasField("off_cpu") and measurement.target_cpu_ns >= MIN_SLOWDOWN_CPU_NS
    )
    if not measurement.HasField("cost") or not is_enough:
        return None
    return measurement.cost.on_targets_ns / measurement.target_cpu_ns


def microcores_of(measurement: Measurement) -> Microcores | None:
    if not measurement.HasField("cost") or not measurement.window_ns:
        return None

    def rate(cost_ns: int) -> int:
        return storable(round(cost_ns * 1_000_000 / measurement.window_ns))

    cost = measurement.cost
    return Microcores(
        interrupt=rate(cost.interrupt_ns),
        bpf=rate(cost.bpf_ns),
        agent=rate(cost.agent_work_ns + cost.agent_fixed_ns),
        preparation=rate(cost.preparation_ns),
    )


def dropped_of(ledger: Ledger | CpuLedger) -> Dropped:
    return Dropped(
        map_full=storable(ledger.map_full),
        buffer_full=storable(ledger.buffer_full),
        missed=storable(ledger.missed),
        unwritten=storable(ledger.unwritten),
    )


def storable(count: int) -> int:
    """Cap a count at what JSON holds exactly, lest one absurd report get a whole status refused."""
    return min(count, 2**53 - 1)
