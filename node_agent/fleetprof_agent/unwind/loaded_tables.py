"""The unwind tables in the kernel, and the files that they belong to.

Processes refer to files, and files to tables, so loading or evicting a table touches no process.
A file is known by what the kernel says of it, and a table by a digest of its rows: copies of a
binary share one table, and no file can claim another's by forging a build ID.

When they don't all fit, idle tables go first. Then a namespace may evict those of one that holds
more than it would itself, so the memory ends up shared evenly.

Changing the map of tables waits for every CPU, so that is left to a thread of its own.
"""

import contextlib
import functools
import hashlib
import itertools
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import c_uint64
from dataclasses import dataclass, field

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.binaries import Binary
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.unwind.job import UNWIND_TABLE, BuiltTable, unpack
from fleetprof_agent.unwind.maps import MAX_FILES, MAX_TABLES, UnwindMaps, new_table, table_bytes
from fleetprof_agent.unwind.stops import Stop
from fleetprof_agent.worker.jobs import Outcome
from fleetprof_agent.worker.scheduler import JobScheduler

IN_USE_S = 60.0
"""A table that a stack has needed this lately is not evicted for another."""
UNUSED_S = 900.0
"""One that none has needed for this long is evicted in any case."""
RETRY_S = 30.0

ANONYMOUS, UNOPENED, UNLISTED = 1, 2, 3
"""Stand-ins for files: code that has none, one that could not be opened, and one too many."""
_STAND_INS = {
    ANONYMOUS: Stop.BROKEN_CHAIN,
    UNOPENED: Stop.NO_UNWIND_INFO,
    UNLISTED: Stop.NO_TABLE_MEMORY,
}
_DONE = Future[None]()
_DONE.set_result(None)

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Table:
    key: int
    digest: bytes
    rows: int


@dataclass(eq=False)
class _File:
    key: int
    users: int = 0
    is_unasked: bool = True
    table: _Table | None = None
    namespaces: set[str] = field(default_factory=set)
    """Those whose processes have asked for its table."""


class LoadedTables:
    """For the engine's thread, which none of its methods keeps waiting but `close`."""

    def __init__(self, maps: UnwindMaps, scheduler: JobScheduler, meter: Meter) -> None:
        self._maps, self._scheduler, self._meter = maps, scheduler, meter
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tables")
        self._lock = threading.Lock()
        self._keys = itertools.count(max(_STAND_INS) + 1)
        self._identities: dict[Identity, _File] = {}
        self._files: dict[int, Identity] = {}
        self._unused: dict[int, None] = {}
        """The files that no process maps, longest so first."""
        self._retry_at_s: dict[_File, float] = {}
        self._coming: dict[int, Future[None]] = {}
        self._tables: dict[bytes, _Table] = {}
        self._reviewed_at_s = time.monotonic()
        self.bytes = 0
        self.max_bytes = 0
        self.refused_at_s = float("-inf")
        """When a table last did not fit."""
        for key, lack in _STAND_INS.items():
            maps.files.set(c_uint64(key), shared.mapped_file(lack=lack.number))

    def hold(self, binary: Binary) -> int:
        """The key of its file, which lasts at least until `release`."""
        if binary.identity is None:
            return ANONYMOUS if binary.raw_path == b"[anon]" else UNOPENED
        with self._lock:
            file = self._identities.get(binary.identity) or self._add(binary.identity)
            if file is None:
                return UNLISTED
            file.users += 1
            self._unused.pop(file.key, None)
            return file.key

    def release(self, keys: Collection[int]) -> None:
        with self._lock:
            for key in keys:
                if file := self._file(key):
                    file.users -= 1
                    if not file.users:
                        self._unused[key] = None

    def request(self, key: int, binary: Binary, image: ProcessImage) -> Future[None]:
        """Has the file's table built and loaded, unless that has been asked for.

        What it returns is done once the table is in the kernel, or has failed to get there.
        """
        with self._lock:
            file = self._file(key)
            if file is None:
                return _DONE
            file.namespaces.add(self._scheduler.namespace_of(image.owner.cgroup_id))
            if file.table:
                return _DONE
            is_first, file.is_unasked = file.is_unasked, False
            if is_first:
                self._retry_at_s.pop(file, None)
            coming = self._coming.setdefault(key, Future()) if is_first else self._coming.get(key)
        if not is_first:
            self._scheduler.want(binary, image)  # It may be waiting on another namespace's turn.
            return coming or _DONE
        done = functools.partial(self._later, self._arrive, file)
        if not self._scheduler.request(binary, UNWIND_TABLE, done, image):
            self._leave_without(file, Stop.TABLE_NOT_READY, RETRY_S)
            self._end_wait(file)
        return coming or _DONE

    def coming(self, keys: Collection[int]) -> Future[None] | None:
        """As `request` returns, for any of these files whose table is on its way."""
        with self._lock:
            return next((each for key, each in self._coming.items() if key in keys), None)

    def ask_again(self, key: int) -> None:
        """For a notice that could not be acted on."""
        with self._lock:
            if (file := self._file(key)) and file.is_unasked:
                self._retry_at_s[file] = 0.0

    def review(self) -> None:
        """Call now and then."""
        now_s = time.monotonic()
        with self._lock:
            for file in [file for file, at_s in self._retry_at_s.items() if at_s <= now_s]:
                del self._retry_at_s[file]
                file.is_unasked = True
                entry = self._maps.files.get(c_uint64(file.key))
                self._write(file, lack=entry.lack)
        if self.bytes > self.max_bytes or (self.bytes and now_s > self._reviewed_at_s + IN_USE_S):
            self._reviewed_at_s = now_s
            self._later(self._trim)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _file(self, key: int) -> _File | None:
        return self._identities[self._files[key]] if key in self._files else None

    def _add(self, identity: Identity) -> _File | None:
        if len(self._files) + len(_STAND_INS) >= MAX_FILES:
            if not self._unused:
                return None
            oldest = next(iter(self._unused))
            del self._unused[oldest]
            self._retry_at_s.pop(self._identities.pop(self._files.pop(oldest)), None)
            self._maps.files.delete(c_uint64(oldest))
        file = self._identities[identity] = _File(next(self._keys))
        self._files[file.key] = identity
        self._write(file, lack=Stop.TABLE_NOT_READY.number)
        return file

    def _write(self, file: _File, **fields: int) -> None:
        entry = shared.mapped_file(unasked=file.is_unasked, used_ns=time.monotonic_ns(), **fields)
        self._maps.files.set(c_uint64(file.key), entry)

    def _leave_without(self, file: _File, lack: Stop, retry_s: float | None = None) -> None:
        with self._lock:
            if file.key in self._files:
                self._write(file, lack=lack.number)
                if retry_s is not None:
                    self._retry_at_s[file] = time.monotonic() + retry_s

    def _later(self, function: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            try:
                with self._meter.preparing():
                    function(*arguments)
            except Exception:
                logger.exception("could not change the unwind tables")

        with contextlib.suppress(RuntimeError):  # It has been closed.
            self._thread.submit(run)

    def _arrive(self, file: _File, outcome: Outcome) -> None:
        try:
            self._load(file, outcome)
        finally:
            self._end_wait(file)

    def _end_wait(self, file: _File) -> None:
        with self._lock:
            coming = self._coming.pop(file.key, None)
        if coming:
            coming.set_result(None)

    def _load(self, file: _File, outcome: Outcome) -> None:
        built = unpack(outcome.content or b"")
        if not outcome.is_final:
            self._leave_without(file, Stop.TABLE_NOT_READY, RETRY_S)
        elif built is None:
            self._leave_without(file, Stop.NO_UNWIND_INFO)
        elif not built.rows:
            self._leave_without(file, Stop.BROKEN_CHAIN)
        elif table := self._table_for(built, file):
            with self._lock:
                if file.key in self._files:
                    file.table = table
                    marks = {"mark": built.mark, "mark_distance": built.mark_distance}
                    self._write(file, table=table.key, rows=table.rows, **marks)
            if self.bytes > self.max_bytes:  # The limit has been lowered meanwhile.
                self._trim()
        elif self.max_bytes:
            self.refused_at_s = time.monotonic()
            self._leave_without(file, Stop.NO_TABLE_MEMORY, RETRY_S)
        else:
            # The last policy that wanted it has ended.
            self._leave_without(file, Stop.TABLE_NOT_READY, retry_s=0)

    def _table_for(self, built: BuiltTable, file: _File) -> _Table | None:
        digest = hashlib.sha256(built.rows).digest()
        if digest in self._tables:
            return self._tables[digest]
        table = _Table(next(self._keys), digest, built.row_count)
        if not self._free_memory(table_bytes(table.rows), file):
            return None
        try:
            with contextlib.closing(new_table(table.rows)) as rows:
                rows.fill(built.rows)
                self._maps.tables.set(table.key, rows.fd)
        except OSError as error:
            logger.warning("the kernel refused an unwind table", extra={"error": error})
            return None
        self._tables[digest] = table
        self.bytes += table_bytes(table.rows)
        return table

    def _free_memory(self, needed_bytes: int, file: _File) -> bool:
        """Evicts nothing unless that makes enough."""
        excess = self.bytes + needed_bytes - self.max_bytes
        if excess <= 0 and len(self._tables) < MAX_TABLES:
            return True
        victims = []
        for table in self._evictable(needed_bytes, file):
            victims.append(table)
            excess -= table_bytes(table.rows)
            if excess <= 0:
                for victim in victims:
                    self._evict(victim)
                return True
        return False

    def _evictable(self, needed_bytes: int, file: _File) -> Iterator[_Table]:
        """A table in use goes only if it is one namespace's alone."""
        in_use = []
        for table, idle_s in self._by_idleness():
            if idle_s < IN_USE_S:
                in_use.append(table)
            else:
                yield table
        users: defaultdict[_Table | None, set[str]] = defaultdict(set)
        with self._lock:
            askers = set(file.namespaces)
            for each in self._identities.values():
                users[each.table] |= each.namespaces
        own: defaultdict[str, list[_Table]] = defaultdict(list)
        held = Counter[str]()
        for table in in_use:
            if len(users[table]) == 1:
                (namespace,) = users[table]
                own[namespace].append(table)
                held[namespace] += self._weight(table_bytes(table.rows))
        wanted = min((held[each] for each in askers), default=0) + self._weight(needed_bytes)
        while largest := held.most_common(1):
            ((namespace, weight),) = largest
            if weight <= wanted:
                return
            table = own[namespace].pop(0)
            held[namespace] -= self._weight(table_bytes(table.rows))
            yield table

    def _weight(self, size_bytes: int) -> int:
        """Tables are bounded in number too."""
        return max(size_bytes, self.max_bytes // MAX_TABLES)

    def _trim(self) -> None:
        for table, idle_s in self._by_idleness():
            if idle_s > UNUSED_S or self.bytes > self.max_bytes:
                self._evict(table)

    def _by_idleness(self) -> list[tuple[_Table, float]]:
        used_ns = dict.fromkeys(self._tables.values(), 0)
        with self._lock:
            loaded = [(file.key, file.table) for file in self._identities.values() if file.table]
        for key, table in loaded:
            with contextlib.suppress(FileNotFoundError):
                used_ns[table] = max(used_ns[table], self._maps.files.get(c_uint64(key)).used_ns)
        now_ns = time.monotonic_ns()
        in_order = sorted(used_ns, key=used_ns.__getitem__)
        return [(table, (now_ns - used_ns[table]) / 1e9) for table in in_order]

    def _evict(self, table: _Table) -> None:
        with self._lock:
            for file in self._identities.values():
                if file.table is table:
                    file.table, file.is_unasked = None, True
                    self._write(file, lack=Stop.TABLE_NOT_READY.number)
        self._maps.tables.delete(table.key)
        del self._tables[table.digest]
        self.bytes -= table_bytes(table.rows)
