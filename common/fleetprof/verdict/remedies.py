"""Why a node drops samples, and the settings that would stop it, each with its value.

Only remedies that apply are offered. A larger maxStacks is enough for every dropped sample to have
been a new stack, and a larger bufferPages for all that the worst CPU lost. A lower rate, a shorter
interval and a narrower target are in proportion to the load that did fit.
"""

import math

from fleetprof.api.agent_pb2 import PolicyReport
from fleetprof.api.caps import Caps
from fleetprof.api.policy import MAX_BUFFER_PAGES, MAX_FREQUENCY_HZ, MAX_STACKS, PolicySpec
from fleetprof.api.rates import is_prime
from fleetprof.api.reasons import BudgetReason, NoticeReason
from fleetprof.api.units import format_percent, parse_duration
from fleetprof.profiles.ledger import Ledger
from fleetprof.verdict.capped import ASK, raise_cap
from fleetprof.verdict.figures import ledger_of

_SAMPLES_PER_PAGE = 4096 // 40
"""With its header, a streamed sample takes 40 bytes. No architecture has smaller pages."""


def highest_rate_up_to(limit_hz: float, caps: Caps | None = None) -> int | None:
    """The highest prime that a policy may ask for; 1 below 2, and None below 1."""
    if caps is not None:
        return caps.rate_up_to(limit_hz)
    rates = range(int(min(limit_hz, MAX_FREQUENCY_HZ)), 0, -1)
    return next((rate for rate in rates if rate == 1 or is_prime(rate)), None)


def measured_rate(spec: PolicySpec, report: PolicyReport) -> int:
    return report.measurement.frequency_hz or report.frequency_hz or spec.sampling.frequency_hz


def drop_cause(ledger: Ledger) -> str:
    """The cause of most drops, as a condition's reason."""
    causes = {
        BudgetReason.MAP_FULL: ledger.map_full,
        BudgetReason.BUFFER_FULL: ledger.buffer_full,
        BudgetReason.MISSED: ledger.missed,
        BudgetReason.UNWRITTEN: ledger.unwritten,
    }
    return max(causes, key=causes.__getitem__)


def drop_counts(spec: PolicySpec, ledger: Ledger) -> str:
    streamed = spec.collection.mode == "Stream"
    buffer = "a buffer for samples or new stacks" if streamed else "the buffer for new stacks"
    causes = [
        (ledger.map_full, "found the stack map full (mapFull)"),
        (ledger.buffer_full, f"found {buffer} full (bufferFull)"),
        (ledger.missed, "were withheld by the kernel (missed)"),
        (ledger.unwritten, "were refused by the node's disk (unwritten)"),
    ]
    return ", ".join(f"{count} {words}" for count, words in sorted(causes, reverse=True) if count)


def drop_remedy(spec: PolicySpec, report: PolicyReport, map_bytes: int, caps: Caps | None) -> str:
    """More room first, then fewer samples. `map_bytes` is the node's, or zero if not known."""
    ledger = ledger_of(report.measurement)
    cause, streamed = drop_cause(ledger), spec.collection.mode == "Stream"
    if cause == BudgetReason.MISSED and any(
        each.reason == NoticeReason.LEDGER_IMBALANCE for each in report.notices
    ):
        see = f"{ASK} see" if caps else "see"
        return f"No setting of the policy will help: {see} LedgerImbalance in the node's status."
    fitting = 1 - ledger.drop_rate  # The share of the load that there is room for.
    context = ""
    remedies: list[str] = []
    if cause == BudgetReason.MAP_FULL and not streamed:
        fitting = _share_of_stacks_held(spec, report, ledger)
        context, remedies = _more_stacks(spec, report, ledger, map_bytes, caps)
        # With autoGrow the agent reads early already.
        interval_s = math.floor(spec.collection.interval_s * fitting)
        shortest_s = parse_duration(caps.min_interval) if caps else 1
        if interval_s >= shortest_s and not spec.collection.auto_grow:
            remedies.append(f"shorten collection.interval to {interval_s}s")
    elif cause == BudgetReason.BUFFER_FULL:
        if streamed:
            worst = max(report.measurement.cpus, key=lambda cpu: cpu.buffer_full)
            fitting = min(fitting, worst.recorded / (worst.recorded + worst.buffer_full))
            context, remedies = _more_pages(spec, report, worst.buffer_full, map_bytes)
        # Half of a depth that few stacks reach would save nothing.
        depth = min(report.stack_depth or spec.sampling.stack_depth, 64)
        if depth > 1:
            # A streamed sample has one size. Only a new stack, in the shared buffer, has frames.
            proviso = " if most stacks are distinct" if streamed else ""
            remedies.append(f"lower sampling.stackDepth to {depth // 2}{proviso}")

    rate_hz = measured_rate(spec, report)
    if rate := highest_rate_up_to(min(rate_hz * fitting, rate_hz - 1), caps):
        remedies.append(f"lower sampling.frequencyHz to {rate}")
    # The kernel withholds a tick before anything looks at the target.
    if cause != BudgetReason.MISSED:
        share = math.floor(100 * fitting) / 100
        extent = f" to {format_percent(share)} of its CPU time" if share else ""
        remedies.append(f"narrow the target{extent}")
    check = f"{ASK} check" if caps else "check"
    words = ", or ".join(remedies) or f"{check} the node's kernel.perf_event_max_sample_rate"
    return f"{context}{words[0].upper()}{words[1:]}."


def _share_of_stacks_held(spec: PolicySpec, report: PolicyReport, ledger: Ledger) -> float:
    """Samples of stacks that are held take no more room, so the drop rate understates the lack."""
    intervals = max(1.0, report.measurement.window_ns / 1e9 / spec.collection.interval_s)
    held = min(ledger.recorded, intervals * (report.max_stacks or spec.collection.max_stacks))
    return held / (held + ledger.map_full)


def _more_stacks(
    spec: PolicySpec, report: PolicyReport, ledger: Ledger, map_bytes: int, caps: Caps | None
) -> tuple[str, list[str]]:
    """Room for every dropped sample to have been a new stack, and all in one interval."""
    asked = spec.collection.max_stacks
    held = report.max_stacks or asked
    if ledger.recorded < min(asked, held) and not report.cannot_grow:
        return "The map that the node's policies share filled before this one's quota. ", []
    most = _ticks_per_interval(spec, report) * len(report.measurement.cpus)
    needed = _larger(held, min(held + ledger.map_full, most), MAX_STACKS)
    if caps is not None:
        if held < asked:
            return f"The namespace's share of map memory holds maxStacks at {held}. ", []
        if asked < caps.max_stacks:
            return "", [f"raise collection.maxStacks to {min(needed, caps.max_stacks)}"]
        return "", [raise_cap("collection.maxStacks", caps.max_stacks)]
    return _enlarge(spec, report, "maxStacks", (asked, held, needed), map_bytes)


def _more_pages(
    spec: PolicySpec, report: PolicyReport, lost: int, map_bytes: int
) -> tuple[str, list[str]]:
    """Room for all that the worst CPU lost to have come between two reads."""
    asked = spec.collection.buffer_pages
    held = report.buffer_pages or asked
    samples = min(held * _SAMPLES_PER_PAGE + lost, _ticks_per_interval(spec, report))
    needed = _larger(held, math.ceil(samples / _SAMPLES_PER_PAGE), MAX_BUFFER_PAGES)
    return _enlarge(spec, report, "bufferPages", (asked, held, needed), map_bytes)


def _enlarge(
    spec: PolicySpec, report: PolicyReport, field: str, sizes: tuple[int, int, int], map_bytes: int
) -> tuple[str, list[str]]:
    """What the agent has done about the size, and what is left for the reader to do."""
    asked, held, needed = sizes
    context, remedies = "", []
    if needed > held:
        raise_field = f"collection.{field} to {needed}"
        if report.cannot_grow or held < asked:
            context = f"The node's ceiling on map memory holds {field} at {held}. "
            # As if all of the node's map memory were this policy's, so it is never too little.
            mebibytes = math.ceil(map_bytes * needed / held / 2**20)
            words = f"raise the agent's --max-map-memory{f' to {mebibytes}Mi' if mebibytes else ''}"
            enough = spec.collection.auto_grow or needed <= asked
            remedies.append(words if enough else f"{words} and {raise_field}")
        else:
            context = f"autoGrow has raised {field} to {held}. " if held > asked else ""
            remedies.append(f"raise {raise_field}")
    if not spec.collection.auto_grow and held >= asked:
        remedies.append("set collection.autoGrow to true")
    return context, remedies


def _ticks_per_interval(spec: PolicySpec, report: PolicyReport) -> int:
    """On one CPU."""
    return math.ceil(measured_rate(spec, report) * spec.collection.interval_s)


def _larger(held: int, needed: int, limit: int) -> int:
    """A power of two that is at least double, if the limit allows."""
    return min(1 << (max(2 * held, needed) - 1).bit_length(), limit)
