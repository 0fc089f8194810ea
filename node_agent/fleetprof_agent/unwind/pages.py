"""A process's mappings, cut into the pages that the kernel's trie holds. Pure."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fleetprof_agent.bpfload.layout import layout_of, shared
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey

_ADDRESS_BITS = 64
_PROCESS_BITS = 8 * (shared.page_key.address.offset - shared.page_key.pid.offset)
_KEY, _MAPPING = layout_of(shared.page_key), layout_of(shared.mapping)
_UNUSED = _MAPPING.pack((1 << 63) - 1, 0, 0, 0)


class PageEntry(NamedTuple):
    """The fields of struct mapping."""

    start: int
    length: int
    base: int
    file: int


def entries_of(image: ProcessImage, files: Sequence[int]) -> list[PageEntry]:
    """`files` has the key of each of the image's mappings."""
    return [
        PageEntry(start, end - start, (start - offset) % (1 << 64), file)
        for (start, end, offset, _), file in zip(image.mappings, files, strict=True)
        if not end >> 63  # The vsyscall page, in which no instruction ever runs.
    ]


def pages_of(
    process: ProcessKey, announced_ns: int, entries: Sequence[PageEntry]
) -> dict[bytes, bytes]:
    """Keys and values. `entries` is sorted, and none overlaps another."""
    pages = {}
    for prefix, bits, inside in _parts(0, 0, entries):
        key = _KEY.pack(
            _PROCESS_BITS + bits, *process[:3], int.from_bytes(prefix.to_bytes(8), "little")
        )
        packed = b"".join(_MAPPING.pack(*entry) for entry in inside)
        unused = _UNUSED * (shared.PAGE_MAPPINGS - len(inside))
        pages[key] = struct.pack("Q", announced_ns) + packed + unused
    return pages


def _parts(
    prefix: int, bits: int, entries: Sequence[PageEntry]
) -> Iterator[tuple[int, int, list[PageEntry]]]:
    """Halves the address space until each part fits a page. An entry may lie in several.

    The whole always has a page, so that the kernel can tell an unknown address from an unknown
    process. It comes last: until then a process that has grown is served by its earlier page.
    """
    if len(entries) <= shared.PAGE_MAPPINGS:
        if entries or not bits:
            yield prefix, bits, list(entries)
        return
    middle = prefix | 1 << (_ADDRESS_BITS - bits - 1)
    yield from _parts(prefix, bits + 1, [entry for entry in entries if entry.start < middle])
    yield from _parts(middle, bits + 1, [s for s in entries if s.start + s.length > middle])
    if not bits:
        yield 0, 0, []
