"""Reads what a JIT compiler has added to its perf map. Runs only in the worker.

A line is `START SIZE NAME`, with the numbers in hex. Runtimes reuse memory and never say that code
has gone, so an entry that a later one overlaps is dropped whole.
"""

import heapq
import io
import re
import struct
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from fleetprof_agent.process.symbol_table import MAX_FUNCTION_BYTES, Function, pack

MAX_READ_BYTES = 128 << 20
MAX_ENTRIES = 400_000
MAX_NAME_BYTES = 512
_MAX_LINE_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 20
_FINGERPRINTED_BYTES = 4096

PROGRESS = struct.Struct("=?QI")
"""Whether this continues the earlier reading, the end of the last whole line, and a fingerprint."""

_LINE = re.compile(
    rb"^(?:0x)?([0-9a-fA-F]{1,16}) (?:0x)?([0-9a-fA-F]{1,16}) ([^\n]{1,%d})" % MAX_NAME_BYTES,
    re.MULTILINE,
)


def read_map(stream: BinaryIO, position: int, fingerprint: int) -> bytes:
    """A table of the entries past `position`; or of all, if the map has been written anew."""
    size = stream.seek(0, io.SEEK_END)
    continues = 0 < position <= size and _fingerprint(stream, position) == fingerprint
    if not continues or size - position > MAX_READ_BYTES:
        continues, position = False, 0
    entries: dict[int, tuple[int, bytes]] = {}
    for lines, end in _whole_lines(stream, position, size):
        position = end
        for start_hex, size_hex, name in _LINE.findall(lines):
            start, length = int(start_hex, 16), int(size_hex, 16)
            if 0 < length <= MAX_FUNCTION_BYTES:
                # To the dictionary's end, which keeps it in the order of writing.
                entries.pop(start, None)
                entries[start] = (length, name)
        for start in list(islice(entries, max(len(entries) - MAX_ENTRIES, 0))):
            del entries[start]
    progress = PROGRESS.pack(continues, position, _fingerprint(stream, position))
    return pack(_survivors(entries), b"", progress)


def _fingerprint(stream: BinaryIO, end: int) -> int:
    length = min(end, _FINGERPRINTED_BYTES)
    stream.seek(0)
    head = stream.read(length)
    stream.seek(end - length)
    return zlib.crc32(head + stream.read(length))


def _whole_lines(stream: BinaryIO, position: int, size: int) -> Iterator[tuple[bytes, int]]:
    """Blocks of lines, each with where it ends. A last line with no end is left for next time."""
    is_mid_line = size - position > MAX_READ_BYTES
    position = stream.seek(max(position, size - MAX_READ_BYTES))
    rest = b""
    while position < size and (block := stream.read(min(_BLOCK_BYTES, size - position))):
        position += len(block)
        if is_mid_line:
            _, newline, block = block.partition(b"\n")
            is_mid_line = not newline
        lines, newline, rest = (rest + block).rpartition(b"\n")
        if newline:
            yield lines, position - len(rest)
        if len(rest) > _MAX_LINE_BYTES:
            rest, is_mid_line = b"", True


def _survivors(entries: dict[int, tuple[int, bytes]]) -> list[Function]:
    """The entries that no later one overlaps, by address."""
    kept: list[Function] = []
    # Those that reach this far, the latest first. Only the latest of them can have been kept.
    reaching: list[tuple[int, int]] = []
    for start, age in sorted(zip(entries, range(0, -len(entries), -1), strict=True)):
        length, name = entries[start]
        while reaching and reaching[0][1] <= start:
            heapq.heappop(reaching)
        if not reaching or age < reaching[0][0]:
            if kept and kept[-1][0] + kept[-1][1] > start:
                kept.pop()
            kept.append((start, length, name.removesuffix(b"\r").replace(b"\0", b"\\x00")))
        heapq.heappush(reaching, (age, start + length))
    return kept
