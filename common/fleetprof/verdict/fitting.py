"""What a policy that was measured at one rate may cost at a lower one.

Advice must hold in every interval after it is taken, so this errs high. It starts from the
costliest interval that the measured spread makes likely, and adds a margin for the calibration's
drift. Nor does all of the cost fall with the rate: a sample is dearer when the caches have gone
cold since the last, and the agent's work follows distinct stacks, of which a lower rate may find
as many.
"""

import math
from typing import NamedTuple

from fleetprof.api.agent_pb2 import Measurement
from fleetprof.verdict.figures import ledger_of, target_slowdown

MARGIN = 1.25
COLD_HZ, WARM_HZ = 19, 997
_COLD_SAMPLE_TICKS = 2
"""What cold caches add to a sample, in interrupts."""


class Costs(NamedTuple):
    tax: float
    slowdown: float


def coldness(rate_hz: float) -> float:
    """From 0 at a rate that keeps the caches warm, to 1 where they are cold for every sample."""
    return min(max(math.log(WARM_HZ / rate_hz) / math.log(WARM_HZ / COLD_HZ), 0), 1)


def fixed_ns(measurement: Measurement) -> int:
    """The agent's time that follows no rate. Preparation is left out: it yields to the budget."""
    cost = measurement.cost
    return max(cost.agent_fixed_ns - cost.preparation_ns, 0)


def fixed_tax(measurement: Measurement) -> float:
    """What no lower rate would save."""
    return (fixed_ns(measurement) + off_cpu_ns(measurement)) / measurement.capacity_ns


def costs_at(measurement: Measurement, measured_hz: int, rate_hz: int) -> Costs:
    cost, ledger, ratio = measurement.cost, ledger_of(measurement), rate_hz / measured_hz
    colder = _COLD_SAMPLE_TICKS * (coldness(rate_hz) - coldness(measured_hz))
    cold_ns = colder * cost.interrupt_ns * ledger.recorded / (ledger.ticks or 1)
    kernel_ns = cost.interrupt_ns + cost.bpf_ns - off_cpu_ns(measurement) + cold_ns
    stacks_left = ledger.recorded * ratio / measurement.stacks if measurement.stacks else ratio
    spent_ns = kernel_ns * ratio + cost.agent_work_ns * min(max(stacks_left, ratio), 1)
    peak = MARGIN * max(1.0, measurement.peak_ratio)
    slowdown = target_slowdown(measurement) or 0
    slowdown += slowdown and cold_ns / measurement.target_cpu_ns
    return Costs(
        fixed_tax(measurement) + peak * spent_ns / measurement.capacity_ns,
        MARGIN * slowdown * ratio,
    )


def off_cpu_ns(measurement: Measurement) -> int:
    return measurement.off_cpu.hook_ns + measurement.off_cpu.stacks_ns
