"""Checks a Fetch as it came over the network, and picks the files that may answer it."""

import contextlib
from typing import NamedTuple

from fleetprof import __version__
from fleetprof.api import agent_pb2
from fleetprof.api.names import NAMESPACE_NAME, OBJECT_NAME
from fleetprof.api.protocol import FetchFailure
from fleetprof.coverage.gaps import Question
from fleetprof.coverage.record import ANYONE, Topic
from fleetprof.coverage.stored import Stored, held_still
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.store.folders import Folders, folder_name
from fleetprof_agent.store.jobs import FetchError, Query, QueryJob
from fleetprof_agent.store.profile_store import MAX_AGE_NS, ProfileStore

_OLDEST_AGE_S = 10 * 366 * 24 * 3600
_CREATION_SLACK_NS = 10 * 10**9
"""A policy's age rests on two other machines' clocks."""
_LATE_NAMES_NS = 900 * 10**9


class Selection(NamedTuple):
    job: QueryJob
    question: Question
    newer: list[Stored]
    """Files that their very names show to be of a later release."""
    policies: list[str]
    created_ns: int
    """Samples from before this are of an earlier policy of the same name."""


def query_from(fetch: agent_pb2.Fetch, now_ns: int) -> Query:
    """Raises FetchError."""
    known = agent_pb2.Fetch.FromString(fetch.SerializeToString())
    known.DiscardUnknownFields()
    # A field that we don't know may narrow what the requester is to see.
    if known.ByteSize() != fetch.ByteSize():
        raise _bad(f"Agent {__version__} does not know a part of this query. Upgrade the agent.")
    if fetch.kind not in tuple(ProfileKind):
        raise _bad(f"The kind of profile must be {' or '.join(ProfileKind)}.")
    if not 0 <= fetch.to_age_s < fetch.from_age_s < _OLDEST_AGE_S:
        raise _bad("The span must start before it ends, and lie within the last ten years.")
    owner, slash, name = fetch.policy.rpartition("/")
    try:
        OBJECT_NAME.check(name)
        if slash:
            NAMESPACE_NAME.check(owner)
    except ValueError as error:
        raise _bad(f"The policy must be NAME or NAMESPACE/NAME, of which a part {error}.") from None
    if fetch.confined_to and {owner, fetch.namespace} - {"", fetch.confined_to}:
        message = f"A request in the namespace {fetch.confined_to[:63]} reads no other namespace."
        raise FetchError(FetchFailure.FORBIDDEN, message)
    if not 0 <= fetch.confined_age_s < _OLDEST_AGE_S * 10:
        raise _bad("The namespace's age must lie within the last hundred years.")
    return Query(
        fetch.policy,
        ProfileKind(fetch.kind),
        (now_ns - round(fetch.from_age_s * 1e9), now_ns - round(fetch.to_age_s * 1e9)),
        *(fetch.namespace, fetch.workload, fetch.revision, fetch.pod, fetch.container),
        confined_to=fetch.confined_to,
        timestamps=fetch.timestamps,
        confined_uid=fetch.confined_uid,
        born_ns=now_ns - round(fetch.confined_age_s * 1e9) if fetch.confined_uid else 0,
    )


def _bad(message: str) -> FetchError:
    return FetchError(FetchFailure.BAD_QUERY, message)


def is_written(store: ProfileStore, query: Query) -> bool:
    """False if the span reaches into what the engine may not have handed over yet."""
    with store.locked(saving=False):
        return store.end_of((query.policy, query.kind)) >= query.span[1]


def select(
    store: ProfileStore, query: Query, is_complete: bool, holds: contextlib.ExitStack
) -> Selection:
    """No merge changes the chosen files until `holds` is closed."""
    key, name, (start_ns, end_ns) = (
        (query.policy, query.kind),
        folder_name(query.policy),
        query.span,
    )
    with store.locked() as recorder:
        store.write_idle_run(key)
        if folder := store.folders.get(name):
            with contextlib.suppress(OSError):
                holds.enter_context(held_still(folder.path))
        sources = store.folders.sources(*key)
        following = [s for s in sources if 0 <= s.stored.start_ns - end_ns < _LATE_NAMES_NS]
        sources = [s for s in sources if start_ns < s.stored.end_ns and s.stored.start_ns < end_ns]
        readable = [each for each in sources if not each.stored.is_of_a_later_release]
        question = Question(
            name,
            query.kind,
            query.span,
            query.confined_to if query.is_guest else query.namespace,
            query.is_guest,
            store.clock.now_ns() - MAX_AGE_NS,
            None if is_complete else store.end_of(key),
            recorder.assigned[name].reach if name in recorder.assigned else (ANYONE,),
        )
        uids = recorder.record.timeline(name, Topic.UID).entries
        return Selection(
            QueryJob(query, readable, store.node, store.clock.skew_ns, tuple(following)),
            question,
            [each.stored for each in sources if each.stored.is_of_a_later_release],
            _policies_for(query, store.folders),
            uids[-1].start_ns - (0 if uids[1:] else _CREATION_SLACK_NS) if uids else 0,
        )


def _policies_for(query: Query, folders: Folders) -> list[str]:
    policies = [
        each.name.replace("_", "/", 1)
        for each in folders.values()
        if query.confined_to in ("", each.namespace)
        if max(each.ends_ns.values(), default=0) >= query.born_ns
    ]
    return sorted(policies, key=lambda each: (each != query.policy, each))
