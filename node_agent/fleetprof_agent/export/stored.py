"""What export reads of the store: the files to send, and the coverage record.

A backend shows time in which a target ran unsampled as idleness, so the next profile says that it
is lossy. And only the record knows of a file that has gone from amid those that are unsent.
"""

from collections.abc import Iterable

from fleetprof.api.protocol import GapReason
from fleetprof.coverage.gaps import Gap, Question, Span
from fleetprof.coverage.stored import Stored
from fleetprof.profiles import packed
from fleetprof_agent.store.folders import Key, Source, folder_name
from fleetprof_agent.store.profile_store import ProfileStore

_ADJOINING_NS = 10**7
_UNSAMPLED = (
    *(GapReason.STARTING, GapReason.FAILED, GapReason.NODE_FULL, GapReason.BUDGET_SUSPENDED),
    *(GapReason.OPERATOR_AWAY, GapReason.AGENT_STOPPED, GapReason.INTERRUPTED),
)
"""What only the store has lost may well have been sent, and otherwise is counted as given up."""


def sources_of(store: ProfileStore, key: Key) -> list[Source]:
    """Without those of another release, which after a rollback has sent its own."""
    return [each for each in store.sources(*key) if each.stored.suffix == packed.SUFFIX]


def losses_before(
    store: ProfileStore, key: Key, stored: Stored, files: Iterable[Stored]
) -> list[int]:
    """By the wall clock, the start of each loss since the file before, up to this one's end."""
    earlier_ns = [each.end_ns for each in files if each.start_ns < stored.start_ns]
    since_ns = max(earlier_ns, default=stored.start_ns)
    if not stored.level and adjoin(since_ns, stored.start_ns):
        return []
    gaps = _recorded(store, key, (since_ns, stored.end_ns))
    lost = (each for each in gaps if each.is_loss and each.reason in _UNSAMPLED)
    return [each.start_ns + store.clock.skew_ns for each in lost]


def adjoin(end_ns: int, start_ns: int) -> bool:
    return start_ns - end_ns < _ADJOINING_NS


def removed(store: ProfileStore, key: Key, span: Span) -> list[Gap]:
    corrupt = [each for each in _recorded(store, key, span) if each.reason == GapReason.CORRUPT]
    deleted = [each for each in store.gaps_by_names(key, span) if each.reason == GapReason.REMOVED]
    return corrupt + deleted


def _recorded(store: ProfileStore, key: Key, span: Span) -> list[Gap]:
    """As if there were no files, since a merged one spans the gaps within it."""
    return store.gaps(Question(folder_name(key[0]), key[1], span))
