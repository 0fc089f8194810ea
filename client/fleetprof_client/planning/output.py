"""A forecast as text and as JSON."""

import json
import textwrap
from collections.abc import Iterator

from fleetprof.api.units import format_percent
from fleetprof.verdict.conditions import counted
from fleetprof_client.planning import memory, model, wording
from fleetprof_client.planning.costs import NAMES
from fleetprof_client.planning.forecast import Forecast, PolicyForecast
from fleetprof_client.planning.model import Tax, Traffic

JSON_VERSION = 1
_WIDTH = 100

_Row = tuple[str, str, str]
"""A label, a figure, and the key of its basis in `wording.bases`."""


def text_lines(plan: Forecast) -> Iterator[str]:
    fleet, bases = plan.fleet, wording.bases(plan)
    yield (
        f"Predicted for {counted(fleet.nodes, 'node')} of {counted(fleet.cores, 'core')}, "
        f"with {plan.unwinder} unwinding and {fleet.export} export"
    )
    sections = [(_title(each), [*_policy_rows(each, fleet.nodes)]) for each in plan.policies]
    if len(sections) > 1:
        title = f"All {len(sections)} together, with {counted(plan.timers, 'timer')} on each CPU"
        ceiling = _beside(plan.tax.total, model.NODE_CEILING, "ceiling")
        rows = [*_traffic_rows(plan.traffic, fleet.nodes), *_tax_rows(plan.tax, ceiling)]
        sections.append((title, rows))
    sections[-1][1].append(("Map memory", f"{wording.size(plan.map_bytes)} a host", "memory"))
    width = max(len(figure) for _, rows in sections for _, figure, _ in rows)
    for title, rows in sections:
        yield from ("", title)
        for label, figure, basis in rows:
            note = f"({bases[basis]})" if bases.get(basis) else ""
            yield f"  {label:<15}{figure:<{width}}  {note}".rstrip()
    yield from ("", "Assumptions")
    for assumption in wording.assumptions(plan):
        yield from textwrap.wrap(
            assumption,
            _WIDTH,
            initial_indent="  - ",
            subsequent_indent="    ",
            break_on_hyphens=False,
        )


def as_json(plan: Forecast) -> str:
    fleet, costs = plan.fleet, plan.costs
    document = {
        "version": JSON_VERSION,
        "nodes": fleet.nodes,
        "cores": fleet.cores,
        "busy": fleet.busy,
        "stacks": fleet.stacks,
        "unwinder": plan.unwinder,
        "export": fleet.export,
        "policies": [_policy_json(policy, fleet.nodes) for policy in plan.policies],
        "total": {
            **_traffic_json(plan.traffic, fleet.nodes),
            "cpuTax": _tax_json(plan.tax),
            "maxCPUTax": model.NODE_CEILING,
            "overCeiling": plan.over_ceiling,
            "timersPerCPU": plan.timers,
            "mapBytes": plan.map_bytes,
            "maxMapBytes": memory.CEILING_BYTES,
        },
        "warnings": list(wording.warnings(plan)),
        "bases": {figure: basis for figure, basis in wording.bases(plan).items() if basis},
        "assumptions": list(wording.assumptions(plan)),
        "costs": {
            name: {"value": getattr(costs, name), "from": costs.origins[name]} for name in NAMES
        },
        "sources": costs.sources,
    }
    return json.dumps(document, indent=2)


def _title(policy: PolicyForecast) -> str:
    load, mode = policy.load, policy.spec.collection.mode
    return f"{policy.name}: {load.hz:,} Hz, {counted(load.frames, 'frame')}, {mode} mode"


def _policy_rows(policy: PolicyForecast, nodes: int) -> Iterator[_Row]:
    budget = policy.spec.budget
    yield from _traffic_rows(policy.traffic, nodes)
    yield from _tax_rows(policy.tax, _beside(policy.tax.total, budget.max_cpu_tax_share, "budget"))
    yield "Worst CPU tax", f"{format_percent(policy.worst_tax)} if no stack ever repeats", "tax"
    slowdown = _beside(policy.slowdown, budget.max_target_slowdown_share, "budget")
    yield "Slowdown", slowdown, "slowdown"
    highest = f"{policy.highest_hz} Hz" if policy.highest_hz else "none"
    yield "Highest prime", f"{highest} within budgets and ceiling", "tax"


def _traffic_rows(traffic: Traffic, nodes: int) -> Iterator[_Row]:
    yield (
        "Samples",
        f"{_count(traffic.samples)}/s a host, {_count(traffic.samples * nodes)}/s in all",
        "",
    )
    for label, rate in (("Raw", traffic.raw_bytes), ("Compressed", traffic.compressed_bytes)):
        figure = f"{wording.size(rate)}/s a host, {wording.size(rate * nodes)}/s in all"
        yield label, figure, label.lower()


def _tax_rows(tax: Tax, total: str) -> Iterator[_Row]:
    yield "CPU tax", total, "tax"
    for part, share in tax._asdict().items():
        yield f"  {part}", format_percent(share), part


def _beside(share: float, limit: float, noun: str) -> str:
    verdict = "OVER" if share > limit else "within"
    return f"{format_percent(share)}, {verdict} the {noun} of {format_percent(limit)}"


def _count(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _policy_json(policy: PolicyForecast, nodes: int) -> dict[str, object]:
    return {
        "name": policy.name,
        "frequencyHz": policy.load.hz,
        "frames": policy.load.frames,
        "mode": policy.spec.collection.mode,
        "targetShare": policy.load.share,
        **_traffic_json(policy.traffic, nodes),
        "cpuTax": _tax_json(policy.tax),
        "worstCPUTax": policy.worst_tax,
        "maxCPUTax": policy.spec.budget.max_cpu_tax_share,
        "targetSlowdown": policy.slowdown,
        "maxTargetSlowdown": policy.spec.budget.max_target_slowdown_share,
        "overBudget": policy.over_budget,
        "dropsSamples": policy.drops,
        "highestPrimeHz": policy.highest_hz,
    }


def _traffic_json(traffic: Traffic, nodes: int) -> dict[str, dict[str, float]]:
    keys = ("samplesPerSecond", "rawBytesPerSecond", "compressedBytesPerSecond")
    return {
        key: {"host": rate, "fleet": rate * nodes} for key, rate in zip(keys, traffic, strict=True)
    }


def _tax_json(tax: Tax) -> dict[str, float]:
    return {"total": tax.total, **tax._asdict()}
