"""Reads the functions of an ELF file, or of its debug file. Runs only in the worker.

Symbols are unpacked in bulk, which is many times faster than pyelftools. Functions are placed by
file offset, so that an address needs only its mapping to be looked up. Those that no symbol covers
are entered without a name, as far as unwind entries tell where they lie.
"""

import contextlib
import io
import lzma
import struct
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, BinaryIO, NamedTuple

from fleetprof.symbols.demangling import MAX_MANGLED_LENGTH, demangle
from fleetprof_agent.process.symbol_table import MAX_FUNCTION_BYTES, MAX_NAME_BYTES, Function, pack
from fleetprof_agent.symbols.metadata import MAX_LINK_BYTES, MAX_SEGMENTS, Metadata, Segment
from fleetprof_agent.symbols.plt import stubs
from fleetprof_agent.worker.elf_file import ElfFile, is_elf
from fleetprof_agent.worker.jobs import UnusableError

MAX_SYMBOLS = 4_000_000
MAX_MINI_DEBUG_BYTES = 64 << 20
# Past this many, a file's time is better spent on having a table at all.
MAX_DEMANGLED = 500_000
# Unnamed ones take 12 bytes each, and must never be what makes a table too large.
MAX_FUNCTIONS_WITH_UNNAMED = 500_000
_SYMBOLS_PER_READ = 1 << 14

_STT_FUNC = 2
_BINDING_RANK = {1: 0, 2: 1}  # Global, then weak, then the rest.

_Symbol = tuple[int, int, bytes, int]
"""Address, size, name and binding."""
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
    build_id, metadata, best, elf = b"", Metadata(), _Best(()), None
    try:
        elf = ElfFile(stream)
        build_id, best = elf.build_id(), _Best(elf.code)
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
        best.add_unnamed(ranges(elf) if elf else ())
    return Symbols(best.functions(), build_id, metadata)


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
    best = _Best(list(zip(bounds[::3], bounds[1::3], bounds[2::3], strict=True)))
    best.add(_symbols_in(elf))
    return pack(best.functions(), own_id)


class _Best:
    """One name for each place in the file."""

    def __init__(self, code: Sequence[Segment]) -> None:
        self._code = code
        self._at: dict[int, tuple[int, bytes, int]] = {}

    def add(self, symbols: Iterable[_Symbol]) -> None:
        at = self._at
        for address, size, name, binding in symbols:
            for start, end, offset in self._code:
                if start <= address <= end - size:
                    place, entry = address - start + offset, (size, name, binding)
                    known = at.setdefault(place, entry)
                    if known[1] != name and _rank(entry) < _rank(known):
                        at[place] = entry
                    break

    def add_placed(self, functions: Iterable[Function]) -> None:
        for place, size, name in functions:
            self._at.setdefault(place, (size, name, 0))

    def add_unnamed(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Call last. Each ends at the next function, so that none overlaps another."""
        at, found = self._at, dict[int, int]()
        for address, size in islice(ranges, MAX_SYMBOLS):
            if len(at) + len(found) >= MAX_FUNCTIONS_WITH_UNNAMED:
                break
            for start, end, offset in self._code:
                if start <= address <= end - size:
                    if (place := address - start + offset) not in at:
                        found[place] = size
                    break
        named, places = sorted(at), sorted([*at, *found, 1 << 64])
        reach = array("Q", accumulate((each + at[each][0] for each in named), max, initial=0))
        for place, size in found.items():
            if reach[bisect_right(named, place)] <= place:
                at[place] = min(size, places[bisect_right(places, place)] - place), b"", 0

    def functions(self) -> list[Function]:
        functions, demangled = [], 0
        for place in sorted(self._at):
            size, name, _ = self._at.pop(place)
            if name.startswith((b"_Z", b"_R")) and name.isascii() and demangled < MAX_DEMANGLED:
                demangled += 1
                symbol, at, suffix = name.decode().partition("@")
                name = (demangle(symbol) + at + suffix).encode().replace(b"\0", b"")
            functions.append((place, size, name[:MAX_NAME_BYTES]))
        return functions


def _symbols_in(elf: ElfFile) -> Iterator[_Symbol]:
    sections = elf.sections
    for section in filter(None, map(elf.of_type, ("SHT_SYMTAB", "SHT_DYNSYM"))):
        if section.sh_link >= len(sections) or sections[section.sh_link].sh_type != "SHT_STRTAB":
            raise UnusableError("its symbol table has no names")
        yield from _functions_in(elf, section, sections[section.sh_link])


def _functions_in(elf: ElfFile, section: Any, strings: Any) -> Iterator[_Symbol]:
    """Those that are defined here and have a size: without one, a name is a guess."""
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


def _debug_link(elf: ElfFile) -> tuple[bytes, int]:
    section = elf.section(".gnu_debuglink")
    if section is None or not 8 <= section.sh_size <= MAX_LINK_BYTES + 8:
        return b"", 0
    content = elf.read(section.sh_offset, section.sh_size)
    (checksum,) = struct.unpack(f"{elf.byte_order}I", content[-4:])
    return content[:-4].partition(b"\0")[0], checksum


def _mini_debug_symbols(elf: ElfFile) -> Iterator[_Symbol]:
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


def _rank(entry: tuple[int, bytes, int]) -> tuple[int, int, int, bytes]:
    """Among aliases, the name that a programmer would have written comes first."""
    _, name, binding = entry
    return len(name) - len(name.lstrip(b"_")), _BINDING_RANK.get(binding, 2), len(name), name
