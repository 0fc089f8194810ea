"""Asks for the symbol tables that stacks need, and keeps them as they come."""

import threading
import time
from collections.abc import Collection
from functools import partial

from fleetprof_agent.preparation.preparer import RETRY_S, Preparer
from fleetprof_agent.preparation.products import Outcome, Product
from fleetprof_agent.preparation.recent import remember
from fleetprof_agent.symbols.binaries import KERNEL, Binary
from fleetprof_agent.symbols.files import Identity
from fleetprof_agent.symbols.table import SymbolTable, pack

SYMBOLS = Product("symbols", 1, "fleetprof_agent.symbols.elf:symbol_table")
KERNEL_SYMBOLS = Product("kallsyms", 1, "fleetprof_agent.symbols.kallsyms:kernel_table")


class Loader:
    def __init__(self, preparer: Preparer) -> None:
        self._preparer, self._binaries = preparer, preparer.binaries
        self._changed = threading.Condition()
        self._awaited: set[Identity] = set()
        self._built_at: dict[Identity, float] = {}

    def request(self, binary: Binary) -> bool:
        """Queues a build, unless one has failed lately. Says whether it is worth waiting for."""
        identity = binary.identity
        if identity is None:
            return False
        with self._changed:
            if identity in self._awaited:
                return True
            product = KERNEL_SYMBOLS if identity == KERNEL else SYMBOLS
            if self._preparer.request(binary, product, partial(self._keep, identity, binary.path)):
                self._awaited.add(identity)
                return True
        self._binaries.release(identity)
        return False

    def wait(self, identities: Collection[Identity], timeout_s: float) -> bool:
        """True once none of them is waiting or being built."""
        with self._changed:
            return self._changed.wait_for(lambda: self._awaited.isdisjoint(identities), timeout_s)

    def _keep(self, identity: Identity, path: str, outcome: Outcome) -> None:
        try:
            self._store(identity, path, outcome)
        finally:
            with self._changed:
                self._awaited.discard(identity)
                self._changed.notify_all()

    def _store(self, identity: Identity, path: str, outcome: Outcome) -> None:
        problem, _, packed = (outcome.content or b"\0" + pack([], b"")).partition(b"\0")
        if why := outcome.problem or problem[:256].decode(errors="replace"):
            self._preparer.report(
                "SymbolsUnreadable",
                f"Frames in {path[-200:]!a} have no names: {why}. They are shown "
                "as file+offset; resolve them against a sound copy of the file.",
            )
        if not outcome.is_final:
            self._binaries.release(identity)
            return
        now = time.monotonic()
        if identity != KERNEL and now < self._built_at.get(identity, -RETRY_S) + RETRY_S:
            self._preparer.report(
                "SymbolCacheFull",
                f"The symbols in use don't fit in {self._binaries.max_bytes >> 20} MB, so some are "
                "read again and again, and some frames may have no names. Narrow the target.",
            )
        remember(self._built_at, identity, now)
        self._binaries.store(identity, SymbolTable(packed))
