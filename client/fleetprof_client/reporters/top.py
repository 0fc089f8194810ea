"""The functions that weigh most, as a table or as JSON."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from fleetprof.api.units import format_percent
from fleetprof.base.escaping import printable
from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind
from fleetprof_client.reporters import wording
from fleetprof_client.reporters.source_files import files_of, place_of, short_names
from fleetprof_client.reporters.totals import Totals, drops_by_cause

JSON_VERSION = 1


class Row(NamedTuple):
    function: Frame
    own: float
    """Samples in the function itself."""
    total: float
    """Samples in it or in what it called."""


def rank(totals: Totals) -> list[Row]:
    """Hottest first. A function that recurses counts once in a sample."""
    function_of = functools.cache(attrgetter("function"))
    own = defaultdict[Frame, float](float)
    total = defaultdict[Frame, float](float)
    for stack, weight in totals.weights().items():
        code = [frame for frame in stack.frames if frame.kind != FrameKind.MARKER]
        frames = list(map(function_of, code or stack.frames)) or [INCOMPLETE]
        leaf = frames[0]
        if totals.type.ends_in_kernel:
            leaf = next((frame for frame in frames if frame.kind != FrameKind.KERNEL), leaf)
        own[leaf] += weight
        for frame in set(frames):
            total[frame] += weight
    rows = (Row(frame, own[frame], weight) for frame, weight in total.items())
    return sorted(rows, key=lambda row: (-row.own, -row.total, row.function))


def top_lines(totals: Totals, limit: int | None) -> Iterator[str]:
    for label, value in wording.header(totals):
        yield f"{label + ':':<12}{value}"
    rows = rank(totals)
    if not rows:
        return
    whole = sum(row.own for row in rows)
    shown, files = rows[:limit], short_names(files_of(row.function for row in rows))
    width = max(len("TOTAL"), len(totals.figure(whole)))
    names = [printable(row.function.name) for row in shown]
    name_width = min(max(len("FUNCTION"), *map(len, names)), wording.NAME_WIDTH)
    yield ""
    figures = f" SELF%  {'SELF':>{width}}  TOTAL%  {'TOTAL':>{width}}"
    yield f"{figures}  {'FUNCTION':<{name_width}}  BINARY"
    for row, name in zip(shown, names, strict=True):
        binary = printable(place_of(row.function, files))
        yield (
            f"{row.own / whole:6.1%}  {totals.figure(row.own):>{width}}  "
            f"{row.total / whole:6.1%}  {totals.figure(row.total):>{width}}  "
            f"{name:<{name_width}}  {binary}"
        ).rstrip()
    if len(shown) < len(rows):
        yield f"... and {len(rows) - len(shown):,} more; --limit 0 shows all"


def top_json(totals: Totals, limit: int | None) -> str:
    rows = rank(totals)
    whole = sum(row.own for row in rows)
    ledger, left_out = totals.kept.ledger, totals.left_out
    document = {
        "version": JSON_VERSION,
        "policies": sorted(totals.policies),
        "nodes": sorted(totals.nodes),
        "start": wording.timestamp(totals.start_ns),
        "end": wording.timestamp(totals.end_ns),
        "sampledSeconds": totals.kept.duration_ns / 1e9,
        "frequenciesHz": totals.frequencies_hz,
        "kind": totals.kind,
        "unit": totals.unit,
        "lossUnknown": bool(totals.without_ledger),
        "lossy": bool(ledger.dropped),
        "partial": bool(totals.coverage.missing),
        **totals.coverage.to_json(),
        "cpuTax": totals.worst_tax,
        "nodeTax": totals.worst_node_tax,
        "dropRate": format_percent(ledger.drop_rate),
        totals.type.json_key: (_samples if totals.type.is_periodic else _events)(totals),
        "leftOut": {
            "intervals": left_out.intervals,
            "seconds": left_out.duration_ns / 1e9,
            "recorded": left_out.ledger.recorded,
            "dropped": left_out.ledger.dropped,
        },
        "functionCount": len(rows),
        "functions": [
            {
                "name": row.function.name,
                "kind": row.function.kind,
                "binary": row.function.binary,
                "buildID": row.function.build_id,
                **({"file": row.function.file} if row.function.file else {}),
                "self": totals.rounded(row.own),
                "total": totals.rounded(row.total),
                "selfShare": row.own / whole,
                "totalShare": row.total / whole,
            }
            for row in rows[:limit]
        ],
    }
    return json.dumps(document, indent=2)


def _samples(totals: Totals) -> dict[str, object]:
    ledger = totals.kept.ledger
    return {
        "ticks": totals.rounded(ledger.ticks),
        "filtered": ledger.filtered,
        "recorded": totals.rounded(ledger.recorded),
        "truncated": totals.rounded(totals.samples_marked(TRUNCATED)),
        "incomplete": totals.rounded(totals.samples_marked(INCOMPLETE)),
        "dropped": drops_by_cause(ledger),
    }


def _events(totals: Totals) -> dict[str, object]:
    ledger, type = totals.kept.ledger, totals.type
    unit, size = totals.scale.total_unit, totals.scale.total_size
    shares = {value: count / size for value, count in totals.by_leaf_label().items()}
    return {
        type.events: ledger.ticks,
        **{name: getattr(ledger, name) for name in ("filtered", *type.skipped_fields, "recorded")},
        "dropped": drops_by_cause(ledger),
        "oneIn": sorted(totals.thinnings),
        unit: shares or totals.counted / size,
        f"truncated{unit.title()}": totals.samples_marked(TRUNCATED) / size,
        f"incomplete{unit.title()}": totals.samples_marked(INCOMPLETE) / size,
    }
