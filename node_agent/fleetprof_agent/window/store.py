"""The window on disk, and its index. Any method may wait for the disk, and any thread may call."""

import contextlib
import functools
import logging
import os
import threading
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fleetprof.api.protocol import GapReason
from fleetprof.profiles import merge
from fleetprof.profiles.model import Interval, Profile, ProfileKind
from fleetprof.profiles.pprof import encode
from fleetprof.profiles.stored import Loss, held_still
from fleetprof_agent.host import boot_id
from fleetprof_agent.window import tiers
from fleetprof_agent.window.clock import Clock
from fleetprof_agent.window.full_disk import FullDisk
from fleetprof_agent.window.jobs import Merged, MergeJob, Query, QueryJob, Source
from fleetprof_agent.window.notes import NotesFile
from fleetprof_agent.window.shares import next_to_give_way
from fleetprof_agent.window.shelf import Shelf, folder_name, namespace_of

MAX_AGE_NS = (24 * 60 + 5) * 60 * 10**9
"""With some minutes over, so that a query for a whole day finds it."""
_IDLE_NOTE_NS = 600 * 10**9
_SKIPPED_NS = 5 * 10**9
_MAX_FILES = 32_768
"""Bounds the index, however many bytes are allowed."""

Series = tuple[str, ProfileKind]

logger = logging.getLogger(__name__)


class Figures(NamedTuple):
    used_bytes: int = 0
    files: int = 0
    oldest_age_s: float = 0.0


class Selection(NamedTuple):
    job: QueryJob
    losses: list[Loss]
    """Also what is expired, forgotten or still to come."""
    policies: list[str]


class _Idle(NamedTuple):
    """A run of empty intervals, which are written as one."""

    interval: Interval
    skew_ns: int


class Window:
    def __init__(self, folder: Path, node: str, max_bytes: int) -> None:
        self._folder, self._node, self.max_bytes = os.fspath(folder), node, max_bytes
        self._lock = threading.Lock()
        self._shelves: dict[str, Shelf] = {}
        self._idle: dict[Series, _Idle] = {}
        self.figures = Figures()
        """As of the last `tidy`."""
        self.discarded: Counter[GapReason] = Counter()
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if (folder / name).is_dir() and not (folder / name).is_symlink():
                    self._shelf(name).load()
        self._notes_file = NotesFile(folder.with_name("window.json"))
        self._notes = self._notes_file.load()
        ends_ns = [ns for each in self._shelves.values() for ns in each.ends_ns.values()]
        self._clock = Clock(boot_id(), self._notes.clock, max(ends_ns, default=0))
        self._full_disk = FullDisk(self._clock.now_ns, self._used_bytes, self._evict_any)
        self.origin_ns = self._clock.setting.origin_ns
        """The window's time is this plus the boot clock."""
        now_ns = self._clock.now_ns()
        for shelf in self._shelves.values():
            shelf.adopt_unnumbered(self._clock.setting.skew_ns, now_ns)
        for series in self._notes.sampling:
            self._lose_until(series, now_ns, GapReason.INTERRUPTED)
        self._notes.sampling.clear()
        self.tidy()

    def add(self, policy: str, interval: Interval) -> None:
        """The engine's sink. Raises OSError once the interval is recorded as lost."""
        series = policy, interval.kind
        is_empty = not (interval.counts or interval.ledger.recorded or interval.ledger.dropped)
        content = b"" if is_empty else encode(Profile(policy, self._node, [interval]))
        with self._lock:
            span = interval.start_ns, interval.start_ns + interval.duration_ns
            skew_ns = self._clock.skew_of(*span, follows_ns=self._end_of(series))
            if is_empty and self._prolongs_idling(series, interval, skew_ns):
                return
            self._end_idling(series)
            # A writer that is far behind sends on nothing at all.
            self._lose_until(series, interval.start_ns - skew_ns, GapReason.UNWRITTEN, _SKIPPED_NS)
            if is_empty and folder_name(policy) in self._shelves:
                self._idle[series] = _Idle(replace(interval), skew_ns)
            else:
                self._write(policy, interval, skew_ns, content)

    def follow(self, sampling: Collection[Series]) -> None:
        """These have an interval open, which a sudden end of the agent would lose."""
        with self._lock:
            now_ns, known = self._clock.now_ns(), self._notes.sampling
            self._notes.sampling = {series: known.get(series, now_ns) for series in sampling}
            self._save_notes()

    def close(self) -> None:
        """Call once the engine has written its last."""
        with self._lock:
            for series in list(self._idle):
                self._end_idling(series)
        self.follow(())

    def tidy(self) -> None:
        with self._lock:
            now_ns = self._clock.now_ns()
            for series, (interval, skew_ns) in list(self._idle.items()):
                if now_ns - (interval.start_ns - skew_ns) > _IDLE_NOTE_NS:
                    self._end_idling(series)
            horizon_ns, forgotten = now_ns - MAX_AGE_NS, self._notes.forgotten
            for shelf in list(self._shelves.values()):
                shelf.expire(horizon_ns)
                if not shelf.files and not shelf.losses:
                    self._shelves.pop(shelf.name).delete()
            self._notes.forgotten = {key: ns for key, ns in forgotten.items() if ns > horizon_ns}
            self._shrink_to(self.max_bytes)
            self._save_notes()
            starts_ns = [each.start_ns for shelf in self._shelves.values() for each in shelf.files]
            oldest_s = (now_ns - min(starts_ns, default=now_ns)) / 1e9
            self.figures = Figures(self._used_bytes(), len(starts_ns), oldest_s)

    def plan_merges(self, only_if_pressed: bool) -> list[MergeJob]:
        with self._lock:
            used_bytes = self._used_bytes()
            is_pressed = self._full_disk.is_recent or used_bytes > 0.75 * self.max_bytes
            if only_if_pressed and not is_pressed:
                return []
            now_ns, jobs, job_bytes = self._clock.now_ns(), [], 0
            for shelf in (each for each in self._shelves.values() if each.can_merge):
                hurried = is_pressed and shelf.used_bytes * len(self._shelves) >= used_bytes
                for level, group in tiers.groups(shelf.files, now_ns, hurried):
                    sources = [Source(shelf.path_of(each), each) for each in group]
                    skew_ns = self._clock.setting.skew_ns
                    jobs.append(MergeJob(shelf.name, level, sources, self._node, skew_ns))
                    job_bytes += sum(shelf.files[each] for each in group)
            return [] if only_if_pressed and job_bytes < used_bytes / 8 else jobs

    def commit(self, merged: Merged) -> bool:
        """Raises OSError, which is BlockingIOError while the folder is being read."""
        with self._lock:
            shelf = self._shelves.get(merged.folder)
            if shelf is None or any(each not in shelf.files for each in merged.sources):
                return False  # Evicted meanwhile, and recorded as such.
            with held_still(shelf.path, to_merge=True):
                for each in merged.corrupt:
                    logger.error("a profile is corrupt", extra={"path": shelf.path_of(each)})
                    shelf.discard(each, GapReason.CORRUPT)
                    self.discarded[GapReason.CORRUPT] += 1
                if stored := merged.stored:
                    write = functools.partial(shelf.write, stored, merged.content)
                    self._full_disk.with_room(write, len(merged.content))
            self._shrink_to(self.max_bytes)
            return stored is not None

    def awaits(self, query: Query) -> bool:
        """Whether the span reaches into what the engine may not have handed over yet."""
        with self._lock:
            return self._end_of((query.policy, query.kind)) < query.span[1]

    def select(self, query: Query, is_complete: bool, holds: contextlib.ExitStack) -> Selection:
        """No merge changes the chosen files until `holds` is closed."""
        series, (start_ns, end_ns) = (query.policy, query.kind), query.span
        with self._lock:
            self._end_idling(series)
            name, horizon_ns = folder_name(query.policy), self._clock.now_ns() - MAX_AGE_NS
            sources, losses = [], []
            if shelf := self._shelves.get(name):
                with contextlib.suppress(OSError):
                    holds.enter_context(held_still(shelf.path))
                sources = [
                    Source(shelf.path_of(each), each)
                    for each in sorted(shelf.files, key=lambda each: each.first)
                    if each.kind is query.kind and start_ns < each.end_ns and each.start_ns < end_ns
                ]
                losses = [each for each in shelf.losses if each.kind is query.kind]
            losses.insert(0, Loss(query.kind, start_ns, horizon_ns, GapReason.EXPIRED))
            if until_ns := self._notes.forgotten.get(namespace_of(name)):
                losses.append(Loss(query.kind, start_ns, until_ns, GapReason.EVICTED))
            if not is_complete and (shelf or series in self._notes.sampling):
                since_ns = max(self._end_of(series), self._notes.sampling.get(series, 0))
                losses.append(Loss(query.kind, since_ns, end_ns, GapReason.PENDING))
            policies = [
                each.name.replace("_", "/", 1)
                for each in self._shelves.values()
                if query.confined_to in ("", each.namespace)
            ]
            job = QueryJob(query, sources, self._node, self._clock.setting.skew_ns)
            policies.sort(key=lambda each: (each != query.policy, each))
            return Selection(job, losses, policies)

    def _shelf(self, name: str) -> Shelf:
        if name not in self._shelves:
            least_bytes = max(4096, self.max_bytes // _MAX_FILES)
            self._shelves[name] = Shelf(self._folder, name, least_bytes)
        return self._shelves[name]

    def _used_bytes(self) -> int:
        return sum(each.used_bytes for each in self._shelves.values())

    def _end_of(self, series: Series) -> int:
        if idle := self._idle.get(series):
            return idle.interval.start_ns + idle.interval.duration_ns - idle.skew_ns
        shelf = self._shelves.get(folder_name(series[0]))
        return shelf.ends_ns.get(series[1], 0) if shelf else 0

    def _lose_until(self, series: Series, ns: int, reason: GapReason, least_ns: int = 0) -> None:
        """Records the time before `ns` in which it was sampling, if nothing accounts for that."""
        since_ns = max(self._notes.sampling.get(series, ns), self._end_of(series))
        if ns - since_ns > least_ns:
            self._shelf(folder_name(series[0])).lose(Loss(series[1], since_ns, ns, reason))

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

    def _write(self, policy: str, interval: Interval, skew_ns: int, content: bytes = b"") -> None:
        content = content or encode(Profile(policy, self._node, [interval]))
        shelf, start_ns = self._shelf(folder_name(policy)), interval.start_ns - skew_ns
        stored = shelf.numbered(interval.kind, start_ns, start_ns + interval.duration_ns)
        try:
            self._full_disk.with_room(lambda: shelf.write(stored, content), len(content))
        except OSError as error:
            shelf.lose(Loss(*stored[:3], GapReason.UNWRITTEN))
            raise OSError(error.errno, error.strerror, shelf.path) from None
        finally:
            self._shrink_to(self.max_bytes)

    def _evict_any(self) -> bool:
        if shelves := [each for each in self._shelves.values() if each.files]:
            self._evict_from(next_to_give_way(shelves))
        return bool(shelves)

    def _shrink_to(self, max_bytes: int) -> None:
        while self._used_bytes() > max_bytes:
            shelf = next_to_give_way(self._shelves.values())
            if shelf.files:
                self._evict_from(shelf)
            else:
                forgotten = self._notes.forgotten
                ends_ns = (forgotten.get(shelf.namespace, 0), *shelf.ends_ns.values())
                forgotten[shelf.namespace] = max(ends_ns)
                self._save_notes(makes_room=False)
                self._shelves.pop(shelf.name).delete()

    def _evict_from(self, shelf: Shelf) -> None:
        oldest = min(shelf.files, key=lambda each: each.first)
        shelf.discard(oldest, GapReason.EVICTED)
        self.discarded[GapReason.EVICTED] += 1

    def _save_notes(self, makes_room: bool = True) -> None:
        """What fails is tried again at the next `tidy`."""
        self._notes.clock = self._clock.setting
        with contextlib.suppress(OSError):
            if makes_room:
                self._full_disk.with_room(lambda: self._notes_file.save(self._notes), 0)
            else:
                self._notes_file.save(self._notes)
