"""Reads the few objects of a running Ruby that tell BPF where to look, and prove the layout."""

import struct

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.ruby.layouts import Layout

_OBJECT = struct.Struct("<Q8xQQQ")
_EMBEDDED_ELEMENTS = _LENGTH = 16
_MAX_NAME_BYTES = 64
# An operator's ID is its character, and the VM names those first.
_PLUS = ord("+")
# The names of a class's hidden variables are among the first few hundred symbols.
_EARLY_PARTS = 2
_STATIC_SYMBOL_TAG, _STATIC_SYMBOL_SHIFT = 0x0C, 8


class Heap:
    """Every method raises ReadError."""

    def __init__(self, memory: ProcessMemory, layout: Layout) -> None:
        self._memory, self._layout = memory, layout

    def string(self, address: int) -> bytes:
        """Its first bytes."""
        flags, length, data, _ = self._object(address, shared.RUBY_STRING)
        if not flags & shared.RUBY_STRING_IN_HEAP:
            data = address + self._layout.embedded_text
            if self._layout.embedded_text == _LENGTH:
                length = flags >> shared.RUBY_STRING_LENGTH_SHIFT & 31
        return self._memory.read(data, min(length, _MAX_NAME_BYTES))

    def elements(self, address: int, most: int) -> tuple[int, ...]:
        flags, length, _, data = self._object(address, shared.RUBY_ARRAY)
        if flags & shared.RUBY_ARRAY_EMBEDDED:
            data = address + _EMBEDDED_ELEMENTS
            length = flags >> shared.RUBY_ARRAY_LENGTH_SHIFT & self._layout.array_length_mask
        return self._memory.unpack(struct.Struct(f"<{min(length, most)}Q"), data)

    def is_symbol_table(self, address: int) -> bool:
        """Whether ruby_global_symbols.ids is there, and has been filled. It raises nothing."""
        try:
            return self.string(self._symbols(address)[_PLUS][0]) == b"+"
        except (ReadError, IndexError):
            return False

    def ids_of(self, table: int, *names: bytes) -> list[int]:
        ids: dict[bytes, int] = {}
        for string, symbol in self._symbols(table):
            if symbol & 0xFF == _STATIC_SYMBOL_TAG:
                ids[self.string(string)] = symbol >> _STATIC_SYMBOL_SHIFT
                if all(name in ids for name in names):
                    return [ids[name] for name in names]
        raise ReadError("its classes have no names yet")

    def _symbols(self, table: int) -> list[tuple[int, int]]:
        """The string and the symbol of each early serial number."""
        values = [
            value
            for part in self.elements(self._memory.number(table), _EARLY_PARTS)
            for value in self.elements(part, 2 * shared.RUBY_SYMBOLS_PER_ARRAY)
        ]
        return list(zip(values[::2], values[1::2], strict=False))

    def _object(self, address: int, kind: int) -> tuple[int, ...]:
        words = self._memory.unpack(_OBJECT, address)
        if words[0] & shared.RUBY_TYPE_MASK != kind:
            raise ReadError(f"the object at {address:#x} is of another type")
        return words
