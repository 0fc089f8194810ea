"""How a command that has profiles shows them: the flags, the formats and the file."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from fleetprof.base.private_files import write_privately
from fleetprof.errors import BadInputError
from fleetprof.profiles.model import Profile
from fleetprof_cli.report_input import refuse_if_lossy, refuse_if_partial, warn
from fleetprof_client.reporters import wording
from fleetprof_client.reporters.diff import diff_folded_lines, diff_json, diff_lines
from fleetprof_client.reporters.flamegraph import flamegraph_html
from fleetprof_client.reporters.folded import folded_lines
from fleetprof_client.reporters.speedscope import Timelines, speedscope_json
from fleetprof_client.reporters.svg import flamegraph_svg
from fleetprof_client.reporters.top import top_json, top_lines
from fleetprof_client.reporters.totals import Totals

Command = TypeVar("Command", bound=Callable[..., Any])

DEFAULT_LIMIT = 20
LAYOUTS = ("top", "folded", "flamegraph", "svg", "speedscope")


def view_options(command: Command) -> Command:
    """The fields of a View, but for its layout."""
    options = (
        click.option(
            "--diff",
            "base_files",
            metavar="BASE",
            multiple=True,
            help="Show how each function's share has changed from this profile, or folder of them.",
        ),
        click.option(
            "-o", "--output", metavar="FILE", default="-", help="Write here, not to stdout."
        ),
        click.option(
            "--limit",
            type=click.IntRange(min=0),
            help=f"Rows of the table; 0 for all.  [default: {DEFAULT_LIMIT}]",
        ),
        click.option("--json", "as_json", is_flag=True, help="Print the table as JSON."),
        click.option(
            "--allow-lossy",
            is_flag=True,
            help="Report a profile with drops, or a partial one, marked as such.",
        ),
        click.option("--skip-lossy", is_flag=True, help="Leave out the intervals that have drops."),
        click.option(
            "--allow-partial",
            is_flag=True,
            help="Report a profile that lacks some node's samples, marked as partial.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


@dataclass(frozen=True)
class View:
    layout: str
    base_files: tuple[str, ...]
    output: str
    limit: int | None
    as_json: bool
    allow_lossy: bool
    skip_lossy: bool
    allow_partial: bool

    def __post_init__(self) -> None:
        if self.allow_lossy and self.skip_lossy:
            raise BadInputError("--allow-lossy keeps what --skip-lossy leaves out: choose one.")
        if self.layout != "top" and (self.as_json or self.limit is not None):
            raise BadInputError(f"{'--json' if self.as_json else '--limit'} needs --format top.")
        if self.layout in ("speedscope", "pprof") and self.base_files:
            raise BadInputError("--diff needs --format top, folded, flamegraph or svg.")
        if self.layout == "pprof" and self.skip_lossy:
            raise BadInputError("a pprof file keeps every interval: --skip-lossy is for reports.")
        if self.layout == "pprof" and self.output == "-" and sys.stdout.isatty():
            raise BadInputError("pprof is not text: add -o FILE, or a pipe.")

    def add_up(
        self, profiles: Iterable[Profile], timelines: Timelines | None = None, role: str = ""
    ) -> Totals:
        """Raises FlaggedError for a loss that the reader has not allowed."""
        totals = Totals(self.skip_lossy)
        for profile in profiles:
            totals.add(profile)
            if timelines:
                timelines.add(profile)
        if not self.allow_lossy:
            refuse_if_lossy(totals)
            if not self.allow_partial:
                refuse_if_partial(totals)
        for notice in wording.notices(totals):
            warn(role + notice)
        return totals

    def show(self, totals: Totals, base: Totals | None, timelines: Timelines) -> None:
        if base:
            _check_comparable(totals, base)
        # Bytes, so that no locale can refuse a name.
        lines = (f"{line}\n" for line in self._lines(totals, base, timelines))
        write_out(b"".join(line.encode("utf-8", "backslashreplace") for line in lines), self.output)

    def _lines(self, totals: Totals, base: Totals | None, timelines: Timelines) -> Iterable[str]:
        rows = DEFAULT_LIMIT if self.limit is None else self.limit or None
        match "json" if self.as_json else self.layout:
            case "speedscope":
                return [speedscope_json(totals, timelines)]
            case "flamegraph":
                return [flamegraph_html(totals, base)]
            case "svg":
                return flamegraph_svg(totals, base)
            case "folded":
                return diff_folded_lines(totals, base) if base else folded_lines(totals)
            case "json":
                return [diff_json(totals, base, rows) if base else top_json(totals, rows)]
            case _:
                return diff_lines(totals, base, rows) if base else top_lines(totals, rows)


def layout_for(asked: str | None, output: str, otherwise: str = "top") -> str:
    suffix = os.path.splitext(output)[1].lower()
    if asked is None and suffix in (".png", ".jpg", ".jpeg", ".pdf"):
        raise BadInputError(f"-o {output}: a flame graph is written as .html or .svg.")
    if suffix == ".svg" and asked in (None, "flamegraph"):
        return "svg"
    return asked or ("flamegraph" if suffix in (".html", ".htm") else otherwise)


def _check_comparable(totals: Totals, base: Totals) -> None:
    if totals.unit != base.unit:
        raise BadInputError(f"--diff can't compare {totals.unit} with {base.unit}.")
    if not (any(totals.weights().values()) and any(base.weights().values())):
        raise BadInputError("--diff needs samples in both profiles.")


def write_out(content: bytes, output: str) -> None:
    """A file is replaced whole, and is its owner's alone: it shows as much as the profile does."""
    if output == "-":
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
        return
    try:
        if _is_replaceable(output):
            write_privately(os.path.realpath(output), content)
            return
        with open(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            if os.path.isfile(output):
                with contextlib.suppress(PermissionError):
                    os.fchmod(file.fileno(), 0o600)
            file.write(content)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BadInputError(f"Cannot write {output}: {error.strerror}.") from None


def _is_replaceable(output: str) -> bool:
    """Not so a pipe, a device, an open descriptor, or a file in a folder that is another's."""
    path = os.path.realpath(output)
    return (
        not os.path.abspath(output).startswith(("/dev/std", "/dev/fd/", "/proc/"))
        and (os.path.isfile(path) or not os.path.exists(path))
        and not os.path.ismount(path)
        and os.access(os.path.dirname(path), os.W_OK)
    )
