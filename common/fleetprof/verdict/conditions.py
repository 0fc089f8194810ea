"""The conditions that fleetprof writes, and how a verdict becomes one."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal, NamedTuple

from fleetprof.api.status import Condition
from fleetprof.api.units import format_percent

READY = "Ready"
"""This generation is in force. Throttling, suspension, expiry, zero targets or nodes keep it so."""
RECONCILING = "Reconciling"
"""Work is under way. Never True together with Stalled, and never for a budget."""
STALLED = "Stalled"
"""The generation can't come into force until someone acts."""
OVER_BUDGET = "OverBudget"
"""The tax or the target slowdown is over its budget, or was when the policy was suspended for it.

Unknown without a recent measurement.
"""
SAMPLES_DROPPED = "SamplesDropped"
"""The drop rate is over budget.maxDropRate. Unknown without a recent measurement."""
THROTTLED = "Throttled"
"""A node runs below the spec, or not at all, to hold a budget. Unknown without a recent report."""
ALIASING_RISK = "AliasingRisk"
"""sampling.frequencyHz keeps step with common timers. Of the policy only, not of each node."""
CAPPED = "Capped"
"""A PodProfilingPolicy runs with other settings than it asks for. Of that kind only."""
EXPORT_FAILED = "ExportFailed"
"""A node has given up profiles, or holds them back for a destination that is misconfigured or has
been away for its retryFor. Only where the chart sets a destination."""

BUDGET_CONDITIONS = (OVER_BUDGET, SAMPLES_DROPPED)
POLICY_CONDITIONS = (READY, RECONCILING, STALLED, *BUDGET_CONDITIONS, THROTTLED, ALIASING_RISK)


class Verdict(NamedTuple):
    """A condition without its history."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str


def find(conditions: Iterable[Condition], type: str) -> Condition | None:
    return next((condition for condition in conditions if condition.type == type), None)


def is_true(conditions: Iterable[Condition], type: str) -> bool:
    found = find(conditions, type)
    return found is not None and found.status == "True"


def stamp(
    verdicts: dict[str, Verdict], generation: int, now: datetime, previous: Iterable[Condition]
) -> tuple[Condition, ...]:
    """Make conditions, keeping the transition time of each whose status is unchanged."""
    since = {(old.type, old.status): old.last_transition_time for old in previous}
    return tuple(
        Condition(
            type=type,
            status=verdict.status,
            reason=verdict.reason,
            message=verdict.message,
            observed_generation=generation,
            last_transition_time=since.get((type, verdict.status), now.replace(microsecond=0)),
        )
        for type, verdict in verdicts.items()
    )


def sentence(text: str) -> str:
    """End an agent's words with a full stop, so that more can follow them."""
    text = text.strip()
    return text if not text or text.endswith((".", "!", "?")) else f"{text}."


def beside(share: float, budget: float) -> str:
    """A figure that stands next to its budget: never "1% is over the budget of 1%"."""
    text = format_percent(share)
    return f"just above {text}" if share > budget and text == format_percent(budget) else text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
