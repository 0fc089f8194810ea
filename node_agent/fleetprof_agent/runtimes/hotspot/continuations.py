"""What BPF needs to follow a virtual thread's frames into the Java heap.

The JVM's tables say nothing of this, but its symbol table leads to the variables that do.
"""

from collections.abc import Mapping
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ProcessMemory
from fleetprof_agent.runtimes.hotspot.structs import Structs

_OFFSETS = ("tail", "chunk_parent", "chunk_continuation", "chunk_sp", "chunk_pc", "chunk_stack")
_NEEDED = (*_OFFSETS, "chunk_size", "return_barrier", "entry_return", "entry_blob", "compressed")


def read_continuations(memory: ProcessMemory, structs: Structs, symbols: Mapping[str, int]) -> Any:
    """A struct hotspot_continuations. It is all zeros for a JVM that is too old, or stripped."""
    if not all(name in symbols for name in _NEEDED):
        return shared.hotspot_continuations()

    def is_on(flag: str, otherwise: bool = False) -> bool:
        return bool(memory.number(symbols[flag], 1)) if flag in symbols else otherwise

    def of_references(name: str) -> int:
        return structs.first_of(f"CompressedOops::{name}", f"CompressedOops::_narrow_oop.{name}")

    return shared.hotspot_continuations(
        **{name: memory.number(symbols[name], 4) for name in _OFFSETS},
        # Before a chunk said where its frames end, an empty one began at its own end.
        chunk_bottom=memory.number(symbols.get("chunk_bottom", symbols["chunk_size"]), 4),
        return_barrier=memory.number(symbols["return_barrier"]),
        entry_return_at=symbols["entry_return"],
        entry_blob_at=symbols["entry_blob"],
        heap_base=memory.number(of_references("_base")),
        heap_shift=memory.number(of_references("_shift"), 4),
        is_compressed=is_on("compressed"),
        is_colored=is_on("zgc") and is_on("generational", otherwise=True),
    )
