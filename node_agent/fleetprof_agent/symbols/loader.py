"""Asks for the symbol tables that stacks need, and keeps them as they come.

Where a table may be long in coming, the file's build ID is asked for apart. It takes next to no
time, and with it a frame can be named by whoever has the symbols: another node, or a report.
"""

import threading
import time
from functools import partial

from fleetprof.api.reasons import StackReason
from fleetprof_agent.process.binaries import KERNEL, Binary, TableKey
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.symbol_table import MAX_BUILD_ID_BYTES, SymbolTable, pack
from fleetprof_agent.symbols import causes
from fleetprof_agent.symbols.metadata import Metadata, unpack_metadata
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.fair_queue import KERNEL_TURN
from fleetprof_agent.worker.jobs import JobKind, Outcome
from fleetprof_agent.worker.scheduler import RETRY_S, JobScheduler
from fleetprof_agent.worker.tasks import LARGE_BYTES

SYMBOLS = JobKind("symbols", 3, "fleetprof_agent.runtimes.binaries:symbol_table")
KERNEL_SYMBOLS = JobKind("kallsyms", 1, "fleetprof_agent.symbols.kallsyms:kernel_table")
BUILD_ID = JobKind(
    "build-id",
    1,
    "fleetprof_agent.symbols.elf:read_build_id",
    urgent=True,
    max_bytes=MAX_BUILD_ID_BYTES,
    is_cached=False,
    reads_little=True,
)
CACHE_FULL = StackReason.SYMBOL_CACHE_FULL
_SLOW_S = 5.0


class Loader:
    def __init__(self, scheduler: JobScheduler) -> None:
        self._scheduler = scheduler
        self._binaries, self._awaited = scheduler.binaries, scheduler.awaited
        self._lock = threading.Lock()
        self._built_at: dict[TableKey, float] = {}
        self._asked_at: dict[Identity, float] = {}
        self._build_ids: dict[TableKey, str] = {}

    def request(self, binary: Binary, image: ProcessImage | None = None) -> None:
        """Its identity is awaited until its table is kept, unless a build has failed lately."""
        identity = binary.identity
        if identity is None:
            return
        now = time.monotonic()
        is_slow = identity.size > LARGE_BYTES or now > self._asked_at.get(identity, now) + _SLOW_S
        if is_slow and identity.inode and identity not in self._build_ids:
            self._scheduler.request(binary, BUILD_ID, partial(self._identified, identity), image)
        if identity in self._awaited:
            return
        self._awaited.add(identity)
        self._asked_at[identity] = now
        namespace = self._scheduler.namespace_of(image.owner.cgroup_id) if image else KERNEL_TURN
        done = partial(self._built, identity, namespace)
        if not self._scheduler.request(binary, _kind_for(identity), done, image):
            self._end(identity)

    def build_id_of(self, identity: Identity) -> str:
        """Of a file whose table has yet to come, or has gone. Empty if that is not known."""
        return self._build_ids.get(identity, "")

    def keep(self, key: TableKey, namespace: str, table: SymbolTable) -> None:
        now = time.monotonic()
        with self._lock:
            is_again = key != KERNEL and now < self._built_at.get(key, -RETRY_S) + RETRY_S
            remember(self._built_at, key, now)
        if is_again:
            self._scheduler.report(*self._cache_is_full())
        self._binaries.store(key, table, namespace)

    def problem_of(self, identity: Identity, policy: str) -> Problem | None:
        """Why a file's own symbols are missing. None if all that it has were read."""
        lack = causes.lack_of(
            self._scheduler, identity, _kind_for(identity), policy, causes.NOT_READY
        )
        if isinstance(lack, Outcome):
            return causes.unreadable(lack.problem, lack.is_final)
        if lack or identity in self._awaited:
            return lack or causes.NOT_READY
        if (table := self._binaries.table(identity)) is None:
            return self._cache_is_full() if identity in self._built_at else causes.UNOPENED
        why = unpack_metadata(table.metadata).problem
        return causes.unreadable(why, is_final=True) if why else None

    def _cache_is_full(self) -> Problem:
        return Problem(
            CACHE_FULL,
            f"The symbols in use don't fit in {self._binaries.max_bytes >> 20} MB, so the largest "
            "share of them is read again and again, and some frames have no names. Narrow the "
            "target to fewer large binaries.",
        )

    def _built(self, identity: Identity, namespace: str, outcome: Outcome) -> None:
        try:
            if outcome.is_final:
                # With the table, the reason lasts as long as the table does.
                build_id = bytes.fromhex(self.build_id_of(identity))
                metadata = Metadata(problem=outcome.problem).pack()
                table = SymbolTable(outcome.content or pack([], build_id, metadata))
                remember(self._build_ids, identity, table.build_id)
                self.keep(identity, namespace, table)
        finally:
            self._end(identity)

    def _identified(self, identity: Identity, outcome: Outcome) -> None:
        if outcome.is_final:
            remember(self._build_ids, identity, (outcome.content or b"")[:MAX_BUILD_ID_BYTES].hex())
        if identity not in self._awaited:
            self._binaries.release(identity)

    def _end(self, identity: Identity) -> None:
        self._asked_at.pop(identity, None)
        self._binaries.release(identity)
        self._awaited.discard(identity)


def _kind_for(identity: Identity) -> JobKind:
    return KERNEL_SYMBOLS if identity == KERNEL else SYMBOLS
