"""Two profiles side by side: the functions whose share has moved most."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from fleetprof_client.reporters import wording
from fleetprof_client.reporters.folded import folded_function, folded_stack, partial_marks
from fleetprof_client.reporters.paths import Function, Paths
from fleetprof_client.reporters.source_files import namesakes
from fleetprof_client.reporters.totals import Totals

JSON_VERSION = 1


class Change(NamedTuple):
    """All are shares of their own profile."""

    function: Function
    own: float
    base_own: float
    total: float
    base_total: float


def changes(paths: Paths) -> list[Change]:
    sums = [[0.0] * 4 for _ in paths.functions]
    is_code = [function.is_code for function in paths.functions]
    for path, (weight, base_weight) in paths.weights.items():
        code = [number for number in path if is_code[number]]
        for column, numbers in ((0, code[-1:]), (2, set(code))):
            for number in numbers:
                sums[number][column] += weight / paths.whole
                sums[number][column + 1] += base_weight / paths.whole
    found = (Change(f, *row) for f, row in zip(paths.functions, sums, strict=True) if f.is_code)
    return sorted(found, key=lambda c: (-abs(c.own - c.base_own), -abs(c.total - c.base_total)))


def diff_lines(totals: Totals, base: Totals, limit: int | None) -> Iterator[str]:
    for label, value in (*wording.header(totals), *wording.describe_base(totals, base)):
        yield f"{label + ':':<12}{value}"
    rows = changes(Paths(totals, base))
    yield ""
    width = min(
        max([len("FUNCTION"), *(len(row.function.name) for row in rows[:limit])]),
        wording.NAME_WIDTH,
    )
    yield f"  BASE   SELF%  CHANGE    BASE  TOTAL%  CHANGE  {'FUNCTION':<{width}}  BINARY"
    for function, own, base_own, total, base_total in rows[:limit]:
        figures = (
            f"{before:6.1%}  {after:6.1%}  {100 * (after - before):+6.1f}"
            for before, after in ((base_own, own), (base_total, total))
        )
        yield f"{'  '.join(figures)}  {function.name:<{width}}  {function.file}".rstrip()
    if limit is not None and len(rows) > limit:
        yield f"... and {len(rows) - limit:,} more; --limit 0 shows all"


def diff_json(totals: Totals, base: Totals, limit: int | None) -> str:
    rows = changes(Paths(totals, base))
    document = {
        "version": JSON_VERSION,
        "lossy": any(each.kept.ledger.dropped for each in (totals, base)),
        "partial": any(each.coverage.missing for each in (totals, base)),
        "lossUnknown": any(each.without_ledger for each in (totals, base)),
        "coresPerReplica": totals.cores_per_replica,
        "baseCoresPerReplica": base.cores_per_replica,
        "functionCount": len(rows),
        "functions": [
            {
                **row.function._asdict(),
                "selfShare": row.own,
                "baseSelfShare": row.base_own,
                "totalShare": row.total,
                "baseTotalShare": row.base_total,
            }
            for row in rows[:limit]
        ],
    }
    return json.dumps(document, indent=2)


def diff_folded_lines(totals: Totals, base: Totals) -> Iterator[str]:
    """`stack base count`, which flame graph tools draw as a difference."""
    for mark in (*partial_marks(totals), *partial_marks(base, "in the base, ")):
        yield f"{mark} 0 0"
    paths = Paths(totals, base)
    shared = namesakes((each.name, each.file) for each in paths.functions if each.is_source)
    names = [
        folded_function(each.name, each.file if each.is_source and each.name in shared else "")
        for each in paths.functions
    ]
    for _, path, weights in paths.in_order():
        figures = (totals.figure(weight, "") for weight in reversed(weights))
        yield " ".join((folded_stack(names[number] for number in path), *figures))
