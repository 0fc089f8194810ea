"""What a binary's table says besides names: how to find its debug file, and what went wrong."""

import struct
from typing import NamedTuple

MAX_SEGMENTS = 16
MAX_LINK_BYTES = 255
_MAX_PROBLEM_BYTES = 255

_HEADER = struct.Struct("=IBB")
_SEGMENT = struct.Struct("=QQQ")

Segment = tuple[int, int, int]
"""Of code: its first address, the address past it, and its offset in the file."""


class Metadata(NamedTuple):
    code: tuple[Segment, ...] = ()
    link: bytes = b""
    """The file name in .gnu_debuglink."""
    link_checksum: int = 0
    problem: str = ""
    """Why functions are missing, where the file is at fault. A stripped file is not."""

    def pack(self) -> bytes:
        code = b"".join(_SEGMENT.pack(*each) for each in self.code if each[1] < 1 << 64)
        link, problem = self.link[:MAX_LINK_BYTES], self.problem.encode()[:_MAX_PROBLEM_BYTES]
        return _HEADER.pack(self.link_checksum, len(link), len(problem)) + link + problem + code


def unpack_metadata(packed: bytes) -> Metadata:
    """The bytes come from the worker, and may be anything."""
    if len(packed) < _HEADER.size:
        return Metadata()
    checksum, link_size, problem_size = _HEADER.unpack_from(packed)
    rest = packed[_HEADER.size :]
    link, problem = rest[:link_size], rest[link_size : link_size + problem_size]
    segments = rest[link_size + problem_size :][: MAX_SEGMENTS * _SEGMENT.size]
    code = _SEGMENT.iter_unpack(segments[: len(segments) - len(segments) % _SEGMENT.size])
    is_name = b"/" not in link and b"\0" not in link and link not in (b".", b"..")
    return Metadata(
        tuple(code), link if is_name else b"", checksum, problem.decode(errors="replace")
    )
