"""What a report says about the data: its losses, its rates, and what was left out."""

from collections.abc import Iterator
from datetime import UTC, datetime

from fleetprof.api.units import format_percent
from fleetprof.escaping import printable
from fleetprof.listing import some
from fleetprof.profiles.coverage import describe_missing
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import INCOMPLETE, SAMPLES, TRUNCATED
from fleetprof_client.reporters.totals import Totals, drops_by_cause

_REMEDIES = {
    "mapFull": "raise collection.maxStacks or shorten collection.interval",
    "bufferFull": "lower sampling.frequencyHz or sampling.stackDepth, narrow the target, "
    "or in Stream mode raise collection.bufferPages",
    "missed": "lower sampling.frequencyHz",
}
_BLOCKS = "blocks"
_REMEDY_FOR_BLOCKS = (
    "raise offCPU.minBlock, narrow the target, or raise collection.maxStacks "
    "(in Stream mode, collection.bufferPages)"
)
_MAX_LISTED = 4


def describe_drops(ledger: Ledger, things: str = SAMPLES) -> str:
    causes = (f"{cause} {count:,}" for cause, count in drops_by_cause(ledger).items() if count)
    return (
        f"{ledger.dropped:,} of {ledger.recorded + ledger.dropped:,} {things} "
        f"({format_percent(ledger.drop_rate)}) were dropped: {', '.join(causes)}"
    )


def things_of(totals: Totals) -> str:
    """What its ledger counts."""
    return _BLOCKS if totals.is_off_cpu else SAMPLES


def remedy_for_drops(ledger: Ledger, things: str = SAMPLES) -> str:
    drops = drops_by_cause(ledger)
    if things == _BLOCKS:
        return _REMEDY_FOR_BLOCKS
    return _REMEDIES[max(drops, key=drops.__getitem__)]


def describe_left_out(totals: Totals) -> str:
    left_out, kept = totals.left_out, totals.kept
    return (
        f"{left_out.intervals:,} of {left_out.intervals + kept.intervals:,} intervals "
        f"({seconds(left_out.duration_ns)} of {seconds(left_out.duration_ns + kept.duration_ns)}), "
        f"with {left_out.ledger.recorded:,} recorded and "
        f"{left_out.ledger.dropped:,} dropped {things_of(totals)}"
    )


def describe_rates(totals: Totals) -> str:
    if totals.is_off_cpu:
        return _describe_blocks(totals)
    rates = totals.frequencies_hz
    if len(rates) < 2:
        return f"{rates[0]:,} Hz" if rates else "unknown" if totals.without_ledger else "none"
    return (
        f"{rates[0]:,} to {rates[-1]:,} Hz; counts are weighed by CPU time, "
        f"as samples at {rates[-1]:,} Hz"
    )


def _describe_blocks(totals: Totals) -> str:
    if not totals.thinnings:
        return "none"
    shortest = sorted({min(totals.min_blocks_ns), max(totals.min_blocks_ns)})
    length = f"of {' to '.join(f'{ns / 1e6:g}ms' for ns in shortest)} or more"
    if (most := max(totals.thinnings)) == 1:
        return f"every block {length}"
    at_times = "at times only " if len(totals.thinnings) > 1 else ""
    return f"{at_times}one in {most:,} blocks {length}, weighted to stand for all"


def _time_off_cpu(totals: Totals) -> str:
    shares = (
        f"{format_percent(ns / totals.counted)} {state}"
        for state, ns in totals.ns_by_state().items()
        if ns
    )
    return ", ".join((f"{totals.counted / 1e9:,.3f} s over all threads", *shares))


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
    if totals.is_off_cpu:
        yield "Off-CPU", f"{_time_off_cpu(totals)}; figures are microseconds"
        yield (
            "Blocks",
            f"{ledger.recorded:,} recorded, {ledger.short:,} short, {ledger.thinned:,} thinned",
        )
    elif totals.unit == SAMPLES:
        yield "Samples", totals.figure(ledger.recorded)
    else:
        yield "Total", f"{ledger.recorded:,} {printable(totals.unit)}"
    sound = "unknown" if totals.without_ledger else "0"
    drops = describe_drops(ledger, things_of(totals))
    yield "Dropped", f"LOSSY: {drops}" if ledger.dropped else sound
    if totals.left_out.intervals:
        yield "Left out", describe_left_out(totals)
    for label, marker in (("Truncated", TRUNCATED), ("Incomplete", INCOMPLETE)):
        count = totals.samples_marked(marker)
        amount = f"{count / 1e9:,.3f} s" if totals.is_off_cpu else totals.figure(count)
        yield label, f"{amount} ({format_percent(count / totals.counted)})" if count else sound


def describe_base(totals: Totals, base: Totals) -> Iterator[tuple[str, str]]:
    """What a comparison adds to the header. Shares alone would hide that everything got slower."""
    facts = dict(header(base))
    yield "Base", facts.get("Policy") or facts["File"]
    for label in ("Only", "Missing", "Time", "Rate", "Samples", "Off-CPU", "Dropped"):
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
        found.append(f"this profile is lossy: {describe_drops(ledger, things_of(totals))}")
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
    if 2 * totals.samples_marked(INCOMPLETE) > totals.counted:
        found.append(
            "most stacks are incomplete: their leaves are right, but callers are missing. "
            "`quality` in the policy's status, or in the status file that `record` wrote, names "
            "the binaries and the remedy."
        )
    if not totals.counted:
        found.append(why_empty(totals))
    return found


def why_empty(totals: Totals) -> str:
    """For totals in which no interval, kept or left out, has a sample."""
    ledger = totals.kept.ledger + totals.left_out.ledger
    things = things_of(totals)
    if ledger.dropped:
        return (
            f"there are no {things}, because every one was lost "
            f"({describe_drops(ledger, things)}). "
            f"The targets did run: {remedy_for_drops(ledger, things)}."
        )
    if totals.is_off_cpu and totals.kept.intervals:
        return (
            "there are no blocks, because no target left a CPU for long enough in "
            f"{seconds(totals.kept.duration_ns)} ({ledger.short:,} blocks were shorter than "
            "offCPU.minBlock). A thread that was already blocked when the policy started shows "
            "once it has run again."
        )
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
    return (
        "there are no samples, because the targets weren't on a CPU at any tick in "
        f"{seconds(totals.kept.duration_ns)}. Nothing was lost. Time spent waiting shows only in "
        "an off-CPU profile: add OffCPU to the policy's profiles, or record with --profiles OffCPU."
    )


def title(totals: Totals) -> str:
    return listing(totals.policies | totals.without_ledger)


def listing(names: set[str]) -> str:
    return some(sorted(names), _MAX_LISTED, show=printable)


def seconds(duration_ns: int) -> str:
    return f"{duration_ns / 1e9:,.1f} s"
