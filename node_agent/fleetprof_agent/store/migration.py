"""Enters in the coverage record what the first release left: at an upgrade, or after a rollback.

It kept no record. It marked each loss with an empty file, and said nothing of why it paused. So a
pause after a policy's first file is unrecorded. A policy with no file yet had had no target.
"""

from fleetprof.api.protocol import GapReason
from fleetprof.coverage.gaps import LONG_ABSENCE_NS, RECORD_FULL
from fleetprof.coverage.record import ANYONE, NODE, SOMETHING, Record, Topic
from fleetprof.coverage.stored import Loss, Stored
from fleetprof.coverage.timeline import OPEN, Value
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.store.clock import Saved
from fleetprof_agent.store.folders import Folders, folder_name
from fleetprof_agent.store.recorder import IN_TOUCH

_UNRECORDED: Value = (GapReason.UNRECORDED, "the agent of that time did not record why")
_STOPPED: Value = (GapReason.AGENT_STOPPED,)


def migrate(record: Record, folders: Folders, saved: Saved, now_ns: int) -> None:
    agent = record.timeline(NODE, Topic.AGENT).open_entry
    suffixes = {each.suffix for folder in folders.values() for each in folder.files}
    if not saved.is_without_record and (agent or saved.clock or suffixes != {".pb.gz"}):
        return
    ends_ns = folders.ends_ns()
    if agent:
        _enter_rollback(record, now_ns)
    elif ends_ns:
        _enter_files(record, folders, now_ns)
    else:
        record.set(NODE, Topic.AGENT, 0, now_ns, IN_TOUCH)
        record.set(NODE, Topic.AGENT, now_ns, OPEN, _STOPPED)
    for folder in folders.values():
        for kind, start_ns, end_ns, reason in folder.marks:
            _enter(record, folder.name, kind, (start_ns, end_ns), (reason,))
    for policy, kind, since_ns in saved.sampling:
        span = max(since_ns, ends_ns.get((folder_name(policy), kind), 0)), now_ns
        _enter(record, folder_name(policy), kind, span, (GapReason.INTERRUPTED,))
    for namespace, until_ns in saved.forgotten:
        record.set(f"{namespace}_", Topic.FORGOTTEN, 0, until_ns, RECORD_FULL)


def _enter_rollback(record: Record, now_ns: int) -> None:
    """An agent did run after our stop."""
    for owner, timelines in list(record.owners.items()):
        for topic in timelines.keys() & {Topic.AGENT, *ProfileKind}:
            if (now := timelines[topic].open_entry) and now.value == _STOPPED:
                record.set(owner, topic, now.start_ns, now_ns, _UNRECORDED)


def _enter_files(record: Record, folders: Folders, now_ns: int) -> None:
    last_ns = max(folders.ends_ns().values())
    stopped_ns = last_ns if 0 < now_ns - last_ns < LONG_ABSENCE_NS else now_ns
    record.set(NODE, Topic.AGENT, 0, stopped_ns, IN_TOUCH)
    record.set(NODE, Topic.AGENT, stopped_ns, OPEN, _STOPPED)
    for folder in folders.values():
        for kind in folder.ends_ns:
            spans: list[Stored | Loss] = [*folder.files, *folder.marks]
            first_ns = min(each.start_ns for each in spans if each.kind is kind)
            _enter(record, folder.name, kind, (first_ns, stopped_ns), _UNRECORDED)
            _enter(record, folder.name, kind, (stopped_ns, now_ns), _STOPPED)


def _enter(
    record: Record, folder: str, kind: ProfileKind, span: tuple[int, int], value: Value
) -> None:
    record.set(folder, kind, *span, value)
    record.set(folder, Topic.TARGETS, *span, (SOMETHING, ANYONE))
