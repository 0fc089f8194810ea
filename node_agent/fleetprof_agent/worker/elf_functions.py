"""Where a stripped ELF file's functions begin, by its index of unwind entries. For the worker."""

import struct

from fleetprof_agent.worker.elf_file import ElfFile

_MAX_UNWIND_ENTRIES = 1 << 20
# How every linker begins .eh_frame_hdr: version 1, with a table of 32-bit distances.
_UNWIND_INDEX = b"\x01\x1b\x03\x3b"


def function_starts(elf: ElfFile) -> list[int]:
    """In order, unless the file lies. A part that was moved out of line counts as a function."""
    index = next((each for each in elf.segments if each.p_type == "PT_GNU_EH_FRAME"), None)
    if index is None:
        return []
    data = elf.read_at(index.p_vaddr, min(index.p_filesz, 8 * _MAX_UNWIND_ENTRIES))
    pairs = data[12:] if data.startswith(_UNWIND_INDEX) else b""
    pairs = pairs[: len(pairs) // 8 * 8]
    return [index.p_vaddr + start for start, _ in struct.iter_unpack("<ii", pairs)]
