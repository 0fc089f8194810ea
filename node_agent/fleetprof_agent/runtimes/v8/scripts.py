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
_SOURCE, _NAME, _LINE_OFFSET, _TYPE, _SOURCE_URL = 8, 16, 24, 48, 112
_WEBASSEMBLY = 3
_MAX_FILE_CHARACTERS, _MAX_LINES = 256, 1 << 20
_CHUNK_CHARACTERS, _MAX_CHARACTERS = 1 << 18, 128 << 20
_TRIES = 3
_LINE_END = re.compile(rb"\n|\r(?!\n)")
_EVAL = "<eval>"
_SEPARATOR = re.compile(rb"[\x28\x29]\x20")
_BREAK = re.compile(rb"[\n\r]")


class Script:
    """One thread reads its lines, and another asks for them."""

    def __init__(self, heap: Heap, pointer: int, fields: Fields) -> None:
        self.pointer, self.id = pointer, fields.word(shared.V8_SCRIPT_ID)
        names = (heap.text(fields.word(at), _MAX_FILE_CHARACTERS) for at in (_NAME, _SOURCE_URL))
        self.file = next(filter(None, names), _EVAL).removeprefix("file://")
        self.is_webassembly = fields.small_integer(_TYPE) == _WEBASSEMBLY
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

    def source_before(self, heap: Heap, offset: int, most: int) -> str:
        """Raises ReadError."""
        source = self._source(heap)
        text = heap.characters(source, offset - most, offset)
        if self._source(heap) != source:
            raise ReadError("the source has moved")
        return text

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
        for past, begun in _chunks(heap, source, self._indexed):
            starts.extend(begun)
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
        source = fields.word(_SOURCE)
        return list(heap.pieces(source)) if heap.is_string(source) else []


def _chunks(heap: Heap, source: list[Piece], start: int) -> Iterator[tuple[int, list[int]]]:
    """Where each one ends, and where lines begin in it."""
    first = 0
    for address, length, width in source:
        for at in range(max(start - first, 0), length, _CHUNK_CHARACTERS):
            count = min(length - at, _CHUNK_CHARACTERS)
            # One more, to see what follows a carriage return.
            data = heap.memory.read(address + at * width, min(length - at, count + 1) * width)
            ends = line_ends(data, width)
            yield first + at + count, [first + at + end for end in ends if end <= count]
        first += length


def line_ends(data: bytes, width: int) -> list[int]:
    """The offset past each, in characters. U+2028 and U+2029 end a line too."""
    if width == 1:
        return [end.end() for end in _LINE_END.finditer(data)]
    low = bytearray(data[::2])
    for each in _BREAK.finditer(data[::2]):
        if data[2 * each.start() + 1]:
            low[each.start()] = 0
    separators = [each.end() // 2 for each in _SEPARATOR.finditer(data) if not each.start() % 2]
    return sorted(line_ends(bytes(low), 1) + separators)
