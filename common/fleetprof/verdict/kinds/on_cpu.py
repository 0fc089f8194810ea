"""OnCPU in figures and words: the ledger of ticks, the rate, and the rate that would fit."""

import bisect
from dataclasses import astuple

from fleetprof.api.agent_pb2 import Measurement, PolicyReport
from fleetprof.api.caps import Caps
from fleetprof.api.policy import PolicySpec
from fleetprof.api.status import Samples
from fleetprof.api.units import format_percent
from fleetprof.profiles.ledger import Ledger
from fleetprof.verdict import fitting, remedies
from fleetprof.verdict.capped import raise_slowdown_budget, raise_tax_budget
from fleetprof.verdict.figures import Limits, block_ledger_of, dropped_of, ledger_of, storable
from fleetprof.verdict.remedies import highest_rate_up_to


def ledger(measurement: Measurement) -> Ledger:
    """On the wire, it is what the other kinds leave of the whole. So is its cost."""
    whole = ledger_of(measurement)
    if not measurement.HasField("off_cpu"):
        return whole
    pairs = zip(astuple(whole), astuple(block_ledger_of(measurement)), strict=True)
    return Ledger(*(max(both - blocks, 0) for both, blocks in pairs))


def kernel_ns(measurement: Measurement) -> int:
    cost = measurement.cost
    return cost.interrupt_ns + cost.bpf_ns - fitting.off_cpu_ns(measurement)


def status_fields(report: PolicyReport) -> dict[str, object]:
    measurement, ticks = report.measurement, ledger(report.measurement)
    samples = Samples(
        ticks=storable(ticks.ticks),
        filtered=storable(ticks.filtered),
        recorded=storable(ticks.recorded),
        truncated=storable(measurement.truncated),
        incomplete=storable(measurement.incomplete),
        dropped=dropped_of(ticks),
    )
    return {"samples": samples}


def setting(spec: PolicySpec, frequency_hz: int) -> str:
    return f"at {frequency_hz} Hz"


def measured_at(measurement: Measurement, frequency_hz: int) -> str:
    return f"at {frequency_hz} Hz" if frequency_hz else ""


def lowered_to(report: PolicyReport) -> str:
    is_lower = 0 < report.frequency_hz < report.measurement.frequency_hz
    return f"{report.frequency_hz} Hz" if is_lower else ""


def is_throttled(spec: PolicySpec, report: PolicyReport) -> bool:
    return 0 < report.frequency_hz < spec.sampling.frequency_hz


def throttling(spec: PolicySpec, report: PolicyReport) -> str:
    rate = f"{report.frequency_hz} Hz instead of" if report.frequency_hz else "less than"
    return f"samples at {rate} {spec.sampling.frequency_hz} Hz"


def suspension(spec: PolicySpec) -> str:
    return f"samples at 0 Hz instead of {spec.sampling.frequency_hz} Hz"


def would_fit(
    spec: PolicySpec, measurement: Measurement, frequency_hz: int, caps: Caps | None
) -> str:
    limits, fixed = Limits.of(spec), fitting.fixed_tax(measurement)
    if fixed >= limits.max_cpu_tax:
        return (
            f"No rate can fit, since the agent's fixed overhead "
            f"{'with OffCPU' if measurement.HasField('off_cpu') else 'alone'} is "
            f"{format_percent(fixed)}: {raise_tax_budget(spec, caps)}."
        )

    def is_too_high(lower_hz: int) -> bool:
        return bool(limits.cost_breach(*fitting.costs_at(measurement, frequency_hz, lower_hz)))

    highest_hz = bisect.bisect_left(range(1, frequency_hz), True, key=is_too_high)
    if rate := highest_rate_up_to(highest_hz, caps):
        return f"sampling.frequencyHz: {rate} would fit."
    lowest_hz = min(min(caps.rates_hz) if caps else 1, frequency_hz)
    lowest = fitting.costs_at(measurement, frequency_hz, lowest_hz)
    none = f"No rate{' that tenants share' if caps else ''} can fit, since even {lowest_hz} Hz"
    if lowest.tax > limits.max_cpu_tax:
        figure = format_percent(lowest.tax)
        return f"{none} would cost up to {figure}: {raise_tax_budget(spec, caps)}."
    figure = format_percent(lowest.slowdown)
    return f"{none} would slow the targets by up to {figure}: {raise_slowdown_budget(spec, caps)}."


drop_remedy = remedies.drop_remedy
