"""Reads a Method's class, name, file and lines.

A method's memory goes to another when its class is unloaded or redefined. So its address alone is
never trusted: what tells it from the next is read each time, and only the rest is remembered.
"""

import sys
from array import array
from bisect import bisect_right
from typing import NamedTuple

from fleetprof.profiles.java_names import method_name
from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.hotspot.layout import MethodLayout
from fleetprof_agent.runtimes.hotspot.names import decode
from fleetprof_agent.runtimes.hotspot.streams import Stream, line_table

JAVA = FrameKind("java")

_MAX_TEXT_BYTES, _MAX_TABLE_BYTES = 256, 16 << 10
_MAX_KNOWN_BYTES = 4 << 20
_BYTES_PER_METHOD = 600
_HAS_LINES = 1
_U16 = 0xFFFF


class Method(NamedTuple):
    name: str
    file: str
    lines: "array[int]"
    """Sorted. Each has the index of a bytecode in its upper half, and its line in the lower."""

    @property
    def size_bytes(self) -> int:
        return _BYTES_PER_METHOD + len(self.name) + 4 * len(self.lines)

    def frame_at(self, bytecode: int | None) -> Frame:
        """Where the place in it is not known, only a method of one line has a line."""
        if bytecode is None:
            lines = {each & _U16 for each in self.lines}
            line = lines.pop() if len(lines) == 1 else 0
        else:
            after = bisect_right(self.lines, max(bytecode, 0) << 16 | _U16)
            line = self.lines[after - 1] & _U16 if after else 0
        return Frame(self.name, JAVA, file=self.file, line=line)


class Identity(NamedTuple):
    """The words are the first of the Symbols that name it, which have random hashes."""

    const_method: int
    class_word: int
    name_word: int


class KnownMethods:
    """Those that were read lately, in all of a node's JVMs."""

    def __init__(self) -> None:
        self._methods: dict[object, Method] = {}
        self._bytes = 0

    def get(self, key: object) -> Method | None:
        return self._methods.get(key)

    def add(self, key: object, method: Method) -> None:
        if self._bytes > _MAX_KNOWN_BYTES:
            self.clear()
        self._methods[key] = method
        self._bytes += method.size_bytes

    def clear(self) -> None:
        self._methods, self._bytes = {}, 0


class MethodReader:
    """For one job. Raises ReadError."""

    def __init__(self, memory: ProcessMemory, layout: MethodLayout, known: KnownMethods) -> None:
        self._memory, self._layout, self._known = memory, layout, known
        self._read: dict[int, tuple[Method, Identity]] = {}

    def read(self, address: int) -> tuple[Method, Identity]:
        if address not in self._read:
            self._read[address] = self._identify(address)
        return self._read[address]

    def _identify(self, address: int) -> tuple[Method, Identity]:
        layout, number = self._layout, self._memory.number
        const_method = number(address + layout.const_method)
        header = self._memory.read(const_method, layout.const_bytes)
        pool = layout.pool.of(header)
        holder = number(pool + layout.holder)
        class_name = number(holder + layout.class_name)
        name = self._constant(pool, layout.name_index.of(header))
        mask = layout.symbol_mask
        identity = Identity(const_method, number(class_name) & mask, number(name) & mask)
        # A layout is one process's own, so no JVM is given another's names.
        key = (layout, hash((identity, class_name, name, header)))
        if not (method := self._known.get(key)):
            method = Method(
                method_name(self._text(class_name), self._text(name)),
                self._file(holder),
                self._lines(const_method, header),
            )
            self._known.add(key, method)
        return method, identity

    def _constant(self, pool: int, index: int) -> int:
        return self._memory.number(pool + self._layout.pool_bytes + 8 * index)

    def _text(self, symbol: int) -> str:
        """Of a long one this keeps the end, which has a class's own name."""
        layout = self._layout
        length = self._memory.number(symbol + layout.symbol_length.offset, 2)
        cut = max(length - _MAX_TEXT_BYTES, 0)
        text = decode(self._memory.read(symbol + layout.symbol_text + cut, length - cut))
        if not text or not text.isprintable():
            raise ReadError("a Symbol holds no name")
        return "..." * bool(cut) + text

    def _file(self, holder: int) -> str:
        layout = self._layout
        pool = self._memory.number(holder + layout.class_pool)
        owner = pool if layout.is_file_in_pool else holder
        index = self._memory.number(owner + layout.file_index, 2)
        return sys.intern(self._text(self._constant(pool, index))) if index else ""

    def _lines(self, const_method: int, header: bytes) -> "array[int]":
        """The table follows the bytecodes. One that is too long gives no lines."""
        layout, pairs = self._layout, []
        if layout.flags.of(header) & _HAS_LINES:
            start = layout.const_bytes + layout.code_size.of(header)
            size = min(8 * layout.words.of(header) - start, _MAX_TABLE_BYTES)
            data = self._memory.read(const_method + start, size)
            try:
                pairs = line_table(Stream(data, layout.skips_zero))
            except ReadError:
                pairs = []
        # Of two lines at one bytecode, the JVM's stack traces show the first.
        first = dict(reversed(pairs))
        return array("I", sorted((at & _U16) << 16 | line & _U16 for at, line in first.items()))
