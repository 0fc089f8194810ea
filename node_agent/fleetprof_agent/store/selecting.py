"""What a query needs of the window's index and of the coverage record. Pure."""

from collections.abc import Iterable
from typing import NamedTuple

from fleetprof.coverage.gaps import Question
from fleetprof.coverage.record import ANYONE, Topic
from fleetprof.profiles.stored import Stored
from fleetprof_agent.store.jobs import Query, QueryJob
from fleetprof_agent.store.policy_folder import PolicyFolder, folder_name
from fleetprof_agent.store.recorder import Recorder

_CREATION_SLACK_NS = 10 * 10**9
"""A policy's age rests on two other machines' clocks."""


class Selection(NamedTuple):
    job: QueryJob
    question: Question
    newer: list[Stored]
    """Files that their very names show to be of a later release."""
    policies: list[str]
    created_ns: int
    """Samples from before this are of an earlier policy of the same name."""


def selection_of(
    job: QueryJob,
    shelves: Iterable[PolicyFolder],
    recorder: Recorder,
    horizon_ns: int,
    pending_since_ns: int | None,
) -> Selection:
    """`job` has all of the policy's files of that kind."""
    query, (start_ns, end_ns), name = job.query, job.query.span, folder_name(job.query.policy)
    sources = [s for s in job.sources if start_ns < s.stored.end_ns and s.stored.start_ns < end_ns]
    newer = [each.stored for each in sources if each.stored.is_of_a_later_release]
    job = job._replace(sources=[each for each in sources if not each.stored.is_of_a_later_release])
    assigned = recorder.assigned.get(name)
    question = Question(
        name,
        query.kind,
        query.span,
        query.confined_to if query.is_guest else query.namespace,
        query.is_guest,
        horizon_ns,
        pending_since_ns,
        assigned.reach if assigned else (ANYONE,),
    )
    uids = recorder.record.timeline(name, Topic.UID).entries
    created_ns = uids[-1].start_ns - (0 if uids[1:] else _CREATION_SLACK_NS) if uids else 0
    return Selection(job, question, newer, _policies_for(query, shelves), created_ns)


def _policies_for(query: Query, shelves: Iterable[PolicyFolder]) -> list[str]:
    policies = [
        each.name.replace("_", "/", 1)
        for each in shelves
        if query.confined_to in ("", each.namespace)
        if max(each.ends_ns.values(), default=0) >= query.born_ns
    ]
    return sorted(policies, key=lambda each: (each != query.policy, each))
