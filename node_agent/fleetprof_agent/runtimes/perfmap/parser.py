"""Reads what a JIT compiler has added to its perf map. Runs only in the worker.

A line is `START SIZE NAME`, with the numbers in hex. Runtimes reuse memory and never say that code
has gone, so an entry lasts until a later one overlaps it.
"""

import heapq
import io
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from fleetprof.profiles.map_names import MAX_NAME_BYTES
from fleetprof_agent.process.symbol_table import MAX_FUNCTION_BYTES
from fleetprof_agent.runtimes.perfmap.entries import NEVER, Line, Progress, pack_entries

MAX_READ_BYTES = 128 << 20
MAX_ENTRIES = 400_000
_MAX_LINE_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 20
_FINGERPRINTED_BYTES = 4096

_LINE = re.compile(
    rb"^(?:0x)?([0-9a-fA-F]{1,16}) (?:0x)?([0-9a-fA-F]{1,16}) ([^\n]{1,%d}).*" % MAX_NAME_BYTES,
    re.MULTILINE,
)


def read_map(stream: BinaryIO, seen: int, fingerprint: int, start: int, horizon: int) -> bytes:
    """The entries past `start`; or all, if the `seen` bytes no longer have that fingerprint.

    A reading that starts over leaves out the code that had gone by the position `horizon`.
    """
    size = stream.seek(0, io.SEEK_END)
    is_anew = seen > 0 and (seen > size or _fingerprint(stream, seen) != fingerprint)
    if is_anew:
        start = horizon = 0
    has_gaps = size - start > MAX_READ_BYTES
    position, lines = start, list[Line]()
    for block, position in _whole_lines(stream, start, size):
        lines += _lines_in(block, position - len(block))
        # Until it is full, so that what is done again and again here stays in proportion.
        if len(lines) > MAX_ENTRIES + MAX_ENTRIES // 4:
            lines, has_gaps = _latest(lines), True
    if len(lines) > MAX_ENTRIES:
        lines, has_gaps = _latest(lines), True
    # An entry that is left out may have put an end to one of an earlier reading.
    continues = 0 < start == seen and not has_gaps
    kept = sorted(lines) if continues else _lasting(lines, horizon)
    whole_from = NEVER if has_gaps else horizon if len(kept) < len(lines) else 0
    progress = Progress(is_anew, continues, _fingerprint(stream, position), position, whole_from)
    return pack_entries(kept, progress)


def _lines_in(block: bytes, shift: int) -> Iterator[Line]:
    for found in _LINE.finditer(block):
        start, size, name = found.groups()
        if 0 < (length := int(size, 16)) <= MAX_FUNCTION_BYTES:
            name = name.removesuffix(b"\r").replace(b"\0", b"\\x00")
            yield int(start, 16), length, name, shift + found.end()


def _latest(lines: list[Line]) -> list[Line]:
    """Code that has gone makes room first. They stay in the order of writing."""
    return sorted(_lasting(lines, NEVER), key=lambda line: line[3])[-MAX_ENTRIES:]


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


def _lasting(lines: list[Line], horizon: int) -> list[Line]:
    """By address, without those that a later one had overlapped by the position `horizon`."""
    kept: list[Line] = []
    # The ends of those that reach this far, the latest first. Only that one can have been kept.
    reaching: list[tuple[int, int]] = []
    for line in sorted(each for each in lines if each[3] <= horizon):
        start, size, _, position = line
        while reaching and reaching[0][1] <= start:
            heapq.heappop(reaching)
        if not reaching or -position < reaching[0][0]:
            if kept and kept[-1][0] + kept[-1][1] > start:
                kept.pop()
            kept.append(line)
        heapq.heappush(reaching, (-position, start + size))
    return sorted([*kept, *(each for each in lines if each[3] > horizon)])
