"""Asks for the symbol tables that stacks need, and keeps them as they come."""

import threading
import time
from functools import partial

from fleetprof.api.reasons import StackReason
from fleetprof_agent.process.binaries import KERNEL, Binary, TableKey
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.symbol_table import SymbolTable, pack
from fleetprof_agent.symbols import causes
from fleetprof_agent.symbols.metadata import Metadata, unpack_metadata
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.fair_queue import KERNEL_TURN
from fleetprof_agent.worker.jobs import JobKind, Outcome
from fleetprof_agent.worker.scheduler import RETRY_S, JobScheduler

SYMBOLS = JobKind("symbols", 2, "fleetprof_agent.runtimes.binaries:symbol_table")
KERNEL_SYMBOLS = JobKind("kallsyms", 1, "fleetprof_agent.symbols.kallsyms:kernel_table")
CACHE_FULL = StackReason.SYMBOL_CACHE_FULL


class Loader:
    def __init__(self, scheduler: JobScheduler) -> None:
        self._scheduler = scheduler
        self._binaries, self._awaited = scheduler.binaries, scheduler.awaited
        self._lock = threading.Lock()
        self._built_at: dict[TableKey, float] = {}

    def request(self, binary: Binary, image: ProcessImage | None = None) -> None:
        """Its identity is awaited until its table is kept, unless a build has failed lately."""
        identity = binary.identity
        if identity is None or identity in self._awaited:
            return
        self._awaited.add(identity)
        namespace = self._scheduler.namespace_of(image.owner.cgroup_id) if image else KERNEL_TURN
        done = partial(self._built, identity, namespace)
        if not self._scheduler.request(binary, _kind_for(identity), done, image):
            self._awaited.discard(identity)
            self._binaries.release(identity)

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
                content = outcome.content or pack([], b"", Metadata(problem=outcome.problem).pack())
                self.keep(identity, namespace, SymbolTable(content))
        finally:
            self._binaries.release(identity)
            self._awaited.discard(identity)


def _kind_for(identity: Identity) -> JobKind:
    return KERNEL_SYMBOLS if identity == KERNEL else SYMBOLS
