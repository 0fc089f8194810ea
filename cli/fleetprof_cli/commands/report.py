"""`fleetprof report`: reads profiles, refuses lossy ones, and prints the rest."""

from collections.abc import Iterable, Iterator
from typing import Any

import click

from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import SUFFIX, encode
from fleetprof_cli.options.report import view_options
from fleetprof_cli.printing.stderr import warn
from fleetprof_client.reporters.speedscope import Timelines
from fleetprof_client.reporting.inputs import as_one, read_all, with_lines
from fleetprof_client.reporting.output import write_out
from fleetprof_client.reporting.view import LAYOUTS, View, layout_for


@click.command("report")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--format",
    "layout",
    type=click.Choice((*LAYOUTS, "pprof")),
    help="A table of the hottest functions, folded stacks, a flame graph as HTML or SVG, "
    "speedscope's JSON, or one pprof file.  [default: top; for -o NAME.html or NAME.svg, a flame "
    f"graph; for -o NAME{SUFFIX}, pprof]",
)
@view_options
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
    symbols: tuple[str, ...],
    debuginfod: tuple[str, ...],
    by_line: bool,
    **viewing: Any,
) -> None:
    """Print profiles as a table of top functions, a flame graph, or stacks for other tools.

    Each FILE is a profile, a folder of profiles, or - for stdin; all are added up. Other tools'
    pprof and folded stacks are read too. A profile that dropped samples, or lacks a node's, is
    refused with exit code 3, since what it lost may not be like what it kept.
    """
    asked = layout or ("top" if viewing["as_json"] else None)
    otherwise = "pprof" if viewing["output"].endswith(SUFFIX) else "top"
    view = View(layout_for(asked, viewing["output"], otherwise), **viewing, warn=warn)

    def read(names: Iterable[str]) -> Iterator[Profile]:
        profiles = read_all(names, view.output, view.layout in ("speedscope", "pprof"), warn)
        if symbols or debuginfod or by_line:
            # The ELF and DWARF readers are slow to import, and most reports need neither.
            from fleetprof_agent.standalone import elf_reader
            from fleetprof_client.symbolize.files import DebugFileFinder
            from fleetprof_client.symbolize.resolver import resolved

            profiles = resolved(profiles, DebugFileFinder(symbols, debuginfod, elf_reader), warn)
        return (each.rewritten(with_lines) if by_line else each for each in profiles)

    if view.layout == "pprof":
        view.add_up([profile := as_one(read(files))])
        write_out(encode(profile), view.output)
        return
    timelines = Timelines(view.skip_lossy)
    totals = view.add_up(read(files), timelines)
    base = view.add_up(read(view.base_files), role="in the base, ") if view.base_files else None
    view.show(totals, base, timelines)
