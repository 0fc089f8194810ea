"""The worker's job that tells which runtime a file holds, by asking each one's `inspection.py`."""

import json
from typing import Any, BinaryIO, Protocol

from fleetprof_agent.runtimes import modules_named
from fleetprof_agent.worker.elf_file import ElfFile, is_elf
from fleetprof_agent.worker.elf_symbols import Symbols


class Inspection(Protocol):
    def inspect(self, elf: ElfFile, symbols: Symbols) -> dict[str, Any] | None:
        """All that `adopt` needs of the file, as JSON. None, and at once, for another's."""


# Now, since a job can import nothing. CPython has a job of its own.
_INSPECTIONS: dict[str, Inspection] = {
    name: module for name, module in modules_named("inspection") if name != "cpython"
}


def inspect(stream: BinaryIO) -> bytes:
    """What `recognition.unpack` takes. Empty for a file that holds none."""
    if not is_elf(stream):
        return b""
    elf = ElfFile(stream)
    if not elf.is_64_bit or elf.byte_order != "<" or not elf.code:
        return b""
    symbols = Symbols(elf)
    for name, inspection in _INSPECTIONS.items():
        if (build := inspection.inspect(elf, symbols)) is not None:
            return json.dumps([name, build, elf.code[0][::2], _sizes(elf)]).encode()
    return b""


def _sizes(elf: ElfFile) -> tuple[int, int]:
    """Of its code and its data, as the kernel reckons them when it runs the file."""
    loaded = [each for each in elf.segments if each.p_type == "PT_LOAD"]
    code = max(end for _, end, _ in elf.code) - min(start for start, _, _ in elf.code)
    data = max(it.p_vaddr + it.p_filesz for it in loaded) - max(it.p_vaddr for it in loaded)
    return code, data
