"""Joins intervals without blurring a rate or hiding a loss.

Counts add up, but for those of a value that is a snapshot: there the later interval's stand.
"""

from dataclasses import replace

from fleetprof.profiles.model import Interval

# Starts are read from the wall clock and durations from a steady one, so they never quite agree.
_CLOCK_SLACK_NS = 1_000_000


def append(joined: list[Interval], interval: Interval) -> None:
    """Joins it to the last if there is no gap between them, one rate, and drops in both or neither.

    Samples with timestamps are never joined with samples without. `interval` is left as it is.
    """
    if joined and continues(joined[-1], interval):
        last = joined[-1]
        _add_presence(last, interval)
        add_figures(last, interval)
        if last.kind.type.has_snapshots:
            last = joined[-1] = without_snapshots(last)
        last.counts.update(interval.counts)
    else:
        last = replace(interval, counts=interval.counts.copy(), timeline={})
        last.pod_ns = interval.pod_ns.copy()
        joined.append(last)
    for stack, moments in interval.timeline.items():
        last.timeline.setdefault(stack, []).extend(moments)


def without_snapshots(interval: Interval) -> Interval:
    """What is left of it once a later one has come."""
    return interval.where(lambda labels: not interval.value_of(labels).is_snapshot)


def add_figures(into: Interval, interval: Interval) -> None:
    """All but the samples, and whose they are. The result spans both."""
    end_ns = max(each.start_ns + each.duration_ns for each in (into, interval))
    into.start_ns = min(into.start_ns, interval.start_ns)
    into.duration_ns = end_ns - into.start_ns
    into.ledger += interval.ledger
    if interval.late_names:
        into.late_names = into.late_names | interval.late_names
    if into.at_risk is not None:
        into.at_risk = None if interval.at_risk is None else into.at_risk | interval.at_risk
    into.cpu_tax = max(into.cpu_tax or 0, interval.cpu_tax or 0) or None
    into.node_tax = max(into.node_tax or 0, interval.node_tax or 0) or None


def _add_presence(into: Interval, interval: Interval) -> None:
    """Keeps `into.pod_ns` true. It comes before the other's counts and duration are added."""
    into.pod_ns = into.pod_ns or into.presence_ns()
    for pod, present_ns in interval.presence_ns().items():
        into.pod_ns[pod] = into.pod_ns.get(pod, 0) + present_ns


def continues(earlier: Interval, later: Interval) -> bool:
    return (
        (earlier.kind, earlier.rate) == (later.kind, later.rate)
        and not (earlier.parts or later.parts)
        and bool(earlier.ledger.dropped) == bool(later.ledger.dropped)
        and (
            bool(earlier.timeline) == bool(later.timeline) or not (earlier.counts and later.counts)
        )
        and abs(later.start_ns - earlier.start_ns - earlier.duration_ns) <= _CLOCK_SLACK_NS
    )
