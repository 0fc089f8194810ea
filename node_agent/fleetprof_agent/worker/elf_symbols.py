"""Looks up a few of an ELF file's symbols by name. Runs only in the worker."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from fleetprof_agent.worker.elf_file import ElfFile

_SYMBOL = struct.Struct("<IBxHQQ")
_EXPORTED, _ALL = "SHT_DYNSYM", "SHT_SYMTAB"
_MAX_MATCHES, _MAX_WITH_PREFIX, _MAX_NAME_BYTES = 16, 8192, 256


class Symbol(NamedTuple):
    address: int
    size: int


class Symbols:
    """Only what the file defines. Each table is read when it is first needed."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        self._contents: dict[tuple[str, bool], bytes] = {}

    def exported(self, name: bytes) -> Symbol | None:
        """Reads little, so it is the way to tell a foreign file."""
        return self._find(_EXPORTED, name)

    def find(self, name: bytes) -> Symbol | None:
        return self._find(_EXPORTED, name) or self._find(_ALL, name)

    def with_prefix(self, prefix: bytes) -> dict[bytes, Symbol]:
        """Takes a pass over both tables."""
        found: dict[bytes, Symbol] = {}
        for kind in (_EXPORTED, _ALL):
            if prefix not in (names := self._content(kind, names=True)):
                continue
            table = self._content(kind, names=False)
            whole = table[: len(table) - len(table) % _SYMBOL.size]
            for at, _, section, address, size in _SYMBOL.iter_unpack(whole):
                if section and names.startswith(prefix, at) and len(found) < _MAX_WITH_PREFIX:
                    name = names[at : at + _MAX_NAME_BYTES].partition(b"\0")[0]
                    found.setdefault(name, Symbol(address, size))
        return found

    def _find(self, kind: str, name: bytes) -> Symbol | None:
        for name_at in _occurrences(self._content(kind, names=True), name + b"\0", 1):
            table = self._content(kind, names=False)
            for at in _occurrences(table, name_at.to_bytes(4, "little"), _SYMBOL.size):
                if at + _SYMBOL.size <= len(table):
                    _, _, section, address, size = _SYMBOL.unpack_from(table, at)
                    if section:
                        return Symbol(address, size)
        return None

    def _content(self, kind: str, *, names: bool) -> bytes:
        if (kind, names) not in self._contents:
            sections, section, content = self._elf.sections, self._elf.of_type(kind), b""
            if section and section.sh_link < len(sections):
                content = self._elf.content(sections[section.sh_link] if names else section)
            self._contents[kind, names] = content
        return self._contents[kind, names]


def _occurrences(data: bytes, wanted: bytes, alignment: int) -> Iterator[int]:
    at = data.find(wanted)
    for _ in range(_MAX_MATCHES * alignment):
        if at < 0:
            return
        if not at % alignment:
            yield at
        at = data.find(wanted, at + 1)
