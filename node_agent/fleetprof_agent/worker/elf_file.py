"""The structure of an untrusted ELF file, with every read bounded. Runs only in the worker.

pyelftools decodes the headers; its own ELFFile believes every size that a file states.
"""

import io
import struct
import zlib
from functools import cached_property
from typing import Any, BinaryIO

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.structs import ELFStructs

from fleetprof_agent.process.build_id import build_id_in
from fleetprof_agent.worker.jobs import UnusableError

MAX_SECTION_BYTES = 192 << 20
_MAX_SEGMENTS = 256
_MAX_SECTIONS = 1 << 16
_MAX_NOTE_BYTES = 1 << 16
_MAX_SECTION_NAME_BYTES = 64

_PF_X = 1
_SHF_COMPRESSED = 0x800
_COMPRESSION = struct.Struct("<I4xQ8x")
_ZLIB = 1
_CORRUPT = "its ELF headers are corrupt"


def is_elf(stream: BinaryIO) -> bool:
    stream.seek(0)
    return stream.read(4) == b"\x7fELF"


class ElfFile:
    """Raises UnusableError for whatever is wrong with the file. Headers are pyelftools' own."""

    def __init__(self, stream: BinaryIO) -> None:
        if not is_elf(stream):
            raise UnusableError("it is not an ELF file")
        self._stream = stream
        self.size = stream.seek(0, io.SEEK_END)
        word_size, encoding = self.read(4, 2)
        if word_size not in (1, 2) or encoding not in (1, 2):
            raise UnusableError(_CORRUPT)
        self.is_64_bit = word_size == 2
        self.byte_order = "<" if encoding == 1 else ">"
        self._structs: Any = ELFStructs(little_endian=encoding == 1, elfclass=32 * word_size)
        self._structs.create_basic_structs()
        self.header = self._headers(self._structs.Elf_Ehdr, 0, 1)[0]
        self._structs.create_advanced_structs(self.header.e_type, self.header.e_machine)
        self.segments = self._headers(
            self._structs.Elf_Phdr, self.header.e_phoff, min(self.header.e_phnum, _MAX_SEGMENTS)
        )

    def build_id(self) -> bytes:
        for segment in self.segments:
            if segment.p_type == "PT_NOTE":
                notes = self.read(segment.p_offset, min(segment.p_filesz, _MAX_NOTE_BYTES))
                if found := build_id_in(notes, self.byte_order, 8 if segment.p_align == 8 else 4):
                    return found
        return b""

    @cached_property
    def code(self) -> list[tuple[int, int, int]]:
        """Each executable segment's first address, the address past it, and its file offset."""
        return [
            (segment.p_vaddr, segment.p_vaddr + segment.p_filesz, segment.p_offset)
            for segment in self.segments
            if segment.p_type == "PT_LOAD"
            and segment.p_flags & _PF_X
            and segment.p_offset + segment.p_filesz <= self.size
        ]

    @cached_property
    def sections(self) -> list[Any]:
        layout, offset = self._structs.Elf_Shdr, self.header.e_shoff
        if not offset:
            return []
        # A count that doesn't fit the file header is in the first section's.
        count = self.header.e_shnum or self._headers(layout, offset, 1)[0].sh_size
        if count > _MAX_SECTIONS:
            raise UnusableError(f"it has more than {_MAX_SECTIONS:,} sections")
        return self._headers(layout, offset, count)

    def section(self, name: str) -> Any:
        """None unless the file holds its content."""
        return self._by_name.get(name.encode())

    def of_type(self, kind: str) -> Any:
        """The first such section, or None."""
        return next((each for each in self.sections if each.sh_type == kind), None)

    def content(self, section: Any) -> bytes:
        if section.sh_size > MAX_SECTION_BYTES:
            raise UnusableError(f"it has a section of more than {MAX_SECTION_BYTES >> 20} MB")
        data = self.read(section.sh_offset, section.sh_size)
        if not section.sh_flags & _SHF_COMPRESSED:
            return data
        try:
            method, size = _COMPRESSION.unpack_from(data)
            if method == _ZLIB and 0 < size <= MAX_SECTION_BYTES:
                return zlib.decompressobj().decompress(data[_COMPRESSION.size :], size)
        except (struct.error, zlib.error):
            pass
        raise UnusableError("it has a compressed section that cannot be read")

    def read_at(self, address: int, most: int) -> bytes:
        """What is loaded at an address, up to the end of its segment. Empty if nothing is."""
        for segment in self.segments:
            into = address - segment.p_vaddr
            if segment.p_type == "PT_LOAD" and 0 <= into < segment.p_filesz:
                return self.read(segment.p_offset + into, min(most, segment.p_filesz - into))
        return b""

    def read(self, offset: int, length: int) -> bytes:
        if offset + length <= self.size:
            self._stream.seek(offset)
            content = self._stream.read(length)
            if len(content) == length:
                return content
        raise UnusableError(f"it is cut off, or {_CORRUPT}")

    @cached_property
    def _by_name(self) -> dict[bytes, Any]:
        sections, index = self.sections, self.header.e_shstrndx
        if sections and index == 0xFFFF:
            index = sections[0].sh_link
        if not 0 < index < len(sections):
            return {}
        names = self.content(sections[index])
        return {
            names[each.sh_name : each.sh_name + _MAX_SECTION_NAME_BYTES].partition(b"\0")[0]: each
            for each in reversed(sections)
            if each.sh_type != "SHT_NOBITS"
        }

    def _headers(self, layout: Any, offset: int, count: int) -> list[Any]:
        stream = io.BytesIO(self.read(offset, count * layout.sizeof()))
        try:
            return [layout.parse_stream(stream) for _ in range(count)]
        except (ELFError, ConstructError):
            raise UnusableError(_CORRUPT) from None
