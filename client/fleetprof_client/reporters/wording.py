"""What a report says about the data: its losses, its rates, and what was left out."""

from collections.abc import Iterator
from datetime import UTC, datetime

from fleetprof.api.units import format_percent
from fleetprof.base.escaping import printable
from fleetprof.base.listing import some
from fleetprof.profiles.coverage import describe_missing
from fleetprof.profiles.kinds import ProfileType
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import INCOMPLETE, SAMPLES, TRUNCATED
from fleetprof_client.reporters.totals import Totals, drops_by_cause

NAME_WIDTH = 72
"""In a table, a longer name pushes its file out of line."""
_MAX_LISTED = 4


def describe_drops(ledger: Ledger, type: ProfileType) -> str:
    causes = (f"{cause} {count:,}" for cause, count in drops_by_cause(ledger).items() if count)
    return (
        f"{ledger.dropped:,} of {ledger.recorded + ledger.dropped:,} {type.events} "
        f"({format_percent(ledger.drop_rate)}) were dropped: {', '.join(causes)}"
    )


def remedy_for_drops(ledger: Ledger, type: ProfileType) -> str:
    drops = drops_by_cause(ledger)
    return type.remedies[max(drops, key=drops.__getitem__)]


def describe_left_out(totals: Totals) -> str:
    left_out, kept = totals.left_out, totals.kept
    return (
        f"{left_out.intervals:,} of {left_out.intervals + kept.intervals:,} intervals "
        f"({seconds(left_out.duration_ns)} of {seconds(left_out.duration_ns + kept.duration_ns)}), "
        f"with {left_out.ledger.recorded:,} recorded and "
        f"{left_out.ledger.dropped:,} dropped {totals.type.events}"
    )


def describe_rates(totals: Totals) -> str:
    if not totals.type.is_periodic:
        return _describe_thinning(totals)
    rates = totals.frequencies_hz
    if len(rates) < 2:
        return f"{rates[0]:,} Hz" if rates else "unknown" if totals.without_ledger else "none"
    return (
        f"{rates[0]:,} to {rates[-1]:,} Hz; counts are weighed by CPU time, "
        f"as samples at {rates[-1]:,} Hz"
    )


def _describe_thinning(totals: Totals) -> str:
    if not totals.thinnings:
        return "none"
    shortest = sorted({min(totals.min_blocks_ns), max(totals.min_blocks_ns)})
    length = f" of {' to '.join(f'{ns / 1e6:g}ms' for ns in shortest)} or more"
    length *= "min_block_ns" in totals.type.rate_fields
    events = totals.type.events
    if (most := max(totals.thinnings)) == 1:
        return f"every {events.removesuffix('s')}{length}"
    at_times = "at times only " if len(totals.thinnings) > 1 else ""
    return f"{at_times}one in {most:,} {events}{length}, weighted to stand for all"


def _amounts(totals: Totals) -> dict[str, str]:
    """The lines of the header that say how much there is. The first is the total."""
    type, ledger = totals.type, totals.kept.ledger
    if totals.unit == SAMPLES:
        return {"Samples": totals.figure(ledger.recorded)}
    if type.is_periodic:
        return {"Total": f"{ledger.recorded:,} {printable(totals.unit)}"}
    shares = (
        f"{format_percent(count / totals.counted)} {printable(value)}"
        for value, count in totals.by_leaf_label().items()
        if count
    )
    total = ", ".join((f"{totals.amount(totals.counted)} over all threads", *shares))
    events = (f"{getattr(ledger, name):,} {name}" for name in ("recorded", *type.skipped_fields))
    return {
        _heading(type.title): f"{total}; figures are {totals.scale.unit}",
        _heading(type.events): ", ".join(events),
    }


def _heading(words: str) -> str:
    return words[0].upper() + words[1:]


def describe_tax(totals: Totals) -> str:
    """Empty where none was recorded."""
    whose = {"this policy": totals.worst_tax, "all of fleetprof": totals.worst_node_tax}
    known = [f"{format_percent(tax)} for {who}" for who, tax in whose.items() if tax is not None]
    return f"at most {', and '.join(known)}".replace(" for", " of a node for", 1) if known else ""


def header(totals: Totals) -> Iterator[tuple[str, str]]:
    """What stands above a report."""
    ledger = totals.kept.ledger
    if totals.policies:
        yield "Policy", listing(totals.policies)
        yield "Node", listing(totals.nodes) or "none"
    if totals.coverage.narrowed:
        yield "Only", printable(", ".join(totals.coverage.narrowed))
    if totals.coverage.missing:
        yield "Missing", f"PARTIAL: {describe_missing(totals.coverage.missing)}"
    if totals.without_ledger:
        yield "File", listing(totals.without_ledger)
    if totals.start_ns is not None:
        span = f"{timestamp(totals.start_ns)} to {timestamp(totals.end_ns)}"
        summed = " on all nodes together" if len(totals.nodes) > 1 else ""
        yield "Time", f"{span}, {seconds(totals.kept.duration_ns)} sampled{summed}"
    yield "Rate", describe_rates(totals)
    if tax := describe_tax(totals):
        yield "Tax", tax
    yield from _amounts(totals).items()
    sound = "unknown" if totals.without_ledger else "0"
    drops = describe_drops(ledger, totals.type)
    yield "Dropped", f"LOSSY: {drops}" if ledger.dropped else sound
    if totals.left_out.intervals:
        yield "Left out", describe_left_out(totals)
    for label, marker in (("Truncated", TRUNCATED), ("Incomplete", INCOMPLETE)):
        count = totals.samples_marked(marker)
        amount = totals.amount(count)
        yield label, f"{amount} ({format_percent(count / totals.counted)})" if count else sound


def describe_base(totals: Totals, base: Totals) -> Iterator[tuple[str, str]]:
    """What a comparison adds to the header. Shares alone would hide that everything got slower."""
    facts = dict(header(base))
    yield "Base", facts.get("Policy") or facts["File"]
    total = _heading(base.type.title)
    for label in ("Only", "Missing", "Time", "Rate", "Samples", total, "Dropped"):
        if label in facts:
            yield f"  {label}", facts[label]
    if (before := base.cores_per_replica) and (after := totals.cores_per_replica):
        yield "CPU", f"{before:.3g} to {after:.3g} cores a replica ({after / before - 1:+.1%})"


def timestamp(time_ns: int | None) -> str | None:
    if time_ns is None:
        return None
    return datetime.fromtimestamp(time_ns // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def notices(totals: Totals) -> list[str]:
    """What the reader should know, whatever the format."""
    ledger = totals.kept.ledger
    found = list(totals.coverage.notes)
    if totals.coverage.missing:
        found.append(f"this profile is partial: {describe_missing(totals.coverage.missing)}")
    if ledger.dropped:
        found.append(f"this profile is lossy: {describe_drops(ledger, totals.type)}")
    if totals.without_ledger:
        found.append(
            f"the loss in {listing(totals.without_ledger)} is unknown: only fleetprof's own "
            "profiles count what was dropped"
        )
    if totals.left_out.intervals:
        found.append(f"left out as lossy: {describe_left_out(totals)}")
    if len(totals.frequencies_hz) > 1:
        found.append(f"rates differ, from {describe_rates(totals)}")
    if len(totals.policies) > 1:
        found.append(
            f"adding up the policies {listing(totals.policies)}: "
            "time that several of them sampled counts once for each"
        )
    if not totals.counted:
        found.append(why_empty(totals))
    return found


def why_empty(totals: Totals) -> str:
    """For totals in which no interval, kept or left out, has a sample."""
    ledger = totals.kept.ledger + totals.left_out.ledger
    type = totals.type
    if ledger.dropped:
        return (
            f"there are no {type.events}, because every one was lost "
            f"({describe_drops(ledger, type)}). "
            f"The targets did run: {remedy_for_drops(ledger, type)}."
        )
    why = type.why_none.format(time=seconds(totals.kept.duration_ns), ledger=ledger)
    idle = f"there are no {type.events}, because {why}"
    if type.skipped_fields and totals.kept.intervals:
        return idle  # Whatever else is so, the reader should learn how many were passed over.
    if totals.without_ledger or totals.coverage.missing:
        return "there are no samples."
    if totals.coverage.narrowed:
        return f"there are no samples of {', '.join(totals.coverage.narrowed)} in that time."
    if totals.coverage.notes and not totals.kept.intervals:
        return "there are no samples in that time."
    if not totals.kept.intervals:
        return (
            "there are no samples, because there were no targets, and so no timer ran. "
            "Check that the policy's target exists on the node."
        )
    return idle


def title(totals: Totals) -> str:
    return listing(totals.policies | totals.without_ledger)


def listing(names: set[str]) -> str:
    return some(sorted(names), _MAX_LISTED, show=printable)


def seconds(duration_ns: int) -> str:
    return f"{duration_ns / 1e9:,.1f} s"
