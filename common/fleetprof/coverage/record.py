"""The coverage record: some timelines for the node and for each policy, and their stored form.

It says what was meant to be sampled, and the cause wherever that was not done or the result is
gone. Only a stored profile shows that a span is there, so a record that is lost or behind can
turn a pause into a loss, but never the reverse.

It is stored as lines of JSON: the version, and then each change as [owner, topic, start, end,
value]. Later lines win. Times are the store's, in nanoseconds.
"""

import json
from collections.abc import Callable, Iterator
from enum import StrEnum

from fleetprof.api.protocol import GapReason
from fleetprof.coverage.timeline import OPEN, Timeline, Value
from fleetprof.errors import BadInputError

VERSION = 1
FILE_NAME = "coverage.jsonl"
NODE = ""
"""The owner of what is no one policy's. A policy goes by its folder's name."""

SAMPLED: Value = ("Sampled",)
"""Any other value of a kind of profile, or of the agent, is a GapReason and perhaps a message."""
SOMETHING, ANYONE = "", "*"
"""Among the namespaces of `Topic.TARGETS`: any target at all, and those of every namespace."""
SLACK_NS = 250_000_000
"""Files are dated by the wall clock and the record by the boot clock, which agree this well."""

PAUSES = frozenset(
    {
        GapReason.NOT_PROFILING,
        GapReason.NOT_CREATED,
        GapReason.NO_TARGETS,
        GapReason.SUSPENDED,
        GapReason.ENDED,
    }
)
"""Nothing was to be sampled."""
UNSEEN = frozenset(
    {
        GapReason.STARTING,
        GapReason.OPERATOR_AWAY,
        GapReason.AGENT_STOPPED,
        GapReason.INTERRUPTED,
        GapReason.UNRECORDED,
        GapReason.READ_ONLY,
    }
)
"""While one of these goes on, nobody looks at the policy's targets, or writes down what is seen."""


class Topic(StrEnum):
    """A policy also has a timeline for each kind of profile, by that kind's name."""

    TARGETS = "targets"
    """The namespaces that had targets, or may have had."""
    UNKNOWN_PODS = "unknownPods"
    """The namespaces that a pod may be of that ran unidentified."""
    IDLE = "idle"
    """From a stop with all of its cgroups empty: their CPU time, which will tell if any ran."""
    UID = "uid"
    """From its creation on."""
    AGENT = "agent"
    """The node's: why it did not sample a policy that has nothing to say of that time."""
    ALIVE = "alive"
    """The node's: it ends when the agent was last known to run."""
    FORGOTTEN = "forgotten"
    """Owned by NAMESPACE_, or _ for cluster policies: what gave way when the record was full."""


class NewerRecordError(BadInputError):
    def __init__(self, version: int) -> None:
        super().__init__(f"its version is {version}, and this release reads {VERSION}")
        self.version = version


def namespace_of(owner: str) -> str:
    """Empty for a cluster policy's folder."""
    return owner.partition("_")[0] if "_" in owner else ""


def unseen_since_ns(timeline: Timeline) -> int:
    """Of a kind of profile: since when the policy's targets are unseen. OPEN if they are seen."""
    since_ns = OPEN
    for start_ns, end_ns, value in reversed(timeline.entries):
        if end_ns != since_ns or value[0] not in UNSEEN:
            break
        since_ns = start_ns
    return since_ns


class Record:
    def __init__(self) -> None:
        self.owners: dict[str, dict[str, Timeline]] = {}
        self.on_change: Callable[[bytes], None] | None = None
        """Takes each change as its line."""

    def timeline(self, owner: str, topic: str) -> Timeline:
        """To be read, not changed."""
        return self.owners.get(owner, {}).get(topic) or Timeline()

    def set(self, owner: str, topic: str, start_ns: int, end_ns: int, value: Value | None) -> None:
        timeline, start_ns = self.timeline(owner, topic), max(start_ns, 0)
        if timeline.set(start_ns, end_ns, value):
            self.owners.setdefault(owner, {})[topic] = timeline
            if self.on_change:
                self.on_change(_line([owner, topic, start_ns, end_ns, value]))

    def change(
        self,
        owner: str,
        topic: str,
        span: tuple[int, int],
        new: Callable[[Value | None], Value | None],
    ) -> None:
        for start_ns, end_ns, old in list(self.timeline(owner, topic).parts(*span)):
            self.set(owner, topic, start_ns, end_ns, new(old))

    def drop_before(self, ns: int) -> None:
        for owner, timelines in list(self.owners.items()):
            for topic, timeline in list(timelines.items()):
                timeline.drop_before(ns)
                if not timeline.entries:
                    del timelines[topic]
            if not timelines:
                del self.owners[owner]

    def lines(self) -> Iterator[bytes]:
        yield _line({"version": VERSION})
        for owner, timelines in self.owners.items():
            for topic, timeline in timelines.items():
                yield from (_line([owner, topic, *entry]) for entry in timeline.entries)

    def read(self, content: bytes) -> int:
        """Returns how many of the bytes are sound lines. Raises BadInputError if none are."""
        head, *lines = content.splitlines(keepends=True) or [b""]
        try:
            version = json.loads(head)["version"]
        except (ValueError, LookupError, TypeError, RecursionError):
            version = None
        if type(version) is int and version > VERSION:
            raise NewerRecordError(version)
        if version != VERSION or not head.endswith(b"\n"):
            raise BadInputError("it does not start with its version")
        sound_bytes = len(head)
        for line in lines:
            try:
                self.set(*_parse(line))
            except (ValueError, TypeError, RecursionError):
                break
            sound_bytes += len(line)
        return sound_bytes


def _line(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode() + b"\n"


def _parse(line: bytes) -> tuple[str, str, int, int, Value | None]:
    owner, topic, start_ns, end_ns, value = json.loads(line)
    words = (owner, topic, *(value or ()))
    if not (
        line.endswith(b"\n")
        and all(type(each) is str and each.isascii() for each in words)
        and type(start_ns) is type(end_ns) is int
        and 0 <= start_ns < end_ns <= OPEN
        and (value is None or type(value) is list)
        and (value != [] or topic in (Topic.TARGETS, Topic.ALIVE))
    ):
        raise ValueError(line)
    return owner, topic, start_ns, end_ns, None if value is None else tuple(value)
