"""A breach that an agent remembers, in words."""

from collections.abc import Callable

from fleetprof.api.agent_pb2 import Breach, Measurement
from fleetprof.api.protocol import Cause
from fleetprof.api.units import format_percent
from fleetprof.verdict.figures import cpu_tax, ledger_of, target_slowdown
from fleetprof.verdict.kinds import at_rates

_FIGURES: dict[str, tuple[str, Callable[[Measurement], float | None]]] = {
    Cause.CPU_TAX: ("CPU tax", cpu_tax),
    Cause.TARGET_SLOWDOWN: ("Target slowdown", target_slowdown),
    Cause.DROP_RATE: ("Drop rate", lambda measurement: ledger_of(measurement).drop_rate),
}


def breach_figure(breach: Breach) -> float | None:
    """None for a budget that only a newer agent knows."""
    return _FIGURES[breach.reason][1](breach.measurement) if breach.reason in _FIGURES else None


def describe_breach(node: str, breach: Breach) -> str:
    """Such as "CPU tax on worker-1 was 2% at 997 Hz, over the budget of 1%"."""
    noun = _FIGURES[breach.reason][0] if breach.reason in _FIGURES else breach.reason or "The cost"
    budget = f"the budget of {breach.budget}" if breach.budget else "its budget"
    figure = breach_figure(breach)
    if not figure:
        return f"{noun} on {node} was over {budget}"
    text = format_percent(figure)
    text = f"just above {text}" if text == breach.budget else text
    rates = at_rates(breach.measurement, breach.measurement.frequency_hz)
    return f"{noun} on {node} was {text}{rates}, over {budget}"
