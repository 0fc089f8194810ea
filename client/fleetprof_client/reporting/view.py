"""How profiles are to be shown, and the refusal to show those that have lost something.

A full map loses the rare stacks and keeps the common ones, so a lossy profile is biased as well as
smaller. A partial one may lack the very node that matters. Either is shown only if the reader
allows it, and every format then carries a mark.
"""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from fleetprof.errors import BadInputError
from fleetprof.profiles.coverage import describe_missing
from fleetprof.profiles.model import Profile
from fleetprof.profiles.renaming import Rename, renaming
from fleetprof_client.outcomes import FlaggedError
from fleetprof_client.progress import Warn
from fleetprof_client.reporters import wording
from fleetprof_client.reporters.diff import diff_folded_lines, diff_json, diff_lines
from fleetprof_client.reporters.flamegraph import flamegraph_html
from fleetprof_client.reporters.flaws import OF_REPORT, Controls, flaws_of
from fleetprof_client.reporters.folded import folded_lines
from fleetprof_client.reporters.speedscope import Timelines, speedscope_json
from fleetprof_client.reporters.svg import flamegraph_svg
from fleetprof_client.reporters.top import top_json, top_lines
from fleetprof_client.reporters.totals import Totals
from fleetprof_client.reporting.lasting_names import lasting_names
from fleetprof_client.reporting.output import write_out
from fleetprof_client.reporting.store_folders import LOST_BY_AGENT

DEFAULT_LIMIT = 20
LAYOUTS = ("top", "folded", "flamegraph", "svg", "speedscope")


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
    warn: Warn
    controls: Controls = OF_REPORT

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
        self,
        profiles: Iterable[Profile],
        timelines: Timelines | None = None,
        role: str = "",
        with_remedies: bool = True,
    ) -> Totals:
        """Raises FlaggedError for a loss that the reader has not allowed."""
        totals = Totals(self.skip_lossy)
        for profile in profiles:
            totals.add(profile)
            if timelines:
                timelines.add(profile)
        if not self.allow_lossy:
            _refuse_if_lossy(totals)
            if not self.allow_partial:
                _refuse_if_partial(totals)
        # A base is in the past, where nothing can be changed.
        flaws = flaws_of(totals, self.controls if with_remedies and not role else None)
        for notice in (*wording.notices(totals), *flaws):
            self.warn(role + notice)
        return totals

    def show(self, totals: Totals, base: Totals | None, timelines: Timelines) -> None:
        if base:
            _check_comparable(totals, base)
        # Both sides at once, or a function that only one has a name for would seem to be new.
        for find_renaming in (_native_renaming, lasting_names):
            if rename := find_renaming(totals, base):
                timelines.rewrite(rename)
                for each in filter(None, (totals, base)):
                    each.rewrite(rename)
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


def _native_renaming(totals: Totals, base: Totals | None) -> Rename | None:
    return renaming(chain(totals.stacks(), base.stacks() if base else ()), {})


def _check_comparable(totals: Totals, base: Totals) -> None:
    if totals.unit != base.unit:
        raise BadInputError(f"--diff can't compare {totals.unit} with {base.unit}.")
    if not (any(totals.weights().values()) and any(base.weights().values())):
        raise BadInputError("--diff needs samples in both profiles.")


def _refuse_if_lossy(totals: Totals) -> None:
    ledger = totals.kept.ledger
    whole = ledger + totals.left_out.ledger
    type = totals.type
    if whole.dropped and not (whole.recorded or totals.counted):
        raise FlaggedError(wording.why_empty(totals))
    if ledger.dropped:
        raise FlaggedError(
            f"refusing a lossy profile of {wording.title(totals)}: "
            f"{wording.describe_drops(ledger, type)}. "
            f"To lose none, {wording.remedy_for_drops(ledger, type)}. "
            "To read it anyway, pass --allow-lossy, or --skip-lossy for its sound intervals alone."
        )
    if totals.left_out.intervals and not totals.counted:
        raise FlaggedError(
            f"--skip-lossy leaves no {type.events}: in the lossy intervals, "
            f"{wording.describe_drops(totals.left_out.ledger, type)}. "
            "Pass --allow-lossy to read them."
        )


def _refuse_if_partial(totals: Totals) -> None:
    """A folder is asked for what it holds, so time that its agent lost is only marked."""
    if missing := [each for each in totals.coverage.missing if each.reason != LOST_BY_AGENT]:
        raise FlaggedError(
            f"refusing a partial profile of {wording.title(totals)}: {describe_missing(missing)}. "
            "To read what there is, pass --allow-partial."
        )
