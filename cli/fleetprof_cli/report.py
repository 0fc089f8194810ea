"""`fleetprof report`: reads profiles, refuses lossy ones, and prints the rest."""

import os
import sys
from collections.abc import Iterable

import click

from fleetprof.errors import BadInputError
from fleetprof.profiles.model import with_lines
from fleetprof.profiles.reporters import wording
from fleetprof.profiles.reporters.diff import diff_folded_lines, diff_json, diff_lines
from fleetprof.profiles.reporters.flamegraph import flamegraph_html
from fleetprof.profiles.reporters.folded import folded_lines
from fleetprof.profiles.reporters.paths import Paths
from fleetprof.profiles.reporters.speedscope import Timelines, speedscope_json
from fleetprof.profiles.reporters.svg import flamegraph_svg
from fleetprof.profiles.reporters.top import top_json, top_lines
from fleetprof.profiles.totals import Totals
from fleetprof_cli.report_input import read_all, refuse_if_lossy, resolved, warn

DEFAULT_LIMIT = 20


@click.command("report")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--format",
    "layout",
    type=click.Choice(["top", "folded", "flamegraph", "svg", "speedscope"]),
    help="A table of the hottest functions, folded stacks, a flame graph as HTML or SVG, or "
    "speedscope's JSON.  [default: top; for -o NAME.html or NAME.svg, a flame graph]",
)
@click.option(
    "--diff",
    "base_files",
    metavar="BASE",
    multiple=True,
    help="Show how each function's share has changed from this profile, or folder of them.",
)
@click.option("-o", "--output", metavar="FILE", default="-", help="Write here, not to stdout.")
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    help=f"Rows of the table; 0 for all.  [default: {DEFAULT_LIMIT}]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the table as JSON.")
@click.option("--allow-lossy", is_flag=True, help="Report a profile with drops, marked as lossy.")
@click.option("--skip-lossy", is_flag=True, help="Leave out the intervals that have drops.")
@click.option(
    "--symbols",
    metavar="PATH",
    multiple=True,
    help="A binary, a debug file, or a folder of them, to name frames and inlined calls from.",
)
@click.option("--debuginfod", metavar="URL", multiple=True, help="A server of debug files.")
@click.option("--lines", "by_line", is_flag=True, help="Tell the lines of a function apart.")
def command(
    *,
    files: tuple[str, ...],
    layout: str | None,
    base_files: tuple[str, ...],
    output: str,
    limit: int | None,
    as_json: bool,
    allow_lossy: bool,
    skip_lossy: bool,
    symbols: tuple[str, ...],
    debuginfod: tuple[str, ...],
    by_line: bool,
) -> None:
    """Print profiles as a table of top functions, a flame graph, or stacks for other tools.

    Each FILE is a profile, a folder of profiles, or - for stdin; all are added up. Other tools'
    pprof and folded stacks are read too. A profile that dropped samples is refused with exit code
    3, since what it lost may not be like what it kept.
    """
    layout = _layout_for(layout or ("top" if as_json else None), output)
    if allow_lossy and skip_lossy:
        raise BadInputError("--allow-lossy keeps what --skip-lossy leaves out: choose one.")
    if layout != "top" and (as_json or limit is not None):
        raise BadInputError(f"{'--json' if as_json else '--limit'} needs --format top.")
    if layout == "speedscope" and base_files:
        raise BadInputError("--diff needs --format top, folded, flamegraph or svg.")
    timelines = Timelines(skip_lossy)

    def add_up(names: Iterable[str], role: str = "") -> Totals:
        totals = Totals(skip_lossy)
        profiles = read_all(names, output, timestamps=layout == "speedscope")
        if symbols or debuginfod or by_line:
            profiles = resolved(profiles, symbols, debuginfod)
        for each in profiles:
            profile = each.rewritten(with_lines) if by_line else each
            totals.add(profile)
            timelines.add(profile)
        if not allow_lossy:
            refuse_if_lossy(totals)
        for notice in wording.notices(totals):
            warn(role + notice)
        return totals

    totals, base = add_up(files), add_up(base_files, "in the base, ") if base_files else None
    if base:
        _check_comparable(totals, base)
    rows = DEFAULT_LIMIT if limit is None else limit or None
    if layout == "speedscope":
        _write([speedscope_json(totals, timelines)], output)
    else:
        _write(_lines("json" if as_json else layout, totals, base, rows), output)


def _layout_for(asked: str | None, output: str) -> str:
    suffix = os.path.splitext(output)[1].lower()
    if asked is None and suffix in (".png", ".jpg", ".jpeg", ".pdf"):
        raise BadInputError(f"-o {output}: a flame graph is written as .html or .svg.")
    if suffix == ".svg" and asked in (None, "flamegraph"):
        return "svg"
    return asked or ("flamegraph" if suffix in (".html", ".htm") else "top")


def _check_comparable(totals: Totals, base: Totals) -> None:
    if totals.unit != base.unit:
        raise BadInputError(f"--diff can't compare {totals.unit} with {base.unit}.")
    if not (totals.kept.ledger.recorded and base.kept.ledger.recorded):
        raise BadInputError("--diff needs samples in both profiles.")


def _lines(layout: str, totals: Totals, base: Totals | None, rows: int | None) -> Iterable[str]:
    match layout:
        case "flamegraph":
            return [flamegraph_html(totals, base)]
        case "svg":
            return flamegraph_svg(totals, base)
        case "folded":
            return diff_folded_lines(Paths(totals, base)) if base else folded_lines(totals)
        case "json":
            return [diff_json(totals, base, rows) if base else top_json(totals, rows)]
        case _:
            return diff_lines(totals, base, rows) if base else top_lines(totals, rows)


def _write(lines: Iterable[str], output: str) -> None:
    # Bytes, so that no locale can refuse a name.
    encoded = (f"{line}\n".encode("utf-8", "backslashreplace") for line in lines)
    if output == "-":
        sys.stdout.buffer.writelines(encoded)
        sys.stdout.buffer.flush()
        return
    try:
        # A report shows as much as the profile does.
        descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    except OSError as error:
        raise BadInputError(f"Cannot write {output}: {error.strerror}.") from None
    with open(descriptor, "wb") as file:
        file.writelines(encoded)
