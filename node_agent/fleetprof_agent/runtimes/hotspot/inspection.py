"""Tells whether a file is a JVM, and where it describes its structures. Runs only in the worker.

HotSpot exports those tables for its debugger, so stripping leaves them.
"""

from typing import Any

from fleetprof_agent.runtimes.hotspot.symbols import EXPORTED, OPTIONAL
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.elf_symbols import Symbols


def inspect(_elf: ElfFile, symbols: Symbols) -> dict[str, Any] | None:
    """The addresses of symbols. Another make of JVM has none of them."""
    if not symbols.exported(b"JVM_DefineClass"):
        return None
    found = {name: symbols.exported(name.encode()) for name in EXPORTED}
    found |= {name: symbols.find(symbol) for name, symbol in OPTIONAL.items()}
    return {name: symbol.address for name, symbol in found.items() if symbol}
