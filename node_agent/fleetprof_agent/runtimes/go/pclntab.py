"""The table that Go's runtime keeps for its own tracebacks, as Go has written it since 1.18."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from fleetprof_agent.process.symbol_table import MAX_FUNCTION_BYTES, MAX_NAME_BYTES
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.jobs import UnusableError

# By the table's first bytes: where a function's entry has its flags. Go 1.20 added a field.
_FLAGS_AT = {b"\xf0\xff\xff\xff\0\0": 37, b"\xf1\xff\xff\xff\0\0": 41}
_HEADER = struct.Struct("<8xQ8xQQ16xQQ")
_INDEX_ENTRY = struct.Struct("<III")
_FUNCTION = struct.Struct("<4xI8xI")
_WORD = struct.Struct("<Q")
_RELOCATION = struct.Struct("<Q8xQ")
_TEXT_IN_MODULE_DATA = 22 * _WORD.size
_MAX_FUNCTIONS = 4_000_000
_MAX_CANDIDATES = 16


class GoFunction(NamedTuple):
    address: int
    length: int
    name: bytes
    flags: int
    stack_sizes: int
    """Where in the table its stack size at each instruction is encoded, or zero."""


def read_table(elf: ElfFile) -> tuple[bytes, list[GoFunction]]:
    """Empty for what is not a 64-bit, little-endian Go program, or was built before Go 1.18."""
    if not (elf.is_64_bit and elf.byte_order == "<" and (found := _find(elf))):
        return b"", []
    address, data = found
    try:
        return data, list(_functions_in(elf, address, data))
    except (IndexError, OverflowError, struct.error):
        raise UnusableError("its Go function table is corrupt") from None


def _find(elf: ElfFile) -> tuple[int, bytes] | None:
    for name in (".gopclntab", ".data.rel.ro.gopclntab"):
        if section := elf.section(name):
            data = elf.content(section)
            return (section.sh_addr, data) if data[:6] in _FLAGS_AT else None
    # The system's linker folds it into other data.
    if elf.section(".go.buildinfo") and (section := elf.section(".data.rel.ro")):
        data = elf.content(section)
        for magic in _FLAGS_AT:
            for instruction_bytes in (b"\1", b"\4"):
                if (at := data.find(magic + instruction_bytes + b"\x08")) >= 0:
                    return section.sh_addr + at, data[at:]
    return None


def _functions_in(elf: ElfFile, address: int, data: bytes) -> Iterator[GoFunction]:
    count, text, names_at, values_at, index_at = _HEADER.unpack_from(data)
    if count > _MAX_FUNCTIONS:
        raise UnusableError(f"it has more than {_MAX_FUNCTIONS:,} functions")
    text, flags_at = text or _text_address(elf, address), _FLAGS_AT[data[:6]]
    last_end = 0
    for number in range(count):
        start, entry_at, end = _INDEX_ENTRY.unpack_from(data, index_at + 8 * number)
        if last_end <= start < end <= start + MAX_FUNCTION_BYTES:
            name_at, stack_sizes = _FUNCTION.unpack_from(data, index_at + entry_at)
            name_at += names_at
            name_end = data.find(b"\0", name_at, name_at + MAX_NAME_BYTES)
            name = data[name_at : name_end if name_end >= 0 else name_at + MAX_NAME_BYTES]
            flags, last_end = data[index_at + entry_at + flags_at], end
            sizes_at = stack_sizes and values_at + stack_sizes
            yield GoFunction(text + start, end - start, name, flags, sizes_at)


def _text_address(elf: ElfFile, table_address: int) -> int:
    """Where the header leaves it out, it is in the module's data, which starts with the table's
    address and that of its names. A linker writes addresses in place, or as relocations.
    """
    section = elf.section(".rela.dyn") or elf.section(".rela")
    entries = elf.content(section) if section else b""
    relocated = dict(_RELOCATION.iter_unpack(entries[: len(entries) - len(entries) % 24]))

    def pointer_at(address: int) -> int:
        return relocated.get(address) or int.from_bytes(elf.read_at(address, 8), "little")

    candidates = [place for place, value in relocated.items() if value == table_address]
    for name in (".go.module", ".noptrdata"):
        if section := elf.section(name):
            data, at = elf.content(section), -1
            while (at := data.find(_WORD.pack(table_address), at + 1)) >= 0:
                candidates.append(section.sh_addr + at)
    names_at = _HEADER.unpack(elf.read_at(table_address, _HEADER.size))[2]
    for module in candidates[:_MAX_CANDIDATES]:
        if pointer_at(module + _WORD.size) == table_address + names_at:
            return pointer_at(module + _TEXT_IN_MODULE_DATA)
    raise UnusableError("its Go function table does not say where the code is")
