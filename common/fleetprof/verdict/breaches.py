"""A breach that an agent remembers, in words."""

from fleetprof.api import agent_pb2
from fleetprof.api.protocol import Cause
from fleetprof.api.units import format_percent
from fleetprof.verdict.figures import cpu_tax, ledger_of, target_slowdown
from fleetprof.verdict.kinds import at_rates

_NOUNS: dict[str, str] = {
    Cause.CPU_TAX: "CPU tax",
    Cause.TARGET_SLOWDOWN: "Target slowdown",
    Cause.DROP_RATE: "Drop rate",
}


def breach_figure(breach: agent_pb2.Breach) -> float | None:
    """None for a budget that only a newer agent knows."""
    match breach.reason:
        case Cause.CPU_TAX:
            return cpu_tax(breach.measurement)
        case Cause.TARGET_SLOWDOWN:
            return target_slowdown(breach.measurement)
        case Cause.DROP_RATE:
            return ledger_of(breach.measurement).drop_rate
    return None


def describe_breach(node: str, breach: agent_pb2.Breach) -> str:
    """Such as "CPU tax on worker-1 was 2% at 997 Hz, over the budget of 1%"."""
    noun = _NOUNS.get(breach.reason, breach.reason or "The cost")
    budget = f"the budget of {breach.budget}" if breach.budget else "its budget"
    figure = breach_figure(breach)
    if not figure:
        return f"{noun} on {node} was over {budget}"
    text = format_percent(figure)
    text = f"just above {text}" if text == breach.budget else text
    rates = at_rates(breach.measurement, breach.measurement.frequency_hz)
    return f"{noun} on {node} was {text}{rates}, over {budget}"
