"""Proof that a cached result is what this very file would give.

Anyone can put any build ID in a file, and a stripped copy has the same one as the original. So an
entry is only *found* by a key: a hash of the file's size and beginning, where the build ID is. It
is *trusted* by its proof: the ranges that its function read, and a hash of what they held. A file
with the same bytes there gives the same result, and one that differs gets its own. The hash is of
the reads themselves, so changing a file while it is being read gains nothing either.
"""

import hashlib
import io
import os
import struct
from typing import Any

from fleetprof_agent.worker.messages import MAX_PROOF_BYTES

_KEYED_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
_RANGE = struct.Struct("=QQ")
_DIGEST_BYTES = 32


def cache_key_of(fd: int, size: int, arguments: object) -> bytes:
    return hashlib.sha256(
        f"{size} {arguments}".encode() + os.pread(fd, min(size, _KEYED_BYTES), 0)
    ).digest()


class LoggedFile(io.RawIOBase):
    """Remembers what is read. Its size stays as it was when it was opened."""

    def __init__(self, fd: int, size: int) -> None:
        self._fd, self._size, self._position = fd, size, 0
        self._ranges: list[tuple[int, int]] = []
        self._hash = hashlib.sha256()
        self._was_short = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise ValueError("negative position")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        view = memoryview(buffer)[: max(self._size - start, 0)]
        if not view:
            return 0
        length = os.preadv(self._fd, [view], start)
        self._was_short |= length < len(view)
        self._hash.update(view[:length])
        self._position += length
        if self._ranges and self._ranges[-1][1] == start:
            start = self._ranges.pop()[0]
        self._ranges.append((start, self._position))
        return length

    def proof(self) -> bytes:
        """Empty if these reads would prove nothing, or are too many to keep."""
        if self._was_short or _DIGEST_BYTES + len(self._ranges) * _RANGE.size > MAX_PROOF_BYTES:
            return b""
        return self._hash.digest() + b"".join(_RANGE.pack(*each) for each in self._ranges)


def matches(fd: int, size: int, proof: bytes) -> bool:
    digest, ranges = proof[:_DIGEST_BYTES], proof[_DIGEST_BYTES:]
    if len(ranges) % _RANGE.size:
        return False
    found = hashlib.sha256()
    for start, end in _RANGE.iter_unpack(ranges):
        if end > size:
            return False
        for position in range(start, end, _CHUNK_BYTES):
            found.update(os.pread(fd, min(_CHUNK_BYTES, end - position), position))
    return found.digest() == digest
