"""`fleetprof report`: reads profiles, refuses lossy ones, and prints the rest."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from fleetprof.errors import BadInputError
from fleetprof.profiles.model import Profile, with_lines
from fleetprof.profiles.pprof import SUFFIX, decode, read_profile
from fleetprof.profiles.reporters import wording
from fleetprof.profiles.reporters.escaping import printable
from fleetprof.profiles.reporters.folded import folded_lines
from fleetprof.profiles.reporters.top import top_json, top_lines
from fleetprof.profiles.totals import Totals
from fleetprof_cli.exits import FlaggedError

DEFAULT_LIMIT = 20


@click.command("report")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--format",
    "layout",
    type=click.Choice(["top", "folded"]),
    default="top",
    show_default=True,
    help="A table of the hottest functions, or stacks for a flame graph tool.",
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
    layout: str,
    output: str,
    limit: int | None,
    as_json: bool,
    allow_lossy: bool,
    skip_lossy: bool,
    symbols: tuple[str, ...],
    debuginfod: tuple[str, ...],
    by_line: bool,
) -> None:
    """Print profiles as a table of top functions or as folded stacks.

    Each FILE is a profile, a folder of profiles, or - for stdin; all are added up. A profile that
    dropped samples is refused with exit code 3, since what it lost may not be like what it kept.
    """
    if allow_lossy and skip_lossy:
        raise BadInputError("--allow-lossy keeps what --skip-lossy leaves out: choose one.")
    if layout != "top" and (as_json or limit is not None):
        raise BadInputError(f"{'--json' if as_json else '--limit'} needs --format top.")
    totals = Totals(skip_lossy)
    profiles = _profiles(files, output)
    if symbols or debuginfod or by_line:
        profiles = _resolved(profiles, symbols, debuginfod)
    for profile in profiles:
        totals.add(profile.rewritten(with_lines) if by_line else profile)
    if not allow_lossy:
        _refuse_if_lossy(totals)

    rows = DEFAULT_LIMIT if limit is None else limit or None
    lines: Iterable[str]
    if layout == "folded":
        lines = folded_lines(totals)
    else:
        lines = [top_json(totals, rows)] if as_json else top_lines(totals, rows)
    for notice in wording.notices(totals):
        _warn(notice)
    _write(lines, output)


def _warn(notice: str) -> None:
    click.echo(f"fleetprof: {printable(notice)}", err=True)


def _resolved(
    profiles: Iterable[Profile], places: Sequence[str], servers: Sequence[str]
) -> Iterator[Profile]:
    # The ELF and DWARF readers are slow to import, and most reports need neither.
    from fleetprof_cli.resolving.files import Shelf
    from fleetprof_cli.resolving.resolver import Resolver

    with Resolver(Shelf(places, servers), _warn) as resolver:
        yield from map(resolver.resolve, profiles)


def _profiles(files: Iterable[str], output: str) -> Iterator[Profile]:
    """One at a time, so that memory follows the distinct stacks and not the number of files."""
    seen = set()
    output_path = None if output == "-" else os.path.realpath(output)
    for name in dict.fromkeys(files):
        if name == "-":
            yield decode(sys.stdin.buffer, "stdin", timestamps=False)
            continue
        is_folder = os.path.isdir(name)
        for path in _profiles_under(name) if is_folder else [name]:
            real_path = os.path.realpath(path)
            if real_path == output_path:
                raise BadInputError(f"-o would overwrite the profile {path}. Name another file.")
            if real_path in seen:
                continue
            seen.add(real_path)
            try:
                yield read_profile(path, timestamps=False)
            except BadInputError:
                # A running agent deletes its oldest profiles.
                if not is_folder or os.path.lexists(path):
                    raise


def _profiles_under(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.")

    candidates = (
        Path(parent, name)
        for parent, _, names in os.walk(folder, onerror=refuse)
        for name in names
        if name.endswith(SUFFIX)
    )
    paths = sorted(str(path) for path in candidates if path.is_file())
    if not paths:
        raise BadInputError(f"There is no profile (*{SUFFIX}) under {folder}.")
    return paths


def _refuse_if_lossy(totals: Totals) -> None:
    ledger = totals.kept.ledger
    whole = ledger + totals.left_out.ledger
    if whole.dropped and not whole.recorded:
        raise FlaggedError(wording.why_empty(totals))
    if ledger.dropped:
        raise FlaggedError(
            f"refusing a lossy profile of {wording.listing(totals.policies)}: "
            f"{wording.describe_drops(ledger)}. To lose none, {wording.remedy_for_drops(ledger)}. "
            "To read it anyway, pass --allow-lossy, or --skip-lossy for its sound intervals alone."
        )
    if totals.left_out.intervals and not ledger.recorded:
        raise FlaggedError(
            "--skip-lossy leaves no samples: in the lossy intervals, "
            f"{wording.describe_drops(totals.left_out.ledger)}. Pass --allow-lossy to read them."
        )


def _write(lines: Iterable[str], output: str) -> None:
    # Bytes, so that no locale can refuse a name.
    encoded = (f"{line}\n".encode("utf-8", "backslashreplace") for line in lines)
    if output == "-":
        sys.stdout.buffer.writelines(encoded)
        sys.stdout.buffer.flush()
        return
    try:
        file = open(output, "wb")  # noqa: SIM115 - only a failure to open is the user's mistake.
    except OSError as error:
        raise BadInputError(f"Cannot write {output}: {error.strerror}.") from None
    with file:
        file.writelines(encoded)
