"""The cells and sentences of an overview."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from fleetprof.api.status import Dropped, LastBreach, Summary, format_time
from fleetprof.api.units import share_in
from fleetprof.base.listing import some
from fleetprof.verdict.conditions import counted
from fleetprof_client.outcomes import ExitCode
from fleetprof_client.overview.layout import Span
from fleetprof_client.overview.model import (
    FLAGGED,
    UNJUDGED,
    NodeView,
    Note,
    Overview,
    Placement,
    PolicyView,
    Verdict,
)
from fleetprof_client.overview.objects import Policy

FIGURE_HEADINGS = ("TAX/BUDGET", "SLOWDOWN", "DROPS", "HZ/ASKED")
_UNKNOWN = "-"
_BAD = "bold red"
_STYLES = (
    dict.fromkeys(FLAGGED, _BAD)
    | dict.fromkeys((*UNJUDGED, Verdict.THROTTLED), "yellow")
    | {Verdict.OK: "green", Verdict.IDLE: "dim"}
)


def verdict_cell(verdict: Verdict) -> Span:
    return Span(verdict.value, _STYLES[verdict])


def policy_figures(view: PolicyView) -> list[Span]:
    summary = view.summary or Summary()
    rates = [placement.frequency_hz for placement in view.placements] if view.summary else []
    worst = summary.worst_cpu_tax, view.worst_slowdown, summary.worst_drop_rate
    return _figures(view.policy, worst, rates)


def placement_figures(placement: Placement, policy: Policy) -> list[Span]:
    figures = placement.figures
    measured = figures.cpu_tax, figures.target_slowdown, figures.drop_rate
    return _figures(policy, measured, [placement.frequency_hz])


def node_tax(view: NodeView) -> Span:
    return _beside(view.status.cpu_tax, view.status.max_cpu_tax or _UNKNOWN)


def _figures(
    policy: Policy, measured: Sequence[str | None], rates: Iterable[int | None]
) -> list[Span]:
    budget = policy.budget
    budgets = budget.max_cpu_tax, budget.max_target_slowdown, budget.max_drop_rate
    known = {rate for rate in rates if rate is not None}
    in_force = "-".join(map(str, sorted({min(known), max(known)}))) if known else _UNKNOWN
    lowered = any(rate < policy.frequency_hz for rate in known)
    rate = f"{in_force}/{policy.frequency_hz}" if policy.frequency_hz else "OffCPU"
    return [*map(_beside, measured, budgets), Span(rate, "yellow" if lowered else "")]


def _beside(figure: str | None, budget: str) -> Span:
    """One word, so that awk finds the columns."""
    measured, limit = share_in(figure), share_in(budget)
    if measured is None:
        return Span(f"{_UNKNOWN}/{budget}")
    if limit is not None and measured > limit:
        return Span(f"{figure}>{budget}", _BAD)
    return Span(f"{figure}/{budget}")


def note_text(note: Note) -> str:
    label = note.type if note.status == "True" else f"{note.type}={note.status}"
    return f"{label} ({note.reason}): {note.message}"


def breach_text(breach: LastBreach, now: datetime) -> str:
    when = format_time(breach.time)
    age_s = int(now.timestamp() - breach.time.timestamp())
    for unit, seconds in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if age_s >= seconds:
            when += f" ({counted(age_s // seconds, unit)} ago)"
            break
    return f"Last breach: {when} on {breach.node}, {breach.reason}: {breach.message}"


def drop_lines(placement: Placement, limit: int | None) -> list[str]:
    """The drops by cause, and then by CPU, the worst first."""
    lines, dropped = [], 0
    for kind, noun in ((placement.figures.samples, ""), (placement.figures.off_cpu, " blocks")):
        if kind and (lost := _total(kind.dropped)):
            lines.append(
                f"Dropped {lost:,} of {kind.recorded + lost:,}{noun}: {_causes(kind.dropped)}"
            )
            dropped += lost
    if not dropped:
        return []
    cpus = sorted(placement.drops_by_cpu, key=_total, reverse=True)[:limit]
    if cpus:
        parts = [f"CPU {cpu.cpu}: {_causes(cpu)}" for cpu in cpus]
        if (rest := dropped - sum(map(_total, cpus))) > 0:
            parts.append(f"other CPUs: {rest:,}")
        lines.append("; ".join(parts))
    return lines


def _total(dropped: Dropped) -> int:
    return dropped.map_full + dropped.buffer_full + dropped.missed + dropped.unwritten


def _causes(dropped: Dropped) -> str:
    counts = dropped.model_dump(include=set(Dropped.model_fields))
    ordered = sorted(counts.items(), key=lambda item: -item[1])
    return ", ".join(f"{count:,} {cause}" for cause, count in ordered if count)


def conclusion(overview: Overview) -> str:
    """Why the exit code is what it is."""
    return f"{_verdicts(overview)} {overview.unseen}".rstrip()


def _verdicts(overview: Overview) -> str:
    if not overview.policies:
        there = f"is no policy {overview.only}" if overview.only else "are no policies"
        return f"No verdict: there {there}, so nothing is measured."
    parts = [
        f"{label}: {some(names)}."
        for label, verdicts in (
            ("Flagged", FLAGGED),
            ("No verdict", (Verdict.STALLED, Verdict.UNKNOWN)),
            ("Matching nothing", (Verdict.NO_TARGETS,)),
            ("Throttled to stay within budget", (Verdict.THROTTLED,)),
        )
        if (names := overview.named(*verdicts))
    ]
    if overview.exit_code is ExitCode.FINE:
        parts.insert(0, "Nothing is over a budget.")
    return " ".join(parts) or "No verdict: no policy is running, so nothing is measured."
