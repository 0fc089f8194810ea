"""Writes each finished interval as a file, and expires the files after a day.

One lock covers the files' index and the coverage record, so no file goes without its cause in the
record. What the disk refuses of the record is kept in memory, and tried again at the next change.

A run of empty intervals is one file for every ten minutes, and a policy that never had a target
has no folder.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from fleetprof.api.protocol import GapReason
from fleetprof.api.reasons import NoticeReason
from fleetprof.coverage.gaps import Gap, Question, Span, gaps_in
from fleetprof.coverage.record import FILE_NAME
from fleetprof.coverage.stored import Stored
from fleetprof.coverage.timeline import Value
from fleetprof.profiles import merge
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.model import Interval, Profile
from fleetprof.profiles.packed.writer import encode
from fleetprof_agent.store.clock import Clock, ClockFile
from fleetprof_agent.store.coverage_file import CoverageFile, bound
from fleetprof_agent.store.eviction import Evictor
from fleetprof_agent.store.folders import Folders, Key, Source, folder_name
from fleetprof_agent.store.migration import migrate
from fleetprof_agent.store.recorder import Recorder
from fleetprof_agent.system.host import boot_id
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.state_files import cause_and_remedy, is_read_only, reason_of

MAX_AGE_NS = (24 * 60 + 5) * 60 * 10**9
"""With some minutes over, so that a query for a whole day finds it."""
_LONGEST_IDLE_RUN_NS = 600 * 10**9

_Result = TypeVar("_Result")

logger = logging.getLogger(__name__)


class Usage(NamedTuple):
    used_bytes: int = 0
    files: int = 0
    oldest_age_s: float = 0.0


class _IdleRun(NamedTuple):
    interval: Interval
    skew_ns: int

    @property
    def span(self) -> Span:
        start_ns = self.interval.start_ns - self.skew_ns
        return start_ns, start_ns + self.interval.duration_ns


class ProfileStore:
    """Any thread may call, and may wait for the disk. The event loop goes through `on_disk`.

    `folders`, `recorder`, `evictor` and `clock.now_ns` are for use within `locked`.
    """

    def __init__(self, path: Path, node: str, max_bytes: int) -> None:
        self.node, self._lock = node, threading.Lock()
        self._disk_thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._idle: dict[Key, _IdleRun] = {}
        self._profile_error: OSError | None = None
        self._record_error: OSError | None = None
        self.usage = Usage()
        """As of the last `tidy`."""
        self.split_for_merge: Callable[[str, list[Stored]], list[list[Stored]]] = lambda _, f: [f]
        """Takes a folder's name and files of it, and gives the runs of them that may be joined."""
        self.folders = Folders(path, max_bytes)
        self._clock_file = ClockFile(path.with_name("window.json"))
        self._coverage_file = CoverageFile(path.with_name(FILE_NAME))
        self.recorder = Recorder(self._coverage_file.record)
        saved, ends_ns = self._clock_file.load(), self.folders.ends_ns()
        last_ns = max([self.recorder.alive_until_ns, *ends_ns.values()])
        self.clock = Clock(boot_id(), saved.clock, last_ns)
        self.evictor = Evictor(self.folders, self.clock.now_ns, self._record_loss)
        self._started_ns = now_ns = self.clock.now_ns()
        self.absent_s = (now_ns - last_ns) / 1e9
        """Since an agent was last known to run here."""
        migrate(self.recorder.record, self.folders, saved, now_ns)
        sudden = GapReason.UNRECORDED if self._coverage_file.breaks_off else GapReason.INTERRUPTED
        self.recorder.start(
            now_ns, ends_ns, (GapReason.READ_ONLY if is_read_only(path) else sudden,)
        )
        self.tidy()

    @property
    def problems(self) -> list[Problem]:
        """Never waits."""
        found = [*self._clock_file.problems, *self._coverage_file.problems]
        if error := self._record_error or (self._profile_error if self.recorder.assigned else None):
            message = f"Profiles can't be stored: {cause_and_remedy(error)}"
            found.append(Problem(NoticeReason.STATE_NOT_WRITABLE, message))
        return found

    async def on_disk(self, work: Callable[[], _Result]) -> _Result:
        """Runs it in the store's own thread, after all that was given to that before."""
        return await asyncio.wrap_future(self._disk_thread.submit(work))

    def soon_on_disk(self, work: Callable[[], object]) -> None:
        self._disk_thread.submit(work).add_done_callback(_log_failure)

    @contextlib.contextmanager
    def locked(self, *, saving: bool = True) -> Iterator[Recorder]:
        """Afterwards it saves the record and the clock, if they have changed."""
        with self._lock:
            try:
                yield self.recorder
            finally:
                if saving:
                    self._save()

    def add(self, policy: str, interval: Interval) -> Stored | None:
        """The writer's sink. Gives no file for an empty interval. Raises OSError if it is lost."""
        key, name = (policy, interval.kind), folder_name(policy)
        ledger = interval.ledger
        is_empty = not (interval.counts or ledger.recorded or ledger.dropped or interval.late_names)
        namespaces = {pod.namespace for pod in interval.pods()}
        content = b""
        with contextlib.suppress(OSError):  # It then fails again, where the loss is recorded.
            content = b"" if is_empty else encode(Profile(policy, self.node, [interval]))
        with self.locked() as recorder:
            span = interval.start_ns, interval.start_ns + interval.duration_ns
            skew_ns = self.clock.skew_of(*span, follows_ns=self.end_of(key))
            span = span[0] - skew_ns, span[1] - skew_ns
            recorder.had_samples(name, span, namespaces)
            if is_empty and self._prolongs_idle_run(key, interval, skew_ns):
                return None
            self.write_idle_run(key)
            # A writer that is far behind sends on nothing at all.
            recorder.skipped(
                name, interval.kind, (max(self.end_of(key), self._started_ns), span[0])
            )
            if is_empty and name in self.folders:
                self._idle[key] = _IdleRun(replace(interval), skew_ns)
                return None
            stored = self._write(policy, interval, skew_ns, content)
            return None if is_empty else stored

    def tidy(self) -> None:
        with self.locked() as recorder:
            now_ns = self.clock.now_ns()
            for key, idle in list(self._idle.items()):
                if now_ns - idle.span[0] > _LONGEST_IDLE_RUN_NS:
                    self.write_idle_run(key)
            for folder in list(self.folders.values()):
                folder.expire(now_ns - MAX_AGE_NS)
                self.evictor.discard(folder, folder.vanished(), GapReason.REMOVED)
                if not (folder.files or folder.marks or folder.name in recorder.assigned):
                    self.folders.pop(folder.name).delete()
            self.evictor.shrink_to_ceiling()
            recorder.record.drop_before(now_ns - MAX_AGE_NS)
            bound(recorder.record)
            recorder.is_alive(now_ns)
            starts_ns = [each.start_ns for own in self.folders.values() for each in own.files]
            oldest_s = (now_ns - min(starts_ns, default=now_ns)) / 1e9
            self.usage = Usage(self.folders.used_bytes, len(starts_ns), oldest_s)

    def close(self, stopped_ns: int | None = None, idle: Mapping[str, Value] | None = None) -> None:
        """Call once the engine has written its last, with when it stopped sampling."""
        with self.locked() as recorder:
            for key in list(self._idle):
                self.write_idle_run(key)
            recorder.is_alive(now_ns := self.clock.now_ns())
            recorder.stop(stopped_ns or now_ns, idle or {})

    def sources(self, policy: str, kind: ProfileKind) -> list[Source]:
        """Oldest first."""
        with self._lock:
            return self.folders.sources(policy, kind)

    def gaps(
        self, question: Question, stored: Iterable[Span] = (), unreadable: Sequence[Gap] = ()
    ) -> list[Gap]:
        with self._lock:
            return gaps_in(self.recorder.record, question, stored, unreadable)

    def gaps_by_names(self, key: Key, span: Span) -> list[Gap]:
        """By the files' names alone, so without what is amiss inside one."""
        with self._lock:
            stored = [each.stored[1:3] for each in self.folders.sources(*key)]
            stored += [self._idle[key].span] if key in self._idle else []
            question = Question(
                folder_name(key[0]), key[1], span, pending_since_ns=self.end_of(key)
            )
            return gaps_in(self.recorder.record, question, stored, ())

    def end_of(self, key: Key) -> int:
        """Up to when intervals have been handed over. For use within `locked`."""
        if idle := self._idle.get(key):
            return idle.span[1]
        folder = self.folders.get(folder_name(key[0]))
        return folder.ends_ns.get(key[1], 0) if folder else 0

    def write_idle_run(self, key: Key) -> None:
        """For use within `locked`."""
        if idle := self._idle.pop(key, None):
            with contextlib.suppress(OSError):
                self._write(key[0], *idle)

    def _prolongs_idle_run(self, key: Key, interval: Interval, skew_ns: int) -> bool:
        if (idle := self._idle.get(key)) is None or idle.skew_ns != skew_ns:
            return False
        joined = [idle.interval]
        merge.append(joined, interval)
        return len(joined) == 1

    def _write(self, policy: str, interval: Interval, skew_ns: int, content: bytes = b"") -> Stored:
        folder, start_ns = self.folders[folder_name(policy)], interval.start_ns - skew_ns
        stored = folder.numbered(interval.kind, start_ns, start_ns + interval.duration_ns)
        try:
            content = content or encode(Profile(policy, self.node, [interval]))
            self.evictor.write(lambda: folder.write(stored, content), len(content))
        except OSError as error:
            folder.reach(stored)
            self.recorder.lose(folder.name, stored.kind, stored[1:3], reason_of(error))
            if not content:
                raise
            self._profile_error = error
            raise OSError(error.errno, cause_and_remedy(error)) from None
        finally:
            self.evictor.shrink_to_ceiling()
        self._profile_error = None
        return stored

    def _record_loss(self, folder: str, files: list[Stored], reason: GapReason) -> None:
        """The cause is on the disk before the files go, or a kill would leave it unexplained."""
        for each in sorted(files):
            self.recorder.lose(folder, each.kind, each[1:3], reason)
        with contextlib.suppress(OSError):
            self._coverage_file.append()

    def _save(self) -> None:
        try:
            self.evictor.write(self._coverage_file.append, 0)
            if self._coverage_file.wants_renewal:
                self._coverage_file.renew()
            for folder in self.folders.values():
                folder.remove_marks()
            self._clock_file.save(self.clock.setting)
            self._record_error = None
        except OSError as error:
            self._record_error = error


def _log_failure(done: Future[object]) -> None:
    if error := done.exception():
        logger.error("could not update the store; sampling goes on", exc_info=error)
