"""The files of a recording. It can't be made again, so a new one never replaces an earlier one."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import NamedTuple

from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import State
from fleetprof.api.reasons import BudgetReason
from fleetprof.api.status import Condition, NodeEntry
from fleetprof.api.units import parse_percent
from fleetprof.base.escaping import printable
from fleetprof.base.private_files import give_to_caller, write_privately
from fleetprof.base.short_names import short_name
from fleetprof.errors import BadInputError
from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import SUFFIX, write_profile
from fleetprof.verdict.conditions import OVER_BUDGET
from fleetprof.verdict.idle import why_empty
from fleetprof.verdict.node import node_entry
from fleetprof.verdict.quality import in_flags, quality_lines
from fleetprof_agent.control.recording import Recorded

_MAX_STEM, _MAX_EARLIER_STEM = 240, 225
_STATUS = ".status.json"
_SHORTEST_JUDGED_NS = 1_000_000_000

Say = Callable[[str], None]


class Wording(NamedTuple):
    """What the command adds to the agent's account of the stacks."""

    flags: Mapping[str, str]
    """By the field that each sets. Empty where policy files were given."""
    flaws_of: Callable[[Profile], Iterable[str]]


def prepare_folder(out: Path) -> None:
    """Finds out now, not after the recording, that its files could not be written."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise BadInputError(f"--out: cannot write to {out}: {error.strerror}") from None


def write_files(
    out: Path,
    node: str,
    spec: PolicySpec,
    result: Recorded,
    say: Say,
    wording: Wording,
) -> NodeEntry:
    name = result.report.uid
    stem = out / short_name(name, _MAX_STEM)
    entry = node_entry(node, spec, 1, result.report, 0.0, datetime.now(UTC), host=result.host)
    suspended = result.report.state == State.BUDGET_SUSPENDED
    if result.report.measurement.window_ns < _SHORTEST_JUDGED_NS and not suspended:
        conditions = tuple(map(_too_short, entry.conditions))
        entry = entry.model_copy(
            update={"conditions": conditions, "cpu_tax": None, "microcores": None}
        )
    profiles = {f".{kind.lower()}{SUFFIX}": each for kind, each in result.profiles.items()}
    if earlier := _set_aside(stem, (*profiles, _STATUS)):
        say(f"kept the earlier recording as {', '.join(map(str, earlier))}")
    for ending, profile in profiles.items():
        _write_profile(profile, f"{stem}{ending}", entry.cpu_tax, say)
    status_path = Path(f"{stem}{_STATUS}")
    write_privately(status_path, f"{json.dumps(entry.to_api(), indent=2)}\n".encode())
    give_to_caller(status_path)
    for line in quality_lines(entry.quality):
        say(f"  {printable(in_flags(line, wording.flags) if wording.flags else line)}")
    for profile in profiles.values():
        for flaw in wording.flaws_of(profile):  # The lines above have the remedies.
            say(f"fleetprof: {name}, {profile.kind.type.title}: {flaw}")
    if why := why_empty(spec, result.report):
        say(f"fleetprof: {name}: {why}")
    return entry


def _write_profile(profile: Profile, path: str, cpu_tax: str | None, say: Say) -> None:
    for interval in profile.intervals:
        interval.cpu_tax = parse_percent(cpu_tax) if cpu_tax else None
    write_profile(profile, path)
    give_to_caller(path)
    ledger = profile.ledger
    type = profile.kind.type
    held = f"{ledger.recorded} {type.events}"
    if not type.is_periodic:
        total, unit = sum(each.counts.total() for each in profile.intervals), type.values[0].unit
        amount = f"{total / 1e9:.3f} s" if unit == "nanoseconds" else f"{total} {unit}"
        held = f"{amount} {type.title} in {held}"
    if "short" in type.skipped_fields:
        held += f", {ledger.short} short"
    say(
        f"wrote {path}: {held}, {ledger.dropped} dropped, CPU tax {cpu_tax or 'not measured'}",
    )


def _too_short(condition: Condition) -> Condition:
    """In less than the shortest interval, starting and stopping would decide the verdict."""
    if condition.type != OVER_BUDGET or condition.reason == BudgetReason.NOT_MEASURED:
        return condition
    message = "The recording was shorter than a second, which is too short to judge its CPU tax."
    return condition.model_copy(
        update={"status": "Unknown", "reason": BudgetReason.NOT_MEASURED, "message": message}
    )


def _set_aside(stem: Path, endings: Iterable[str]) -> list[Path]:
    """Renames what is in the way to NAME.oldN, with one N for all. Returns the new paths.

    They then match no `*.pb.gz`, so a report of the folder holds the latest recording alone.
    """
    in_the_way = [ending for ending in endings if os.path.isfile(f"{stem}{ending}")]
    short = short_name(stem.name, _MAX_EARLIER_STEM)
    names = os.listdir(stem.parent) if in_the_way else []
    taken = {name.rpartition(".")[2] for name in names if name.startswith(f"{short}.")}
    last = next(f"old{number}" for number in count(1) if f"old{number}" not in taken)
    return [
        Path(f"{stem}{ending}").rename(stem.with_name(f"{short}{ending}.{last}"))
        for ending in in_the_way
    ]
