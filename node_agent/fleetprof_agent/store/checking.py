"""A Fetch as it came over the network, checked and turned into a query."""

from fleetprof import __version__
from fleetprof.api import agent_pb2
from fleetprof.api.names import NAMESPACE_NAME, OBJECT_NAME
from fleetprof.api.protocol import FetchFailure
from fleetprof.profiles.model import ProfileKind
from fleetprof_agent.store.jobs import FetchError, Query

_OLDEST_AGE_S = 10 * 366 * 24 * 3600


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
