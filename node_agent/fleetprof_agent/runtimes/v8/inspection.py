"""Tells which V8 a binary holds, if any, and finds its builtins. Runs only in the worker.

Stripping leaves V8's version and its `v8dbg_*` symbols, but not those of its builtins and tables.
So these are found by their content, in any build.
"""

import re
import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any

from fleetprof_agent.runtimes.v8.layouts import LAYOUTS, TYPES, Layout
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.elf_symbols import Symbol, Symbols

_MAJOR, _MINOR = b"_ZN2v88internal7Version6major_E", b"_ZN2v88internal7Version6minor_E"
_STATED = b"v8dbg_"
_CHUNK_BYTES, _OVERLAP_BYTES, _MAX_SEARCHED_BYTES, _MAX_CANDIDATES = 4 << 20, 64, 1 << 30, 64
_PAGE_BYTES, _CODE_ALIGNMENT, _PADDING = 4096, 64, 0xCC
_MAX_BUILTINS, _LEAST_BUILTINS, _MAX_NAME_BYTES = 3500, 1000, 128
_PUSH_AND_MOVE, _RETURN = b"\x55\x48\x89\xe5", b"\xc3"

_FIRST_BUILTIN = b"DeoptimizationEntry_Eager\0"
_NAME = re.compile(rb"\w+(?=\0)")
# Both an entry of the table of names, and a relocation: its place, its type and its address.
_THREE_WORDS = struct.Struct("<QQQ")
_RELATIVE = 8
# The lengths of the first few bytecodes, whose operands are then of two bytes, and of four.
_BYTECODE_SIZES = [
    bytes([1, 1, 1, 1, 1, *sizes]) for sizes in ((2, 3, 4, 5), (3, 5, 7, 9), (5, 9, 13, 17))
]


def inspect(elf: ElfFile, symbols: Symbols) -> dict[str, Any] | None:
    """Has only the version if that, or its layout, is unknown."""
    if not (major := symbols.exported(_MAJOR)) or not (minor := symbols.exported(_MINOR)):
        return None
    version = (_value_of(elf, major), _value_of(elf, minor))
    stated = {
        name.removeprefix(_STATED).decode("latin-1"): _value_of(elf, symbol)
        for name, symbol in symbols.with_prefix(_STATED).items()
    }
    layout = LAYOUTS.get(version)
    types = {it: stated[f"type_{name}"] for it, name in TYPES.items() if f"type_{name}" in stated}
    if not layout or not layout.agrees_with(stated):
        return {"version": version}
    builtins, sizes = _builtins(elf, layout), _bytecode_sizes(elf)
    if not builtins or not sizes:
        return {"version": version}
    return {"version": version, "types": types, "builtins": builtins, "bytecode_sizes": sizes}


def _value_of(elf: ElfFile, symbol: Symbol) -> int:
    return int.from_bytes(elf.read_at(symbol.address, 4), "little", signed=True)


def _builtins(elf: ElfFile, layout: Layout) -> dict[str, Any] | None:
    spans = next(filter(None, _span_tables(elf, layout)), None)
    start = spans and _code_start(elf, spans)
    if not spans or not start:
        return None
    names = next((it for it in _name_tables(elf, len(spans)) if len(it) == len(spans)), None)
    if not names:
        return None
    by_name = dict(zip(reversed(names), reversed(spans), strict=True))

    def prologue(name: str, *, to_return: bool) -> tuple[int, int, int] | None:
        offset, length = by_name.get(name, (0, 0))
        code = elf.read_at(start + offset, length)
        push = code.find(_PUSH_AND_MOVE)
        # Its last instructions push the address that it popped, and load a register from the roots.
        usual = re.search(rb"(?s)\x41[\x50-\x57]\x49\x8b\x85.{4}" + _RETURN, code)
        end = usual.end() if usual and to_return else length
        return (offset, offset + push, offset + end) if 0 < push < end else None

    interpreter = prologue("InterpreterEntryTrampoline", to_return=False)
    baseline = prologue("BaselineOutOfLinePrologue", to_return=True)
    if not interpreter or not baseline or "WideHandler" not in by_name:
        return None
    return {
        "start": start,
        "bytes": sum(spans[-1]),
        "sample": elf.read_at(start, _CODE_ALIGNMENT).hex(),
        "offsets": [offset for offset, _ in spans],
        "names": names,
        "first_handler": by_name["WideHandler"][0],
        "interpreter": interpreter,
        "baseline": baseline,
    }


def _span_tables(elf: ElfFile, layout: Layout) -> Iterator[list[tuple[int, int]]]:
    """Each builtin's offset and length. The first two are the deoptimizer's entries, which are
    under a page long, and have no metadata."""
    rest = layout.builtin_entry_bytes - 8
    # It starts at the first byte that can't be zero, which makes the search quick.
    second = re.compile(
        rb"(?s)[\x02-\x07]\0{%d}[\0\x40\x80\xc0][\x02-\x07]\0\0.[\x02-\x07]\0{%d}"
        % (2 + rest, 2 + rest)
    )
    for address in _search(elf, second, ".rodata"):
        table = elf.read_at(address - 5, _MAX_BUILTINS * layout.builtin_entry_bytes)
        spans, expected = [], 0
        for at in range(0, len(table) - 7, layout.builtin_entry_bytes):
            offset, length = struct.unpack_from("<II", table, at)
            if offset != expected:
                break
            spans.append((offset, length))
            expected = (offset + length + _CODE_ALIGNMENT) // _CODE_ALIGNMENT * _CODE_ALIGNMENT
        if len(spans) >= _LEAST_BUILTINS:
            yield spans


def _code_start(elf: ElfFile, spans: list[tuple[int, int]]) -> int | None:
    """The builtins begin at a page, and each is followed by at least one byte of padding."""

    def fits(start: int, offset: int, length: int) -> bool:
        code = elf.read_at(start + offset, length + 1)
        return len(code) > length and code[0] != _PADDING and code[length] == _PADDING

    first_end, second = sum(spans[0]), spans[1][0]
    padding = bytes([_PADDING]) * (second - first_end)
    for start, past, _ in elf.code:
        first = -(-start // _PAGE_BYTES) * _PAGE_BYTES
        for chunk_at in range(first, min(past, first + _MAX_SEARCHED_BYTES), _CHUNK_BYTES):
            chunk = elf.read_at(chunk_at, _CHUNK_BYTES)
            for at in range(0, len(chunk), _PAGE_BYTES):
                if chunk.startswith(padding, at + first_end) and all(
                    fits(chunk_at + at, *span) for span in spans[:: len(spans) // 64]
                ):
                    return chunk_at + at
    return None


def _name_tables(elf: ElfFile, count: int) -> Iterator[list[str]]:
    """An entry starts with a pointer to its name, which in a library a relocation fills in."""
    for name_at in _search(elf, re.compile(re.escape(_FIRST_BUILTIN)), ".rodata"):
        pointer = re.compile(re.escape(name_at.to_bytes(8, "little")))
        for at in _search(elf, pointer, ".rela.dyn"):
            yield _names_at(elf, _relocated(elf, at - 16, count))
        for at in _search(elf, pointer, ".data.rel.ro", ".rodata"):
            yield _names_at(elf, [entry[0] for entry in _entries(elf, at, count)])


def _relocated(elf: ElfFile, first: int, count: int) -> list[int]:
    """An entry's last word may be a pointer too."""
    relocations = _entries(elf, first, 2 * count)
    words = {place: address for place, kind, address in relocations if kind == _RELATIVE}
    table = relocations[0][0] if relocations else 0
    return [words.get(table + _THREE_WORDS.size * index, 0) for index in range(count)]


def _entries(elf: ElfFile, address: int, most: int) -> list[tuple[int, int, int]]:
    data = elf.read_at(address, most * _THREE_WORDS.size)
    return list(_THREE_WORDS.iter_unpack(data[: len(data) - len(data) % _THREE_WORDS.size]))


def _names_at(elf: ElfFile, addresses: list[int]) -> list[str]:
    """Up to the first that is none."""
    names = []
    for address in addresses:
        if not (name := _NAME.match(elf.read_at(address, _MAX_NAME_BYTES))):
            break
        names.append(name[0].decode())
    return names


def _bytecode_sizes(elf: ElfFile) -> list[str] | None:
    """Each bytecode's length, for each width of its operands."""
    for address in _search(elf, re.compile(re.escape(_BYTECODE_SIZES[0])), ".rodata"):
        table = elf.read_at(address, 3 * 256)
        count = table.find(_BYTECODE_SIZES[1])
        if count > 0 and table.startswith(_BYTECODE_SIZES[2], 2 * count):
            return [table[at : at + count].hex() for at in (0, count, 2 * count)]
    return None


def _search(elf: ElfFile, pattern: re.Pattern[bytes], *sections: str) -> Iterator[int]:
    """The addresses of the first few matches."""

    def everywhere() -> Iterator[int]:
        for section in filter(None, map(elf.section, sections)):
            for at in range(0, min(section.sh_size, _MAX_SEARCHED_BYTES), _CHUNK_BYTES):
                most = min(_CHUNK_BYTES + _OVERLAP_BYTES, section.sh_size - at)
                for match in pattern.finditer(elf.read_at(section.sh_addr + at, most)):
                    yield section.sh_addr + at + match.start()

    return islice(everywhere(), _MAX_CANDIDATES)
