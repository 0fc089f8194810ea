"""What a report says about the data: its losses, its rates, and what was left out."""

from collections.abc import Iterator
from datetime import UTC, datetime

from fleetprof.api.units import format_percent
from fleetprof.profiles.coverage import describe_missing
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import INCOMPLETE, SAMPLES, TRUNCATED
from fleetprof.profiles.reporters.escaping import printable
from fleetprof.profiles.totals import Totals, drops_by_cause

_REMEDIES = {
    "mapFull": "raise collection.maxStacks or shorten collection.interval",
    "bufferFull": "lower sampling.frequencyHz or sampling.stackDepth, narrow the target, "
    "or in Stream mode raise collection.bufferPages",
    "missed": "lower sampling.frequencyHz",
}
_MAX_LISTED = 4


def describe_drops(ledger: Ledger) -> str:
    causes = (f"{cause} {count:,}" for cause, count in drops_by_cause(ledger).items() if count)
    return (
        f"{ledger.dropped:,} of {ledger.recorded + ledger.dropped:,} samples "
        f"({format_percent(ledger.drop_rate)}) were dropped: {', '.join(causes)}"
    )


def remedy_for_drops(ledger: Ledger) -> str:
    drops = drops_by_cause(ledger)
    return _REMEDIES[max(drops, key=drops.__getitem__)]


def describe_left_out(totals: Totals) -> str:
    left_out, kept = totals.left_out, totals.kept
    return (
        f"{left_out.intervals:,} of {left_out.intervals + kept.intervals:,} intervals "
        f"({seconds(left_out.duration_ns)} of {seconds(left_out.duration_ns + kept.duration_ns)}), "
        f"with {left_out.ledger.recorded:,} recorded and "
        f"{left_out.ledger.dropped:,} dropped samples"
    )


def describe_rates(totals: Totals) -> str:
    rates = totals.frequencies_hz
    if len(rates) < 2:
        return f"{rates[0]:,} Hz" if rates else "unknown" if totals.without_ledger else "none"
    return (
        f"{rates[0]:,} to {rates[-1]:,} Hz; counts are weighed by CPU time, "
        f"as samples at {rates[-1]:,} Hz"
    )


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
        yield "Time", f"{span}, {seconds(totals.kept.duration_ns)} sampled"
    yield "Rate", describe_rates(totals)
    if totals.worst_tax is not None:
        yield "Tax", f"at most {format_percent(totals.worst_tax)} of a node"
    if totals.unit == SAMPLES:
        yield "Samples", f"{ledger.recorded:,}"
    else:
        yield "Total", f"{ledger.recorded:,} {printable(totals.unit)}"
    sound = "unknown" if totals.without_ledger else "0"
    yield "Dropped", f"LOSSY: {describe_drops(ledger)}" if ledger.dropped else sound
    if totals.left_out.intervals:
        yield "Left out", describe_left_out(totals)
    for label, marker in (("Truncated", TRUNCATED), ("Incomplete", INCOMPLETE)):
        count = totals.samples_marked(marker)
        yield label, f"{count:,} ({format_percent(count / ledger.recorded)})" if count else sound


def describe_base(totals: Totals, base: Totals) -> Iterator[tuple[str, str]]:
    """What a comparison adds to the header. Shares alone would hide that everything got slower."""
    facts = dict(header(base))
    yield "Base", facts.get("Policy") or facts["File"]
    for label in ("Only", "Missing", "Time", "Rate", "Samples", "Dropped"):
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
        found.append(f"this profile is lossy: {describe_drops(ledger)}")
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
    if 2 * totals.samples_marked(INCOMPLETE) > ledger.recorded:
        found.append(
            "most stacks are incomplete: their leaves are right, but callers are missing. "
            "`quality` in the policy's status names the binaries and the remedy."
        )
    if not ledger.recorded:
        found.append(why_empty(totals))
    return found


def why_empty(totals: Totals) -> str:
    """For totals in which no interval, kept or left out, has a sample."""
    ledger = totals.kept.ledger + totals.left_out.ledger
    if ledger.dropped:
        return (
            f"there are no samples, because every one was lost ({describe_drops(ledger)}). "
            f"The targets did run: {remedy_for_drops(ledger)}."
        )
    if totals.without_ledger or totals.coverage.missing:
        return "there are no samples."
    if totals.coverage.narrowed:
        return f"there are no samples of {', '.join(totals.coverage.narrowed)} in that time."
    if not totals.kept.intervals:
        return (
            "there are no samples, because there were no targets, and so no timer ran. "
            "Check that the policy's target exists on the node."
        )
    return (
        "there are no samples, because the targets weren't on a CPU at any tick in "
        f"{seconds(totals.kept.duration_ns)}. Nothing was lost. Time spent waiting shows only in "
        "an off-CPU profile (OffCPU), which this release can't take."
    )


def title(totals: Totals) -> str:
    return listing(totals.policies | totals.without_ledger)


def listing(names: set[str]) -> str:
    shown = [printable(name) for name in sorted(names)[:_MAX_LISTED]]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def seconds(duration_ns: int) -> str:
    return f"{duration_ns / 1e9:,.1f} s"
