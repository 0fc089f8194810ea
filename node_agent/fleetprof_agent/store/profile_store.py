"""The window on disk, and its index. Any method may wait for the disk, and any thread may call."""

import contextlib
import functools
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fleetprof.api.protocol import GapReason
from fleetprof.coverage.gaps import Gap, Question, Span, gaps_in
from fleetprof.coverage.record import FILE_NAME
from fleetprof.coverage.timeline import Value
from fleetprof.profiles import merge, packed
from fleetprof.profiles.model import Interval, Profile, ProfileKind
from fleetprof.profiles.packed.writer import encode
from fleetprof.profiles.stored import Stored, held_still
from fleetprof_agent.store import tiers
from fleetprof_agent.store.bounding import bound
from fleetprof_agent.store.clock import Clock
from fleetprof_agent.store.full_disk import FullDisk
from fleetprof_agent.store.jobs import Merged, MergeJob, Query, QueryJob, Source
from fleetprof_agent.store.journal import Journal
from fleetprof_agent.store.migration import migrate
from fleetprof_agent.store.notes import NotesFile
from fleetprof_agent.store.policy_folder import PolicyFolder, folder_name
from fleetprof_agent.store.recorder import Assigned, Recorder, Seen
from fleetprof_agent.store.selecting import Selection, selection_of
from fleetprof_agent.store.shares import next_to_give_way
from fleetprof_agent.system.host import boot_id
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.state_files import cause_and_remedy, is_read_only, reason_of

MAX_AGE_NS = (24 * 60 + 5) * 60 * 10**9
"""With some minutes over, so that a query for a whole day finds it."""
_IDLE_NOTE_NS = 600 * 10**9
_WORTH_A_ROUND_BYTES = 16 << 20
"""Unmerged files take most of a large node's disk and of its queries' time."""
_MAX_FILES = 32_768
"""Bounds the index, however many bytes are allowed."""

Series = tuple[str, ProfileKind]

logger = logging.getLogger(__name__)


class Figures(NamedTuple):
    used_bytes: int = 0
    files: int = 0
    oldest_age_s: float = 0.0


class _Idle(NamedTuple):
    """A run of empty intervals, which are written as one."""

    interval: Interval
    skew_ns: int


class ProfileStore:
    def __init__(self, folder: Path, node: str, max_bytes: int) -> None:
        self._folder, self._node, self.max_bytes = os.fspath(folder), node, max_bytes
        self._lock = threading.Lock()
        self._shelves: dict[str, PolicyFolder] = {}
        self._idle: dict[Series, _Idle] = {}
        self.figures = Figures()
        """As of the last `tidy`."""
        self.discarded: Counter[GapReason] = Counter()
        self.split_for_merge: Callable[[str, list[Stored]], list[list[Stored]]] = _as_it_is
        """Takes a folder's name and files of it, and gives the runs of them that may be joined."""
        self._refusal: OSError | None = None
        self._refusal_of_record: OSError | None = None
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if (folder / name).is_dir() and not (folder / name).is_symlink():
                    self._shelf(name).load()
        self._notes = NotesFile(folder.with_name("window.json"))
        self._journal = Journal(folder.with_name(FILE_NAME))
        self._record, self._recorder = self._journal.record, Recorder(self._journal.record)
        notes = self._notes.load()
        last_ns = max([self._recorder.alive_until_ns, *self._ends_ns().values()])
        self._clock = Clock(boot_id(), notes.clock, last_ns)
        self._full_disk = FullDisk(self._clock.now_ns, self._used_bytes, self._evict_for_disk)
        self.origin_ns = self._clock.setting.origin_ns
        """The window's time is this plus the boot clock."""
        self._started_ns = now_ns = self._clock.now_ns()
        for shelf in self._shelves.values():
            shelf.adopt_unnumbered(self.skew_ns, now_ns)
        migrate(self._record, self._shelves.values(), notes, now_ns)
        self.absent_s = (now_ns - last_ns) / 1e9
        """Since an agent was last known to run here."""
        sudden = GapReason.UNRECORDED if self._journal.breaks_off else GapReason.INTERRUPTED
        sudden = GapReason.READ_ONLY if is_read_only(folder) else sudden
        self._recorder.start(now_ns, self._ends_ns(), (sudden,))
        self.tidy()

    @property
    def skew_ns(self) -> int:
        """How far the wall clock is ahead of the window's."""
        return self._clock.setting.skew_ns

    @property
    def problems(self) -> list[Problem]:
        """Never waits."""
        found = [*self._notes.problems, *self._journal.problems]
        if refusal := self._refusal_of_record or (
            self._refusal if self._recorder.assigned else None
        ):
            message = f"Profiles can't be stored: {cause_and_remedy(refusal)}"
            found.append(Problem("StateNotWritable", message))
        return found

    def add(self, policy: str, interval: Interval) -> Stored | None:
        """The engine's sink. Gives no file for an empty interval. Raises OSError if it is lost."""
        series, name = (policy, interval.kind), folder_name(policy)
        is_empty = not (interval.counts or interval.ledger.recorded or interval.ledger.dropped)
        namespaces = {stack.pod.namespace for stack in interval.counts if stack.pod}
        content = b""
        with contextlib.suppress(OSError):  # It then fails again, where the loss is recorded.
            content = b"" if is_empty else encode(Profile(policy, self._node, [interval]))
        with self._changing():
            span = interval.start_ns, interval.start_ns + interval.duration_ns
            skew_ns = self._clock.skew_of(*span, follows_ns=self._end_of(series))
            span = span[0] - skew_ns, span[1] - skew_ns
            self._recorder.had_samples(name, span, namespaces)
            if is_empty and self._prolongs_idling(series, interval, skew_ns):
                return None
            self._end_idling(series)
            # A writer that is far behind sends on nothing at all.
            since_ns = max(self._end_of(series), self._started_ns)
            self._recorder.skipped(name, interval.kind, (since_ns, span[0]))
            if is_empty and name in self._shelves:
                self._idle[series] = _Idle(replace(interval), skew_ns)
                return None
            stored = self._write(policy, interval, skew_ns, content)
            return None if is_empty else stored

    def assign(
        self,
        policies: Mapping[str, Assigned],
        at_ns: int,
        away_since_ns: int | None = None,
        is_stored: bool = False,
    ) -> None:
        """As `Recorder.assign`."""
        with self._changing():
            self._recorder.assign(policies, at_ns, away_since_ns, is_stored)

    def follow(self, policies: Mapping[str, Seen], at_ns: int, previous_ns: int) -> None:
        """As `Recorder.follow`."""
        with self._changing():
            self._recorder.follow(policies, at_ns, previous_ns)

    def close(self, stopped_ns: int | None = None, idle: Mapping[str, Value] | None = None) -> None:
        """Call once the engine has written its last, with when it stopped sampling."""
        with self._changing():
            for series in list(self._idle):
                self._end_idling(series)
            self._recorder.is_alive(now_ns := self._clock.now_ns())
            self._recorder.stop(stopped_ns or now_ns, idle or {})

    def tidy(self) -> None:
        with self._changing():
            now_ns = self._clock.now_ns()
            for series, (interval, skew_ns) in list(self._idle.items()):
                if now_ns - (interval.start_ns - skew_ns) > _IDLE_NOTE_NS:
                    self._end_idling(series)
            for shelf in list(self._shelves.values()):
                shelf.expire(now_ns - MAX_AGE_NS)
                self._discard(shelf, shelf.vanished(), GapReason.REMOVED)
                if not (shelf.files or shelf.marks or shelf.name in self._recorder.assigned):
                    self._shelves.pop(shelf.name).delete()
            self._shrink_to(self.max_bytes)
            self._record.drop_before(now_ns - MAX_AGE_NS)
            bound(self._record)
            self._recorder.is_alive(now_ns)
            starts_ns = [each.start_ns for shelf in self._shelves.values() for each in shelf.files]
            oldest_s = (now_ns - min(starts_ns, default=now_ns)) / 1e9
            self.figures = Figures(self._used_bytes(), len(starts_ns), oldest_s)

    def plan_merges(self, only_if_pressed: bool) -> list[MergeJob]:
        with self._lock:
            used_bytes = self._used_bytes()
            is_pressed = self._full_disk.is_recent or used_bytes > 0.75 * self.max_bytes
            if only_if_pressed and not is_pressed and used_bytes < _WORTH_A_ROUND_BYTES:
                return []
            now_ns, jobs, job_bytes = self._clock.now_ns(), [], 0
            for shelf in (each for each in self._shelves.values() if each.can_merge):
                hurried = is_pressed and shelf.used_bytes * len(self._shelves) >= used_bytes
                for level, group in self._groups(shelf, now_ns, hurried):
                    sources = [Source(shelf.path_of(each), each) for each in group]
                    skew_ns = self._clock.setting.skew_ns
                    jobs.append(MergeJob(shelf.name, level, sources, self._node, skew_ns))
                    job_bytes += sum(shelf.files[each] for each in group)
            is_due = job_bytes >= _WORTH_A_ROUND_BYTES or (
                is_pressed and job_bytes >= used_bytes / 8
            )
            return jobs if is_due or not only_if_pressed else []

    def commit(self, merged: Merged) -> bool:
        """Raises OSError, which is BlockingIOError while the folder is being read."""
        with self._changing():
            shelf = self._shelves.get(merged.folder)
            if shelf is None or any(each not in shelf.files for each in merged.sources):
                return False  # Evicted meanwhile, and recorded as such.
            sound = [each for each in merged.sources if each not in merged.corrupt]
            if merged.stored and self.split_for_merge(shelf.name, sound) != [sound]:
                return False
            with held_still(shelf.path, to_merge=True):
                for each in merged.corrupt:
                    is_there = os.path.lexists(path := shelf.path_of(each))
                    logger.error("a profile is corrupt or gone", extra={"path": path})
                    self._discard(
                        shelf, [each], GapReason.CORRUPT if is_there else GapReason.REMOVED
                    )
                if stored := merged.stored:
                    write = functools.partial(shelf.write, stored, merged.content)
                    self._full_disk.with_room(write, len(merged.content))
            self._shrink_to(self.max_bytes)
            return stored is not None

    def awaits(self, query: Query) -> bool:
        """Whether the span reaches into what the engine may not have handed over yet."""
        with self._lock:
            return self._end_of((query.policy, query.kind)) < query.span[1]

    def sources(self, policy: str, kind: ProfileKind) -> list[Source]:
        """Oldest first."""
        with self._lock:
            return self._sources(policy, kind)

    def select(self, query: Query, is_complete: bool, holds: contextlib.ExitStack) -> Selection:
        """No merge changes the chosen files until `holds` is closed."""
        series = query.policy, query.kind
        with self._changing():
            self._end_idling(series)
            if shelf := self._shelves.get(folder_name(query.policy)):
                with contextlib.suppress(OSError):
                    holds.enter_context(held_still(shelf.path))
            return selection_of(
                QueryJob(query, self._sources(*series), self._node, self.skew_ns),
                self._shelves.values(),
                self._recorder,
                self._clock.now_ns() - MAX_AGE_NS,
                None if is_complete else self._end_of(series),
            )

    def gaps(
        self, question: Question, stored: Iterable[Span], unreadable: Sequence[Gap]
    ) -> list[Gap]:
        with self._lock:
            return gaps_in(self._record, question, stored, unreadable)

    def gaps_of(self, policy: str, kind: ProfileKind, span: Span) -> list[Gap]:
        """By the files' names alone, so without what is amiss inside one."""
        stored = [each.stored[1:3] for each in self.sources(policy, kind)]
        with self._lock:
            written_ns = self._end_of((policy, kind))
            if idle := self._idle.get((policy, kind)):
                stored.append((idle.interval.start_ns - idle.skew_ns, written_ns))
        question = Question(folder_name(policy), kind, span, pending_since_ns=written_ns)
        return self.gaps(question, stored, ())

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """What the disk refuses of the record is tried again at the next change."""
        with self._lock:
            try:
                yield
            finally:
                try:
                    self._save()
                    self._refusal_of_record = None
                except OSError as error:
                    self._refusal_of_record = error

    def _save(self) -> None:
        self._full_disk.with_room(self._journal.append, 0)
        if self._journal.wants_renewal:
            self._journal.renew()
        for shelf in self._shelves.values():
            shelf.remove_marks()
        self._notes.save(self._clock.setting)

    def _sources(self, policy: str, kind: ProfileKind) -> list[Source]:
        if (shelf := self._shelves.get(folder_name(policy))) is None:
            return []
        files = sorted((each for each in shelf.files if each.kind is kind), key=_age_order)
        return [Source(shelf.path_of(each), each) for each in files]

    def _groups(
        self, shelf: PolicyFolder, now_ns: int, hurried: bool
    ) -> Iterator[tuple[int, list[Stored]]]:
        """Files in another format stay as they are, for the release that wrote them."""
        own = [each for each in shelf.files if each.suffix == packed.SUFFIX]
        for level, group in tiers.groups(own, now_ns, hurried):
            runs = self.split_for_merge(shelf.name, group)
            yield from ((level, run) for run in runs if len(run) > 1)

    def _shelf(self, name: str) -> PolicyFolder:
        if name not in self._shelves:
            least_bytes = max(4096, self.max_bytes // _MAX_FILES)
            self._shelves[name] = PolicyFolder(self._folder, name, least_bytes)
        return self._shelves[name]

    def _used_bytes(self) -> int:
        return sum(each.used_bytes for each in self._shelves.values())

    def _ends_ns(self) -> dict[tuple[str, str], int]:
        shelves = self._shelves.values()
        return {(each.name, kind): ns for each in shelves for kind, ns in each.ends_ns.items()}

    def _end_of(self, series: Series) -> int:
        if idle := self._idle.get(series):
            return idle.interval.start_ns + idle.interval.duration_ns - idle.skew_ns
        shelf = self._shelves.get(folder_name(series[0]))
        return shelf.ends_ns.get(series[1], 0) if shelf else 0

    def _prolongs_idling(self, series: Series, interval: Interval, skew_ns: int) -> bool:
        if (idle := self._idle.get(series)) is None or idle.skew_ns != skew_ns:
            return False
        joined = [idle.interval]
        merge.append(joined, interval)
        return len(joined) == 1

    def _end_idling(self, series: Series) -> None:
        if idle := self._idle.pop(series, None):
            with contextlib.suppress(OSError):
                self._write(series[0], *idle)

    def _write(self, policy: str, interval: Interval, skew_ns: int, content: bytes = b"") -> Stored:
        shelf, start_ns = self._shelf(folder_name(policy)), interval.start_ns - skew_ns
        stored = shelf.numbered(interval.kind, start_ns, start_ns + interval.duration_ns)
        try:
            content = content or encode(Profile(policy, self._node, [interval]))
            self._full_disk.with_room(lambda: shelf.write(stored, content), len(content))
        except OSError as error:
            shelf.reach(stored)
            self._recorder.lose(shelf.name, stored.kind, stored[1:3], reason_of(error))
            if not content:
                raise
            self._refusal = error
            raise OSError(error.errno, cause_and_remedy(error)) from None
        finally:
            self._shrink_to(self.max_bytes)
        self._refusal = None
        return stored

    def _evict_for_disk(self) -> bool:
        return self._evict(GapReason.DISK_FULL)

    def _shrink_to(self, max_bytes: int) -> None:
        while self._used_bytes() > max_bytes:
            self._evict(GapReason.EVICTED)

    def _evict(self, reason: GapReason) -> bool:
        if shelves := [each for each in self._shelves.values() if each.files]:
            shelf = next_to_give_way(shelves)
            self._discard(shelf, [min(shelf.files, key=_age_order)], reason)
            if not shelf.files:
                shelf.delete()
        return bool(shelves)

    def _discard(self, shelf: PolicyFolder, files: list[Stored], reason: GapReason) -> None:
        """The cause is on the disk first, or a kill would leave it unexplained."""
        for each in sorted(files):
            self._recorder.lose(shelf.name, each.kind, each[1:3], reason)
        with contextlib.suppress(OSError):
            self._journal.append()
        for each in files:
            shelf.remove(each)
        self.discarded[reason] += len(files)


def _as_it_is(_folder: str, group: list[Stored]) -> list[list[Stored]]:
    return [group]


def _age_order(stored: Stored) -> tuple[int, int]:
    return stored.start_ns, stored.first
