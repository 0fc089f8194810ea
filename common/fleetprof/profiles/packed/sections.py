"""The file as bytes: a version, a checksum, and sections that are each compressed alone.

After MAGIC come a CRC-32 of all that follows, and the version. A section is a length and one zstd
frame. These numbers have 32 bits and are little-endian. A column holds numbers of 64 bits.
"""

import contextlib
import functools
import json
import struct
import sys
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

import zstandard

from fleetprof.errors import BadInputError
from fleetprof.profiles.header import check_version

MAGIC = b"\x89fleetprof\n"
VERSION = 1
MAX_SECTION_BYTES = 128 << 20

_NUMBER = struct.Struct("<I")
_WIDTH = 8
_LOWEST_FIRST = range(_WIDTH)[:: 1 if sys.byteorder == "little" else -1]

Section = bytes | memoryview


def join_sections(sections: Iterable[Section]) -> bytes:
    body: list[Section] = [_NUMBER.pack(VERSION)]
    for each in sections:
        body += _NUMBER.pack(len(each)), each
    checksum = functools.reduce(lambda so_far, each: zlib.crc32(each, so_far), body, 0)
    return b"".join((MAGIC, _NUMBER.pack(checksum), *body))


def split_sections(content: bytes, source: str) -> list[memoryview]:
    """Every version begins alike, so that a newer file is told from a damaged one."""
    body = memoryview(content)[len(MAGIC) + _NUMBER.size :]
    if not body or not content.startswith(MAGIC + _NUMBER.pack(zlib.crc32(body))):
        raise BadInputError(f"{source} is damaged or cut off: its checksum is wrong.")
    check_version(source, _NUMBER.unpack_from(body)[0], VERSION)
    sections, at = [], _NUMBER.size
    while at < len(body):
        start = at + _NUMBER.size
        at = start + _NUMBER.unpack_from(body, at)[0]
        sections.append(body[start:at])
    return sections


def compressor(level: int) -> Callable[[bytes], bytes]:
    with _zstd_errors():
        return _zstd_errors()(zstandard.ZstdCompressor(level).compress)


def expanded(section: Section, max_bytes: int = MAX_SECTION_BYTES) -> bytes:
    """Raises ValueError."""
    with _zstd_errors():
        if not 0 <= zstandard.frame_content_size(section) <= max_bytes:
            raise ValueError(f"a section is past the limit of {max_bytes:,} bytes")
        return zstandard.decompress(section)


@contextlib.contextmanager
def _zstd_errors() -> Iterator[None]:
    """The library has one exception for all, and a file must not be deleted for lack of memory."""
    try:
        yield
    except zstandard.ZstdError as error:
        if "not enough memory" in str(error):
            raise MemoryError from None
        raise ValueError("its compressed data is corrupt") from None


def as_json(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def pack_columns(columns: Iterable[Iterable[int]]) -> bytes:
    """Of each, the lowest byte of every number, then the next, and so on. Most are all zero."""
    wide = (array("Q", column).tobytes() for column in columns)
    return b"".join(each[byte::_WIDTH] for each in wide for byte in _LOWEST_FIRST)


def unpack_columns(packed: bytes, count: int) -> list[Sequence[int]]:
    length, start, columns = len(packed) // (count * _WIDTH), 0, list[Sequence[int]]()
    zeros = bytes(length)
    for _ in range(count):
        wide = bytearray(length * _WIDTH)
        for byte in _LOWEST_FIRST:
            if (plane := packed[start : (start := start + length)]) != zeros:
                wide[byte::_WIDTH] = plane
        columns.append(array("Q", wide))
    return columns
