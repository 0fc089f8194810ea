"""Names x86-64's PLT stubs after the functions that they jump to. Runs only in the worker."""

import re
import struct
from collections.abc import Iterator

from fleetprof.symbols.demangling import MAX_MANGLED_LENGTH
from fleetprof_agent.worker.elf_file import ElfFile

_MAX_BYTES = 16 << 20
# An optional endbr64 and bnd, then a jump through the GOT, relative to the next instruction.
_JUMP = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?\xf2?\xff\x25(....)", re.DOTALL)
_RELOCATION = struct.Struct("<QIIQ")
_SYMBOL = struct.Struct("<IB3xQ8x")
_GLOB_DAT, _JUMP_SLOT, _IRELATIVE = 6, 7, 37
_STT_GNU_IFUNC = 10


def stubs(elf: ElfFile) -> Iterator[tuple[int, int, bytes]]:
    """Address, size and name. Each stub's own jump says which, so no layout is assumed."""
    if elf.header.e_machine != "EM_X86_64" or not elf.is_64_bit:
        return
    by_slot = {}
    for name in (".plt", ".plt.sec", ".plt.got"):
        if section := elf.section(name):
            code = _content(elf, name)
            size = 8 if name == ".plt.got" and section.sh_entsize != 16 else 16
            for at in range(0, len(code), size):
                if jump := _JUMP.match(code, at, at + size):
                    distance = int.from_bytes(jump[1], "little", signed=True)
                    by_slot[section.sh_addr + jump.end() + distance] = (section.sh_addr + at, size)
    if not by_slot:
        return
    symbols, names = _rows(elf, ".dynsym", _SYMBOL), _content(elf, ".dynstr")
    resolvers = {
        address: name_at
        for name_at, info, address in symbols
        if info & 0xF == _STT_GNU_IFUNC and names[name_at : name_at + 1] != b"_"
    }
    for table in (".rela.plt", ".rela.dyn"):
        for slot, kind, index, addend in _rows(elf, table, _RELOCATION):
            if slot not in by_slot:
                continue
            if kind in (_GLOB_DAT, _JUMP_SLOT) and index < len(symbols):
                name_at = symbols[index][0]
            elif kind == _IRELATIVE and addend in resolvers:
                name_at = resolvers[addend]
            else:
                continue
            if target := names[name_at : name_at + MAX_MANGLED_LENGTH].partition(b"\0")[0]:
                yield *by_slot.pop(slot), target + b"@plt"


def _content(elf: ElfFile, name: str) -> bytes:
    section = elf.section(name)
    return elf.read(section.sh_offset, min(section.sh_size, _MAX_BYTES)) if section else b""


def _rows(elf: ElfFile, name: str, layout: struct.Struct) -> list[tuple[int, ...]]:
    content = _content(elf, name)
    return list(layout.iter_unpack(content[: len(content) - len(content) % layout.size]))
