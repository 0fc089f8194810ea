"""Answers a query from the files that were chosen for it. For the window's child process."""

from fleetprof.api.protocol import MAX_UPLOAD_BYTES, FetchFailure
from fleetprof.errors import BadInputError
from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import encode
from fleetprof_agent.window.jobs import FetchError, Found, QueryJob
from fleetprof_agent.window.narrowing import narrowed
from fleetprof_agent.window.pile import RARE, Pile, span_of

MAX_TIMESTAMPS = 500_000
TOO_LARGE = FetchError(
    FetchFailure.TOO_LARGE,
    "The profile is more than an agent may hold at once. Ask for a shorter span, or fewer pods.",
)
_FOLDED = (
    "StacksFolded",
    f"There are too many distinct stacks, so the rarest are counted as {RARE.name}. "
    "Ask for a shorter span, or fewer pods.",
)
_NO_TIMESTAMPS = (
    "NoTimestamps",
    f"Timestamps are left out: a node sends at most {MAX_TIMESTAMPS:,}, and none of a part of the "
    "window that has been merged. Ask for a shorter and more recent span.",
)


def answer(job: QueryJob) -> Found:
    query, (start_ns, end_ns) = job.query, job.query.span
    pile, corrupt, vanished = Pile(), [], []
    notices: dict[str, str] = {}
    timestamps = query.timestamps and not any(each.stored.level for each in job.sources)
    moments, exact_offsets = 0, True
    for source in job.sources:
        try:
            profile = pile.read(source, job.skew_ns, timestamps)
        except FileNotFoundError:
            vanished.append(source.stored)
            continue
        except (OSError, BadInputError):
            corrupt.append(source.stored)
            continue
        # The folder's name may be shortened, and the file's own word decides.
        if profile.policy != query.policy:
            corrupt.append(source.stored)
            continue
        exact_offsets &= profile.exact_offsets
        for interval in profile.intervals:
            from_ns, to_ns = span_of([interval], job.skew_ns)
            if to_ns <= start_ns or from_ns >= end_ns:
                continue
            part = narrowed(interval, query)
            moments += sum(map(len, part.timeline.values()))
            pile.add(part)
            if pile.is_full and pile.make_room():
                if pile.is_full:
                    raise TOO_LARGE
                notices.update([_FOLDED])
                timestamps = False
            if moments and (moments > MAX_TIMESTAMPS or not timestamps):
                pile.drop_timestamps()
                timestamps = False
    intervals = pile.intervals
    if query.is_guest and not any(each.counts or each.ledger.dropped for each in intervals):
        intervals, notices = [], {}  # Where and when a policy runs for others is not its business.
    elif query.timestamps and not timestamps:
        notices.update([_NO_TIMESTAMPS])
    profile = Profile(query.policy, job.node, intervals, exact_offsets)
    content = encode(profile) if intervals else b""
    if len(content) > MAX_UPLOAD_BYTES:
        raise TOO_LARGE
    covered = tuple(span_of([each], job.skew_ns) for each in intervals)
    return Found(content, covered, tuple(corrupt), tuple(vanished), tuple(notices.items()))
