"""What the agent asks of the store's child process, and what it gets back."""

from typing import NamedTuple

from fleetprof.api.agent_pb2 import NameCheck
from fleetprof.api.name_checks import FILTERS
from fleetprof.api.protocol import FetchFailure, GapReason
from fleetprof.coverage.gaps import Span
from fleetprof.coverage.stored import Stored
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.store.folders import Source
from fleetprof_agent.targets.pods.recent import ByCgroupUid


class Query(NamedTuple):
    policy: str
    kind: ProfileKind
    span: Span
    """In the store's time."""
    namespace: str = ""
    workload: str = ""
    revision: str = ""
    pod: str = ""
    container: str = ""
    confined_to: str = ""
    timestamps: bool = False
    confined_uid: str = ""
    born_ns: int = 0
    """With `confined_uid`: when that namespace was made."""
    known_pods: ByCgroupUid = {}  # noqa: RUF012 (a MappingProxyType can't be pickled)

    @property
    def filters(self) -> dict[str, str]:
        return {name: value for name in FILTERS if (value := getattr(self, name))}

    @property
    def is_guest(self) -> bool:
        """Confined to a namespace that the policy does not belong to."""
        return bool(self.confined_to) and not self.policy.startswith(f"{self.confined_to}/")


class QueryJob(NamedTuple):
    query: Query
    sources: list[Source]
    node: str
    skew_ns: int
    following: tuple[Source, ...] = ()
    """Files from just after the span, which may have late names for its frames."""


class Found(NamedTuple):
    content: bytes = b""
    covered: tuple[Span, ...] = ()
    """Of the intervals in `content`."""
    corrupt: tuple[Stored, ...] = ()
    vanished: tuple[Stored, ...] = ()
    notices: tuple[tuple[str, str], ...] = ()
    doubts: tuple[tuple[GapReason, Span], ...] = ()
    names: tuple[NameCheck, ...] = ()
    newer: tuple[Stored, ...] = ()
    """Files that only a later release can read."""
    sampled: tuple[Span, ...] = ()
    """Of all intervals that were read, also where the requester is to see none."""


class MergeJob(NamedTuple):
    folder: str
    level: int
    sources: list[Source]
    node: str
    skew_ns: int


class Merged(NamedTuple):
    """Of a run of a job's sources. It has no file where there was nothing to join."""

    folder: str
    sources: list[Stored]
    corrupt: list[Stored]
    stored: Stored | None
    content: bytes
    cpu_ns: int


class FetchError(Exception):
    def __init__(self, reason: FetchFailure, message: str) -> None:
        super().__init__(reason, message)
        self.reason, self.message = reason, message
