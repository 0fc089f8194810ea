"""Answers a query from the files that were picked for it. Runs in a child process.

Past its memory, the rare stacks are resampled rather than the query refused. Timestamps are all
there or all left out.
"""

import contextlib
from collections.abc import Iterator

from fleetprof.api.protocol import MAX_UPLOAD_BYTES, FetchFailure
from fleetprof.api.reasons import AnswerReason
from fleetprof.coverage.stored import Stored
from fleetprof.errors import BadInputError
from fleetprof.profiles import resampling
from fleetprof.profiles.header import NewerVersionError
from fleetprof.profiles.labels import EXPORT, Labels
from fleetprof.profiles.model import Interval, Profile
from fleetprof.profiles.pprof import encode
from fleetprof_agent.store.filtering import QueryFilter
from fleetprof_agent.store.jobs import FetchError, Found, QueryJob
from fleetprof_agent.store.reading import JoinedIntervals, span_of

MAX_TIMESTAMPS = 500_000
TOO_LARGE = FetchError(
    FetchFailure.TOO_LARGE,
    "The profile is more than an agent may hold at once. Ask for a shorter span, or fewer pods.",
)
_FOLDED = (
    AnswerReason.STACKS_FOLDED,
    f"{resampling.NOTE}. A shorter span, or fewer pods, keeps more.",
)
_NO_TIMESTAMPS = (
    AnswerReason.NO_TIMESTAMPS,
    f"Timestamps are left out: a node sends at most {MAX_TIMESTAMPS:,}, and none of a part of the "
    "store that has been merged. Ask for a shorter and more recent span.",
)


def run(job: QueryJob) -> Iterator[Found | FetchError]:
    try:
        yield answer(job)
    except MemoryError:
        yield TOO_LARGE
    except FetchError as error:
        yield error


def answer(job: QueryJob) -> Found:
    query, joined = job.query, JoinedIntervals()
    query_filter = QueryFilter(query, job.skew_ns, lambda: _after_birth(job))
    corrupt, vanished, newer = list[Stored](), list[Stored](), list[Stored]()
    timestamps = query.timestamps and not any(each.stored.level for each in job.sources)
    moments, exact_offsets = 0, True

    def is_in_span(interval: Interval) -> bool:
        from_ns, to_ns = span_of([interval], job.skew_ns)
        return query.span[0] < to_ns and from_ns < query.span[1]

    def wanted(labels: Labels, interval: Interval) -> bool:
        return is_in_span(interval) and query_filter.keeps(labels, interval)

    for source in job.sources:
        try:
            profile = joined.read(source, job.skew_ns, timestamps, wanted)
        except FileNotFoundError:
            vanished.append(source.stored)
            continue
        except (OSError, BadInputError) as error:
            (newer if isinstance(error, NewerVersionError) else corrupt).append(source.stored)
            continue
        # The folder's name may be shortened, and the file's own word decides.
        if profile.policy != query.policy:
            corrupt.append(source.stored)
            continue
        exact_offsets &= profile.exact_offsets
        for interval in filter(is_in_span, profile.intervals):
            part = query_filter.apply(interval).relabelled(lambda labels: labels.without(EXPORT))
            moments += sum(map(len, part.timeline.values()))
            joined.add(part)
            if joined.is_full:
                joined.shrink()
                if joined.is_full:
                    raise TOO_LARGE
            timestamps &= moments <= MAX_TIMESTAMPS and not joined.is_resampled
            if moments and not timestamps:
                joined.drop_timestamps()
    joined.name_once(job.following)
    intervals, notices = joined.intervals, [_FOLDED] * joined.is_resampled
    sampled = tuple(span_of([each], job.skew_ns) for each in intervals)
    if query.is_guest and not any(each.counts or each.ledger.dropped for each in intervals):
        intervals, notices = [], []  # Where and when a policy runs for others is not its business.
    elif query.timestamps and not timestamps:
        notices.append(_NO_TIMESTAMPS)
    profile = Profile(query.policy, job.node, intervals, exact_offsets)
    content = encode(profile) if intervals else b""
    if len(content) > MAX_UPLOAD_BYTES:
        raise TOO_LARGE
    return Found(
        content,
        covered=sampled if intervals else (),
        corrupt=tuple(corrupt),
        vanished=tuple(vanished),
        notices=tuple(notices),
        doubts=tuple(query_filter.doubts.items()),
        names=tuple(query_filter.names()),
        newer=tuple(newer),
        sampled=sampled,
    )


def _after_birth(job: QueryJob) -> Iterator[Interval]:
    """The first few files since the query's namespace was made, and the last."""
    sources = [each for each in job.sources if each.stored.end_ns > job.query.born_ns]
    for source in dict.fromkeys(sources[:8] + sources[-1:]):
        with contextlib.suppress(OSError, BadInputError):
            yield from (
                JoinedIntervals().read(source, job.skew_ns, False, lambda *_: False).intervals
            )
