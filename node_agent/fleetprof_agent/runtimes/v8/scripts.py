"""A script's file and lines. V8 seldom has a table of those, so it is made from the source."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.runtimes.v8.heap import Fields, Heap, Piece

SCRIPT_BYTES = 120
SCRIPT_FUNCTIONS = 88
_SOURCE, _NAME, _LINE_OFFSET, _SOURCE_URL = 8, 16, 24, 112
_MAX_FILE_CHARACTERS, _MAX_LINES = 256, 1 << 20
_CHUNK_CHARACTERS, _MAX_CHARACTERS = 1 << 18, 128 << 20
_TRIES = 3
_LINE_END = re.compile(rb"\n|\r(?!\n)")
_EVAL = "<eval>"
# What a character of two bytes counts as: a line's end if it is U+2028 or U+2029, and else a space.
_WIDE = re.compile(rb"[^\0]")
_SEPARATORS = (b"\x28\x20", b"\x29\x20")


class Script:
    """One thread reads its lines, and another asks for them."""

    def __init__(self, heap: Heap, pointer: int, fields: Fields) -> None:
        self.pointer, self.id = pointer, fields.word(shared.V8_SCRIPT_ID)
        names = (heap.text(fields.word(at), _MAX_FILE_CHARACTERS) for at in (_NAME, _SOURCE_URL))
        self.file = next(filter(None, names), _EVAL).removeprefix("file://")
        self.is_indexed = False
        self._first_line = max(fields.small_integer(_LINE_OFFSET), 0) + 1
        self._starts = array("I")
        """Of each line but the first."""
        self._indexed, self._tries_left = 0, _TRIES

    @property
    def size_bytes(self) -> int:
        return 4 * len(self._starts)

    @property
    def module(self) -> str:
        """Its file, without the folders that differ between machines and releases."""
        _, in_package, within = self.file.rpartition("node_modules/")
        if in_package or self.file.startswith("node:"):
            return within
        return self.file.rpartition("/")[2]

    def line_at(self, offset: int) -> int:
        """Zero if that is not known."""
        if not 0 <= offset < self._indexed:
            return 0
        return self._first_line + bisect_right(self._starts, offset)

    def index_more(self, heap: Heap, most: int) -> int:
        """Reads about that many characters, and returns how many. It gives up after a few tries."""
        before = self._indexed
        try:
            self._index_more(heap, most)
        except ReadError:
            self._tries_left -= 1
            self.is_indexed = self._tries_left <= 0
        return self._indexed - before

    def _index_more(self, heap: Heap, most: int) -> None:
        source, starts, past = self._source(heap), array("I"), self._indexed
        for at, data in _chunks(heap, source, self._indexed):
            # One character more was read, to see what follows a carriage return.
            length = min(len(data), _CHUNK_CHARACTERS)
            ends = (end.end() for end in _LINE_END.finditer(data))
            starts.extend(at + end for end in ends if end <= length)
            past = at + length
            if past - self._indexed >= most or len(self._starts) + len(starts) > _MAX_LINES:
                break
        if self._source(heap) != source:
            raise ReadError("the source has moved")
        self._starts.extend(starts)
        self._indexed = past
        total = min(sum(piece.length for piece in source), _MAX_CHARACTERS)
        self.is_indexed = past >= total or len(self._starts) > _MAX_LINES

    def _source(self, heap: Heap) -> list[Piece]:
        fields = heap.fields(self.pointer, SCRIPT_BYTES, heap.types.script)
        if fields.word(shared.V8_SCRIPT_ID) != self.id:
            raise ReadError("the script has moved")
        return list(heap.pieces(fields.word(_SOURCE)))


def _chunks(heap: Heap, source: list[Piece], start: int) -> Iterator[tuple[int, bytes]]:
    """Each one's offset and characters, at a byte each."""
    first = 0
    for address, length, width in source:
        for at in range(max(start - first, 0), length, _CHUNK_CHARACTERS):
            count = min(length - at, _CHUNK_CHARACTERS + 1)
            data = heap.memory.read(address + at * width, count * width)
            yield first + at, data if width == 1 else _narrowed(data)
        first += length


def _narrowed(data: bytes) -> bytes:
    low = bytearray(data[::2])
    for wide in _WIDE.finditer(data[1::2]):
        at = wide.start()
        low[at] = ord("\n" if data[2 * at : 2 * at + 2] in _SEPARATORS else " ")
    return bytes(low)
