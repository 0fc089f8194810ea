"""Reads the functions of an ELF file, or of its debug file. Runs only in the worker.

Symbols are unpacked in bulk, which is many times faster than pyelftools. Functions are placed by
file offset, so that an address needs only its mapping to be looked up.
"""

import contextlib
import io
import lzma
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from fleetprof.symbols.demangling import MAX_MANGLED_LENGTH
from fleetprof_agent.process.symbol_table import MAX_FUNCTION_BYTES, MAX_NAME_BYTES, Function, pack
from fleetprof_agent.symbols.functions import LABEL, Functions, Symbol
from fleetprof_agent.symbols.metadata import MAX_LINK_BYTES, MAX_SEGMENTS, Metadata
from fleetprof_agent.symbols.plt import stubs
from fleetprof_agent.worker.elf_file import ElfFile, is_elf
from fleetprof_agent.worker.jobs import UnusableError

MAX_SYMBOLS = 4_000_000
MAX_MINI_DEBUG_BYTES = 64 << 20
_SYMBOLS_PER_READ = 1 << 14

_STT_NOTYPE, _STT_FUNC, _SHF_EXECINSTR = 0, 2, 4

MoreFunctions = Callable[[ElfFile], Iterable[Function]]
"""Reads the names that a language's runtime keeps for itself, which stripping leaves."""
Ranges = Callable[[ElfFile], Iterable[tuple[int, int]]]
"""Reads the address and size of each function that has an unwind entry."""


class Symbols(NamedTuple):
    functions: list[Function]
    build_id: bytes
    metadata: Metadata


def read_symbols(
    stream: BinaryIO, of_runtimes: MoreFunctions = lambda _elf: (), ranges: Ranges = lambda _elf: ()
) -> Symbols:
    """What is wrong with one source of names leaves those that were read before it."""
    if not is_elf(stream):
        # JIT compilers and Wine map other files as code.
        return Symbols([], b"", Metadata())
    build_id, metadata, best, elf = b"", Metadata(), Functions(()), None
    try:
        elf = ElfFile(stream)
        build_id, best = elf.build_id(), Functions(elf.code)
        metadata = Metadata(code=tuple(elf.code[:MAX_SEGMENTS]))
        best.add(_symbols_in(elf))
        metadata = Metadata(metadata.code, *_debug_link(elf))
        best.add((*stub, 0) for stub in stubs(elf))
        if not elf.of_type("SHT_SYMTAB"):
            best.add_placed(of_runtimes(elf))
        best.add(_mini_debug_symbols(elf))
    except UnusableError as error:
        metadata = metadata._replace(problem=str(error))
    with contextlib.suppress(UnusableError):
        best.add_unnamed(islice(ranges(elf), MAX_SYMBOLS) if elf else ())
    return Symbols(best.in_order(), build_id, metadata)


def read_build_id(stream: BinaryIO) -> bytes:
    return ElfFile(stream).build_id()


def debug_table(stream: BinaryIO, build_id: str, checksum: int, *bounds: int) -> bytes:
    """A debug file holds no code, so its functions are placed by the binary's segments.

    `checksum` is that of a debug link, or negative for a file that was found by build ID.
    """
    elf = ElfFile(stream)
    own_id = elf.build_id()
    if own_id.hex() != build_id and (checksum < 0 or (own_id and build_id)):
        raise UnusableError("it has another build ID")
    if checksum >= 0 and _crc_of(stream) != checksum:
        raise UnusableError("its checksum is not the one in the binary's .gnu_debuglink")
    if not elf.of_type("SHT_SYMTAB"):
        raise UnusableError("it has no symbol table")
    best = Functions(list(zip(bounds[::3], bounds[1::3], bounds[2::3], strict=True)))
    best.add(_symbols_in(elf))
    return pack(best.in_order(), own_id)


def _symbols_in(elf: ElfFile) -> Iterator[Symbol]:
    sections = elf.sections
    for section in filter(None, map(elf.of_type, ("SHT_SYMTAB", "SHT_DYNSYM"))):
        if section.sh_link >= len(sections) or sections[section.sh_link].sh_type != "SHT_STRTAB":
            raise UnusableError("its symbol table has no names")
        yield from _functions_in(elf, section, sections[section.sh_link])


def _functions_in(elf: ElfFile, section: Any, strings: Any) -> Iterator[Symbol]:
    """Those that are defined here and have a size, and from a full table the labels in code."""
    ends = {
        index: each.sh_addr + each.sh_size
        for index, each in enumerate(elf.sections if section.sh_type == "SHT_SYMTAB" else ())
        if each.sh_flags & _SHF_EXECINSTR
    }
    layout = struct.Struct(elf.byte_order + ("IBxHQQ" if elf.is_64_bit else "IIIBxH"))
    count = section.sh_size // layout.size
    if count > MAX_SYMBOLS:
        raise UnusableError(f"it has more than {MAX_SYMBOLS:,} symbols")
    names = elf.content(strings)
    for first in range(0, count, _SYMBOLS_PER_READ):
        length = min(count - first, _SYMBOLS_PER_READ) * layout.size
        rows = layout.iter_unpack(elf.read(section.sh_offset + first * layout.size, length))
        if not elf.is_64_bit:
            rows = ((row[0], row[3], row[4], row[1], row[2]) for row in rows)
        for name_at, info, section_index, address, size in rows:
            if info & 0xF == _STT_FUNC and section_index and 0 < size <= MAX_FUNCTION_BYTES:
                limit = name_at + MAX_MANGLED_LENGTH
                end = names.find(b"\0", name_at, limit)
                # .symtab spells out versions, as in memcpy@@GLIBC_2.14. Go's dots and
                # slashes mark a name in which "@" means something else.
                name = names[name_at : end if end >= 0 else limit]
                if b"@" in name and b"/" not in name:
                    name = name.partition(b"@")[0]
                if name:
                    yield address, size, name, info >> 4
            elif not size and info & 0xF in (_STT_NOTYPE, _STT_FUNC) and section_index in ends:
                name = names[name_at : name_at + MAX_NAME_BYTES].partition(b"\0")[0]
                # Assemblers begin their own marks with these.
                if name[:1] not in (b"", b".", b"$") and address < ends[section_index]:
                    yield address, ends[section_index] - address, name, LABEL


def _debug_link(elf: ElfFile) -> tuple[bytes, int]:
    section = elf.section(".gnu_debuglink")
    if section is None or not 8 <= section.sh_size <= MAX_LINK_BYTES + 8:
        return b"", 0
    content = elf.read(section.sh_offset, section.sh_size)
    (checksum,) = struct.unpack(f"{elf.byte_order}I", content[-4:])
    return content[:-4].partition(b"\0")[0], checksum


def _mini_debug_symbols(elf: ElfFile) -> Iterator[Symbol]:
    """Fedora and its kin keep the local functions in an xz-compressed ELF file within the file."""
    section = elf.section(".gnu_debugdata")
    if section is None:
        return
    decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=2 * MAX_MINI_DEBUG_BYTES)
    try:
        inner = decompressor.decompress(elf.content(section), MAX_MINI_DEBUG_BYTES)
    except lzma.LZMAError:
        inner = b""
    if not decompressor.eof:
        raise UnusableError(
            f"its .gnu_debugdata is corrupt, or holds more than {MAX_MINI_DEBUG_BYTES >> 20} MB"
        )
    yield from _symbols_in(ElfFile(io.BytesIO(inner)))


def _crc_of(stream: BinaryIO) -> int:
    stream.seek(0)
    checksum = 0
    while chunk := stream.read(1 << 20):
        checksum = zlib.crc32(chunk, checksum)
    return checksum
