"""A symbol table as one block of bytes, searched in place.

After the header come the build ID, each function's start, each one's size, the names, compressed in
small groups, and metadata for the reader: about 25 bytes a function. The bytes come from a worker
that has read an untrusted file, so nothing here relies on them being sound.
"""

import struct
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

MAX_NAME_BYTES = 2048
MAX_BUILD_ID_BYTES = 64
MAX_FUNCTION_BYTES = 0xFFFFFFFF

_HEADER = struct.Struct(f"=IHH{MAX_BUILD_ID_BYTES}s")
_GROUP = 32
# How many functions back to look for one that encloses those in between.
_NESTING = 4

Function = tuple[int, int, bytes]
"""Start, size and name. The name is empty for one that only its unwind entry tells of."""


def pack(functions: Sequence[Function], build_id: bytes, metadata: bytes = b"") -> bytes:
    """`functions` is sorted by start."""
    groups = list(_name_groups(functions))
    return b"".join(
        [
            _HEADER.pack(len(functions), len(build_id), len(metadata), build_id),
            array("Q", (start for start, _, _ in functions)).tobytes(),
            array("I", (size for _, size, _ in functions)).tobytes(),
            array("I", accumulate(map(len, groups), initial=0)).tobytes(),
            *groups,
            metadata,
        ]
    )


def _name_groups(functions: Sequence[Function]) -> Iterator[bytes]:
    for first in range(0, len(functions), _GROUP):
        names = (name[:MAX_NAME_BYTES] for _, _, name in functions[first : first + _GROUP])
        yield zlib.compress(b"\0".join(names), 1)


def text(raw: bytes) -> str:
    """Bytes that aren't UTF-8 become `\\xNN`, so that every name is valid text from here on."""
    return raw.decode("utf-8", "backslashreplace")


class SymbolTable:
    def __init__(self, packed: bytes) -> None:
        """Raises ValueError if `packed` is not laid out as a table."""
        if len(packed) < _HEADER.size:
            raise ValueError("the table has no header")
        count, build_id_size, metadata_size, build_id = _HEADER.unpack_from(packed)
        sizes_at = _HEADER.size + 8 * count
        bounds_at = sizes_at + 4 * count
        names_at = bounds_at + 4 * (-(-count // _GROUP) + 1)
        if names_at + metadata_size > len(packed):
            raise ValueError("the table is cut off")
        view = memoryview(packed)
        self.packed = packed
        self.build_id: str = build_id[:build_id_size].hex()
        self.metadata = packed[len(packed) - metadata_size :]
        self._starts = view[_HEADER.size : sizes_at].cast("Q")
        self._sizes = view[sizes_at:bounds_at].cast("I")
        self._bounds = view[bounds_at:names_at].cast("I")
        self._names = view[names_at:]

    def __len__(self) -> int:
        return len(self._starts)

    def find(self, position: int) -> tuple[str, int] | None:
        """The name and start of the function that contains `position`, if a named one does."""
        index = self._index(position)
        name = "" if index is None else self._name(index)
        return (name, self._starts[index]) if name and index is not None else None

    def span(self, position: int) -> tuple[int, int] | None:
        """Where that function starts and ends, whether it has a name or not."""
        index = self._index(position)
        if index is None:
            return None
        return self._starts[index], self._starts[index] + self._sizes[index]

    def overlaps(self, start: int, end: int) -> bool:
        """For a table in which no function encloses another."""
        last = bisect_right(self._starts, end - 1) - 1
        return last >= 0 and self._starts[last] + self._sizes[last] > start

    def _index(self, position: int) -> int | None:
        after = bisect_right(self._starts, position)
        for index in range(after - 1, max(after - 1 - _NESTING, -1), -1):
            if 0 <= position - self._starts[index] < self._sizes[index]:
                return index
        return None

    def _name(self, index: int) -> str:
        group, place = divmod(index, _GROUP)
        compressed = self._names[self._bounds[group] : self._bounds[group + 1]]
        try:
            names = zlib.decompressobj().decompress(compressed, _GROUP * (MAX_NAME_BYTES + 1))
            return text(names.split(b"\0", _GROUP)[place][:MAX_NAME_BYTES])
        except (zlib.error, IndexError):
            return ""
