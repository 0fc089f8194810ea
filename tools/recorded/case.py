"""One stopped thread: all that the unwinders would read of it, and what gdb made of its stack.

Only the stack, and the memory and table rows around those that were read, are kept. So a case takes
a few KB, and has to be recorded again when an unwinder comes to read something new.
"""

import dataclasses
import json
import lzma
from dataclasses import dataclass, field
from typing import Any

from tools import host

FOLDER = host.CHECKOUT / "tests" / "recorded"
CHUNK_BYTES = 256


@dataclass
class Case:
    arguments: dict[str, Any]
    """What it was recorded with."""
    registers: list[int]
    """struct registers."""
    thread_pointer: int
    start_stack: int
    backtrace: list[int]
    """By gdb, leaf first."""
    names: dict[str, str]
    """The function of each address of code that was met, by gdb."""
    mappings: list[tuple[int, int, int, str]] = field(default_factory=list)
    """Of code: the start, the end, the offset in the file, and its name, if it has one."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each one's `mark`, `mark_distance` and `rows`."""
    runtimes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `ranges` of each runtime, and its `offsets`, which are a `struct` for its `map`.
    One whose frames are in the heap needs none."""
    memory: dict[str, str] = field(default_factory=dict)
    """Chunks in hex, by their address."""

    def read(self, address: int, size: int) -> bytes | None:
        skipped = address % CHUNK_BYTES
        starts = range(address - skipped, address + size, CHUNK_BYTES)
        chunks = [self.chunk_at(start) for start in starts]
        return bytes.fromhex("".join(chunks))[skipped : skipped + size] if all(chunks) else None

    def chunk_at(self, address: int) -> str:
        return self.memory.get(str(address), "")

    def write(self, address: int, data: bytes) -> None:
        """For tests of damaged memory."""
        for at, byte in enumerate(data, address):
            start, place = at - at % CHUNK_BYTES, 2 * (at % CHUNK_BYTES)
            chunk = self.memory[str(start)]
            self.memory[str(start)] = f"{chunk[:place]}{byte:02x}{chunk[place + 2 :]}"

    def name_of(self, address: int) -> str:
        return self.names.get(str(address), "?")

    def save(self, name: str) -> int:
        """Returns its size."""
        content = lzma.compress(json.dumps(dataclasses.asdict(self)).encode())
        return (FOLDER / f"{name}.json.xz").write_bytes(content)


def load(name: str) -> Case:
    return Case(**json.loads(lzma.decompress((FOLDER / f"{name}.json.xz").read_bytes())))


def names() -> list[str]:
    return sorted(path.name.removesuffix(".json.xz") for path in FOLDER.glob("*.json.xz"))
