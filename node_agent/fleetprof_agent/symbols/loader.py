"""Asks for the symbol tables that stacks need, and keeps them as they come."""

import threading
import time
from functools import partial

from fleetprof_agent.preparation.preparer import RETRY_S, Preparer
from fleetprof_agent.preparation.products import Outcome, Product
from fleetprof_agent.preparation.recent import remember
from fleetprof_agent.symbols.awaited import Awaited
from fleetprof_agent.symbols.binaries import KERNEL, Binary, TableKey
from fleetprof_agent.symbols.clues import unpack_clues
from fleetprof_agent.symbols.files import Identity
from fleetprof_agent.symbols.mappings import ProcessImage
from fleetprof_agent.symbols.table import SymbolTable, pack

SYMBOLS = Product("symbols", 2, "fleetprof_agent.symbols.elf:symbol_table")
KERNEL_SYMBOLS = Product("kallsyms", 1, "fleetprof_agent.symbols.kallsyms:kernel_table")


class Loader:
    def __init__(self, preparer: Preparer, awaited: Awaited) -> None:
        self._preparer, self._binaries, self._awaited = preparer, preparer.binaries, awaited
        self._lock = threading.Lock()
        self._built_at: dict[TableKey, float] = {}

    def request(self, binary: Binary, image: ProcessImage | None = None) -> None:
        """Its identity is awaited until its table is kept, unless a build has failed lately."""
        identity = binary.identity
        if identity is None or not self._awaited.add(identity):
            return
        product = KERNEL_SYMBOLS if identity == KERNEL else SYMBOLS
        done = partial(self._built, identity, binary.path)
        if not self._preparer.request(binary, product, done, image):
            self._awaited.discard(identity)
            self._binaries.release(identity)

    def keep(self, key: TableKey, path: str, table: SymbolTable) -> None:
        now = time.monotonic()
        with self._lock:
            is_again = key != KERNEL and now < self._built_at.get(key, -RETRY_S) + RETRY_S
            remember(self._built_at, key, now)
        if is_again:
            self._preparer.report(
                "SymbolCacheFull",
                f"The symbols in use don't fit in {self._binaries.max_bytes >> 20} MB, so some are "
                f"read again and again, such as those of {path[-200:]!a}, and some frames may have "
                "no names. Narrow the target.",
            )
        self._binaries.store(key, table)

    def _built(self, identity: Identity, path: str, outcome: Outcome) -> None:
        try:
            table = SymbolTable(outcome.content or pack([], b""))
            if why := outcome.problem or unpack_clues(table.clues).problem:
                self._preparer.report(
                    "SymbolsUnreadable",
                    f"Frames in {path[-200:]!a} have no names: {why}. They are shown "
                    "as file+offset; resolve them against a sound copy of the file.",
                )
            if outcome.is_final:
                self.keep(identity, path, table)
        finally:
            self._binaries.release(identity)
            self._awaited.discard(identity)
