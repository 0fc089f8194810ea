"""The agent's readers of ELF files, for `fleetprof report --symbols`. It imports on any system."""

import contextlib
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from fleetprof_agent.process.symbol_table import SymbolTable
from fleetprof_agent.runtimes.binaries import symbol_table
from fleetprof_agent.symbols.elf import debug_table
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.jobs import UnusableError

_PF_X, _PF_W = 1, 2

Segment = tuple[int, int, int]
"""The first address of some code, the address past it, and its offset in the binary."""


def build_id_of(path: Path) -> str:
    """Empty for whatever is not an ELF file with one."""
    with contextlib.suppress(OSError, ValueError, UnusableError):
        if path.is_file():
            with path.open("rb") as stream:
                return ElfFile(stream).build_id().hex()
    return ""


def has_dwarf(stream: BinaryIO) -> bool:
    try:
        elf = ElfFile(stream)
        elf.section(".text")
        return bool(elf.section(".debug_info"))
    except UnusableError as error:
        raise ValueError(str(error)) from None


class Symbols:
    def __init__(self, build_id: str, streams: Sequence[BinaryIO]) -> None:
        files = [(stream, ElfFile(stream)) for stream in streams]
        whole = [(stream, elf) for stream, elf in files if elf.section(".text")]
        self._code = whole[0][1].code if whole else _code_by_layout(files[0][1]) if files else []
        self._tables = [SymbolTable(symbol_table(stream)) for stream, _ in whole]
        for stream, elf in files:
            if elf.section(".symtab") and not elf.section(".text"):
                bounds = chain.from_iterable(self._code)
                self._tables.insert(0, SymbolTable(debug_table(stream, build_id, -1, *bounds)))

    def name_at(self, offset: int) -> str:
        return next((found[0] for table in self._tables if (found := table.find(offset))), "")

    def address_at(self, offset: int) -> int | None:
        for start, end, code_offset in self._code:
            if 0 <= offset - code_offset < end - start:
                return offset - code_offset + start
        return None


symbols_in = Symbols


def _code_by_layout(debug_file: ElfFile) -> list[Segment]:
    """A debug file keeps the binary's addresses, and not its offsets. A linker puts each segment
    at the first offset that has its address's alignment. Past data, that can't be retraced.
    """
    code, offset = [], 0
    for segment in debug_file.segments:
        if segment.p_type == "PT_LOAD":
            if segment.p_flags & _PF_W:
                break
            offset += (segment.p_vaddr - offset) % max(segment.p_align, 1)
            if segment.p_flags & _PF_X:
                code.append((segment.p_vaddr, segment.p_vaddr + segment.p_memsz, offset))
            offset += segment.p_memsz
    return code
