"""Reads the functions of an ELF file. Runs only in the worker.

pyelftools decodes the headers. Symbols are unpacked in bulk, which is many times faster. Functions
are placed by file offset, so that an address needs only its mapping to be looked up.
"""

import io
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.structs import ELFStructs

from fleetprof_agent.symbols.notes import build_id_in
from fleetprof_agent.symbols.table import MAX_FUNCTION_BYTES, MAX_NAME_BYTES, Function, pack

MAX_SYMBOLS = 4_000_000
MAX_STRING_BYTES = 192 << 20
_MAX_SEGMENTS = 256
_MAX_SECTIONS = 1 << 16
_MAX_NOTE_BYTES = 1 << 16
_SYMBOLS_PER_READ = 1 << 14

_STT_FUNC = 2
_PF_X = 1
_BINDING_RANK = {1: 0, 2: 1}  # Global, then weak, then the rest.


class Symbols(NamedTuple):
    functions: list[Function]
    build_id: bytes
    problem: str
    """Why functions are missing, where the file is at fault. A stripped file is not."""


class _UnreadableError(Exception):
    pass


def symbol_table(stream: BinaryIO) -> bytes:
    symbols = read_symbols(stream)
    return symbols.problem.encode() + b"\0" + pack(symbols.functions, symbols.build_id)


def read_symbols(stream: BinaryIO) -> Symbols:
    build_id = b""
    stream.seek(0)
    if stream.read(4) != b"\x7fELF":
        # JIT compilers and Wine map other files as code.
        return Symbols([], b"", "")
    try:
        elf = _Elf(stream)
        build_id = elf.build_id()
        return Symbols(elf.functions(), build_id, "")
    except _UnreadableError as error:
        return Symbols([], build_id, str(error))
    except (ELFError, ConstructError):
        return Symbols([], build_id, "its ELF headers are corrupt")


class _Elf:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._size = stream.seek(0, io.SEEK_END)
        word_size, encoding = self._read(4, 2)
        if word_size not in (1, 2) or encoding not in (1, 2):
            raise _UnreadableError("its ELF headers are corrupt")
        self._is_64_bit = word_size == 2
        self._byte_order = "<" if encoding == 1 else ">"
        self._structs: Any = ELFStructs(little_endian=encoding == 1, elfclass=32 * word_size)
        self._structs.create_basic_structs()
        self._header = self._headers(self._structs.Elf_Ehdr, 0, 1)[0]
        self._structs.create_advanced_structs(self._header.e_type, self._header.e_machine)
        self._segments = self._headers(
            self._structs.Elf_Phdr, self._header.e_phoff, min(self._header.e_phnum, _MAX_SEGMENTS)
        )

    def build_id(self) -> bytes:
        for segment in self._segments:
            if segment.p_type == "PT_NOTE":
                notes = self._read(segment.p_offset, min(segment.p_filesz, _MAX_NOTE_BYTES))
                if found := build_id_in(notes, self._byte_order, 8 if segment.p_align == 8 else 4):
                    return found
        return b""

    def functions(self) -> list[Function]:
        code = [
            (segment.p_vaddr, segment.p_vaddr + segment.p_filesz, segment.p_offset)
            for segment in self._segments
            if segment.p_type == "PT_LOAD"
            and segment.p_flags & _PF_X
            and segment.p_offset + segment.p_filesz <= self._size
        ]
        sections = self._sections()
        best: dict[int, tuple[int, bytes, int]] = {}
        for kind in ("SHT_SYMTAB", "SHT_DYNSYM"):
            section = next((section for section in sections if section.sh_type == kind), None)
            if section is None:
                continue
            if section.sh_link >= len(sections) or (
                sections[section.sh_link].sh_type != "SHT_STRTAB"
            ):
                raise _UnreadableError("its symbol table has no names")
            for address, size, name, binding in self._symbols(section, sections[section.sh_link]):
                for start, end, offset in code:
                    if start <= address <= end - size:
                        place = address - start + offset
                        entry = (size, name, binding)
                        if place not in best or _rank(entry) < _rank(best[place]):
                            best[place] = entry
                        break
        return [(place, *best[place][:2]) for place in sorted(best)]

    def _sections(self) -> list[Any]:
        layout, offset = self._structs.Elf_Shdr, self._header.e_shoff
        if not offset:
            return []
        # A count that doesn't fit the file header is in the first section's.
        count = self._header.e_shnum or self._headers(layout, offset, 1)[0].sh_size
        if count > _MAX_SECTIONS:
            raise _UnreadableError(f"it has more than {_MAX_SECTIONS:,} sections")
        return self._headers(layout, offset, count)

    def _symbols(self, section: Any, strings: Any) -> Iterator[tuple[int, int, bytes, int]]:
        """Functions that are defined here and have a size: without one, a name is a guess."""
        layout = struct.Struct(self._byte_order + ("IBxHQQ" if self._is_64_bit else "IIIBxH"))
        count = section.sh_size // layout.size
        if count > MAX_SYMBOLS:
            raise _UnreadableError(f"it has more than {MAX_SYMBOLS:,} symbols")
        if strings.sh_size > MAX_STRING_BYTES:
            raise _UnreadableError(f"it has more than {MAX_STRING_BYTES >> 20} MB of names")
        names = self._read(strings.sh_offset, strings.sh_size)
        for first in range(0, count, _SYMBOLS_PER_READ):
            length = min(count - first, _SYMBOLS_PER_READ) * layout.size
            rows = layout.iter_unpack(self._read(section.sh_offset + first * layout.size, length))
            if not self._is_64_bit:
                rows = ((row[0], row[3], row[4], row[1], row[2]) for row in rows)
            for name_at, info, section_index, address, size in rows:
                if info & 0xF == _STT_FUNC and section_index and 0 < size <= MAX_FUNCTION_BYTES:
                    limit = name_at + MAX_NAME_BYTES
                    end = names.find(b"\0", name_at, limit)
                    # .symtab spells out versions, as in memcpy@@GLIBC_2.14. Go's dots and
                    # slashes mark a name in which "@" means something else.
                    name = names[name_at : end if end >= 0 else limit]
                    if b"@" in name and b"/" not in name:
                        name = name.partition(b"@")[0]
                    if name:
                        yield address, size, name, info >> 4

    def _headers(self, layout: Any, offset: int, count: int) -> list[Any]:
        stream = io.BytesIO(self._read(offset, count * layout.sizeof()))
        return [layout.parse_stream(stream) for _ in range(count)]

    def _read(self, offset: int, length: int) -> bytes:
        if offset + length <= self._size:
            self._stream.seek(offset)
            content = self._stream.read(length)
            if len(content) == length:
                return content
        raise _UnreadableError("it is cut off, or its ELF headers are corrupt")


def _rank(entry: tuple[int, bytes, int]) -> tuple[int, int, int, bytes]:
    """Among aliases, the name that a programmer would have written comes first."""
    _, name, binding = entry
    return len(name) - len(name.lstrip(b"_")), _BINDING_RANK.get(binding, 2), len(name), name
