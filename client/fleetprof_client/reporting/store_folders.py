"""Reading an agent's folders in place, while it may be merging them or was killed doing so."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from fleetprof.api.protocol import GapReason
from fleetprof.coverage.gaps import Gap, Question, gaps_in
from fleetprof.coverage.record import FILE_NAME, Record
from fleetprof.coverage.stored import Loss, Stored, held_still, leftovers, parse_name
from fleetprof.errors import BadInputError
from fleetprof.profiles.coverage import Missing
from fleetprof.profiles.kinds import DEFAULT_KIND, ProfileKind
from fleetprof_client.progress import Warn

LOST_BY_AGENT = "LostByAgent"


def each_sample_once(
    paths: list[str], warn: Warn, lacks: Callable[[Missing], None]
) -> Iterator[str]:
    """Takes the profiles found under a folder. Each must be read before the next is asked for."""
    of_agents = defaultdict[str, set[ProfileKind]](set)
    for path in paths:
        folder, name = os.path.split(path)
        if isinstance(stored := parse_name(name), Stored):
            of_agents[folder].add(stored.kind)
        else:
            yield path
    kinds = {kind for each in of_agents.values() for kind in each}
    kind, *others = [each for each in ProfileKind if each in kinds] or [DEFAULT_KIND]
    if others:
        names = " or ".join(f"*.{each.lower()}.*" for each in others)
        read = kind.type.title
        warn(f"reading only the {read} profiles. For the others, name the files {names}.")
    for folder in of_agents:
        with contextlib.ExitStack() as holds:
            with contextlib.suppress(OSError):  # Not every file system has locks.
                holds.enter_context(held_still(folder or "."))
            yield from _current(folder, kind, lacks)


def _current(folder: str, kind: ProfileKind, lacks: Callable[[Missing], None]) -> list[str]:
    try:
        names = sorted(os.listdir(folder or "."))
    except FileNotFoundError:
        return []
    found = [each for each in map(parse_name, names) if each and each.kind is kind]
    files = [each for each in found if isinstance(each, Stored)]
    marks = [Gap(*each[1:]) for each in found if isinstance(each, Loss)]
    lost_ns = Counter[str]()
    for gap in (*marks, *_recorded_gaps(Path(folder).resolve(), kind, files)):
        # What was evicted only moves the folder's start.
        if gap.is_loss and gap.reason != GapReason.EVICTED:
            lost_ns[gap.reason] += gap.end_ns - gap.start_ns
    if lost_ns:
        lost = ", ".join(f"{ns / 1e9:,.0f} s {reason.lower()}" for reason, ns in lost_ns.items())
        message = f"{folder or '.'} lacks profiles that the agent lost: {lost}"
        lacks(Missing("", LOST_BY_AGENT, message))
    stale = leftovers(files)
    paths = (os.path.join(folder, each.name) for each in files if each not in stale)
    return list(filter(os.path.isfile, paths))


def _recorded_gaps(folder: Path, kind: ProfileKind, files: list[Stored]) -> list[Gap]:
    """Between its first file and its last. A folder that was copied alone has no record."""
    record, spans = Record(), [each[1:3] for each in files]
    try:
        record.read((folder.parent.parent / FILE_NAME).read_bytes())
    except (OSError, BadInputError):
        return []
    if not spans:
        return []
    span = min(spans)[0], max(end_ns for _, end_ns in spans)
    question = Question(folder.name, kind, span)
    # A merged file's name also spans its own gaps, so there only the record can tell of them.
    unmerged = [each[1:3] for each in files if not each.level]
    by_absence = (GapReason.REMOVED, GapReason.UNRECORDED)
    return [
        *(each for each in gaps_in(record, question, spans) if each.reason in by_absence),
        *(each for each in gaps_in(record, question, unmerged) if each.reason not in by_absence),
    ]
