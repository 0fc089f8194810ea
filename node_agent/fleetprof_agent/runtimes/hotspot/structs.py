"""The JVM's description of its own C++ structures: gHotSpotVMStructs and gHotSpotVMTypes."""

from collections.abc import Collection, Iterator, Mapping
from functools import cache

from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.hotspot.symbols import TABLES

_MAX_ENTRIES, _MAX_ENTRY_BYTES = 4096, 128


class Structs:
    """Members are named as in `CodeBlob::_size`. One that is not there raises KeyError."""

    def __init__(
        self, memory: ProcessMemory, symbols: Mapping[str, int], types: Collection[str]
    ) -> None:
        """Keeps what is said of these types."""
        text = cache(lambda address: memory.c_string(address).decode("latin-1"))
        self.members: dict[str, int] = {}
        """Each one's offset, or its address if it is static."""
        for owner, member, is_static, offset, address in _entries(memory, symbols, "Struct"):
            if text(owner) in types:
                place = address if is_static & 0xFFFFFFFF else offset
                self.members[f"{text(owner)}::{text(member)}"] = place
        self.sizes = {
            text(name): size
            for name, size in _entries(memory, symbols, "Type")
            if text(name) in types
        }

    def __contains__(self, member: str) -> bool:
        return member in self.members

    def __getitem__(self, member: str) -> int:
        return self.members[member]

    def first_of(self, *members: str) -> int:
        """For one that has been renamed or moved between releases."""
        return self[next((each for each in members if each in self), members[0])]


def _entries(memory: ProcessMemory, symbols: Mapping[str, int], table: str) -> Iterator[list[int]]:
    def variable(suffix: str) -> int:
        return memory.number(symbols[f"gHotSpotVM{table}{suffix}"])

    stride = variable("EntryArrayStride")
    offsets = [variable(f"Entry{member}Offset") for member in TABLES[table]]
    if not max(offsets) < stride <= _MAX_ENTRY_BYTES:
        raise ReadError("the JVM has not described its structures")
    data = memory.read_up_to(variable("s"), _MAX_ENTRIES * stride)
    for start in range(0, len(data), stride):
        entry = [int.from_bytes(data[start + at : start + at + 8], "little") for at in offsets]
        if not entry[0]:
            return
        yield entry
