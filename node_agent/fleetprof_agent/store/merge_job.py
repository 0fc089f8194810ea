"""Joins a group of files into one. Runs in a child process.

A merged file keeps every stack and label, and no timestamps. Two intervals are joined only if they
have one rate, no gap between them, and drops in both or in neither. So each rate, loss and gap is
still there, at its own time. It needs memory only for its files' distinct frames.
"""

import contextlib
import time
from collections.abc import Iterator

from fleetprof.coverage.stored import Stored
from fleetprof.errors import BadInputError
from fleetprof.profiles.header import NewerVersionError
from fleetprof.profiles.packed.joining import Join
from fleetprof_agent.store.folders import Source
from fleetprof_agent.store.jobs import Merged, MergeJob
from fleetprof_agent.store.reading import open_packed, span_of

MAX_JOIN_BYTES = 160 << 20


def run(jobs: list[MergeJob]) -> Iterator[Merged]:
    for job in jobs:
        yield from merged(job)


def merged(job: MergeJob) -> Iterator[Merged]:
    """More than one where the frames are too many, or the files not alike. The rest stay."""
    sources = job.sources[::-1]
    # What a join takes is estimated. Should that fall short, smaller ones may still fit.
    for max_bytes in (MAX_JOIN_BYTES, MAX_JOIN_BYTES // 3):
        with contextlib.suppress(MemoryError, BadInputError):
            while sources:
                result = _next_run(job, left := sources.copy(), max_bytes)
                sources = left
                yield result


def _next_run(job: MergeJob, sources: list[Source], max_bytes: int) -> Merged:
    """Takes them from the end of the list."""
    began_ns, join = time.process_time_ns(), Join()
    sound: list[Stored] = []
    corrupt: list[Stored] = []
    likeness = None
    while sources and join.takes_more(max_bytes):
        try:
            file, _ = open_packed(sources[-1], job.skew_ns)
            if likeness not in (None, own := (file.outline.policy, file.outline.exact_offsets)):
                break
            join.add(file)
        except (OSError, BadInputError) as error:
            stored = sources.pop().stored
            if not _is_lost(error):
                break  # It stays, so no merged file may claim its number.
            corrupt.append(stored)
            continue
        likeness = own
        sound.append(sources.pop().stored)
    result, content = None, b""
    if len(sound) > 1:
        span = span_of(join.intervals, job.skew_ns)
        result = Stored(sound[0].kind, *span, sound[0].first, sound[-1].last, job.level)
        content = join.content(job.node)
    cpu_ns = time.process_time_ns() - began_ns
    return Merged(job.folder, sound + corrupt, corrupt, result, content, cpu_ns)


def _is_lost(error: Exception) -> bool:
    """Not so a file that a later release can read, or that the disk may give another time."""
    is_unusable = isinstance(error, FileNotFoundError | BadInputError)
    return is_unusable and not isinstance(error, NewerVersionError)
