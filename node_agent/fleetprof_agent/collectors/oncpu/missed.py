"""Estimates the ticks that the kernel withheld, which no program can count.

A timer that was throttled says for how long, so even a few such ticks are known. For the other
causes, the kernel keeps no count: a CPU has no timer, or the program is skipped while the task on
the CPU is itself in a BPF map operation or another tool's probe. A CPU that was busy for B seconds
owes B x Hz ticks. Both that count and the kernel's figure for B are samples, so a shortfall is
believed only when it is well beyond their noise.
"""

import math
from collections.abc import Mapping

from fleetprof.profiles.ledger import Ledger

_SLOWEST_SCHEDULER_TICK_S = 0.01
_TOLERANCE = 0.10
_DEVIATIONS = 5
_ROUNDING_S = 0.05


def estimate_missed(
    ledgers: Mapping[int, Ledger],
    busy_ns: Mapping[int, int],
    duration_ns: int,
    frequency_hz: int,
    throttled_ns: Mapping[int, int] | None = None,
) -> dict[int, Ledger]:
    """Entries to add to each CPU's ledger.

    Withheld ticks are taken to fall on the target as often as the delivered ones did, and only
    that share of them is a loss to the policy.
    """
    overall = sum(ledgers.values(), Ledger())
    additions = {}
    for cpu, cpu_busy_ns in busy_ns.items():
        ledger = ledgers.get(cpu, Ledger())
        busy_s = min(cpu_busy_ns, duration_ns) / 1e9
        shortfall_s = busy_s - ledger.ticks / frequency_hz
        withheld = shortfall_s * frequency_hz
        if shortfall_s <= _noise_s(busy_s, duration_ns / 1e9, frequency_hz):
            # As many as came while it ran: on a CPU that is never idle, one for each period.
            stood_ns = (throttled_ns or {}).get(cpu, 0)
            withheld = ledger.ticks * stood_ns // max(duration_ns - stood_ns, stood_ns, 1)
        seen = ledger if ledger.ticks else overall
        share = 1 - seen.filtered / seen.ticks if seen.ticks else 0.0
        if missed := round(withheld * share):
            additions[cpu] = Ledger(ticks=missed, missed=missed)
    return additions


def _noise_s(busy_s: float, duration_s: float, frequency_hz: int) -> float:
    idle_share = 1 - busy_s / duration_s if duration_s else 0.0
    deviation_s = math.sqrt(busy_s * idle_share * (_SLOWEST_SCHEDULER_TICK_S + 1 / frequency_hz))
    return _TOLERANCE * busy_s + _DEVIATIONS * deviation_s + _ROUNDING_S + 2 / frequency_hz
