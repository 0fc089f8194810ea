"""A process's mappings, cut into the pages that the kernel's trie holds. Pure."""

import struct
from collections.abc import Iterator, Sequence
from ctypes import sizeof
from typing import NamedTuple

from fleetprof_agent.bpfload.layout import layout_of, shared

_ADDRESS_BITS = 64
_PROCESS_BITS = 8 * (shared.page_key.address.offset - shared.page_key.pid.offset)
_KEY, _MAPPING = layout_of(shared.page_key), layout_of(shared.mapping)
_UNUSED = _MAPPING.pack((1 << 63) - 1, 0, 0, 0)

PAGE_BYTES = sizeof(shared.mapping_page)


class ProcessKey(NamedTuple):
    pid: int
    start_ns: int
    exec_count: int


class Span(NamedTuple):
    """The fields of struct mapping."""

    start: int
    length: int
    base: int
    file: int


def pages_of(process: ProcessKey, announced_ns: int, spans: Sequence[Span]) -> dict[bytes, bytes]:
    """Keys and values. `spans` is sorted, and none overlaps another."""
    pages = {}
    for prefix, bits, inside in _parts(0, 0, spans):
        key = _KEY.pack(
            _PROCESS_BITS + bits, *process, int.from_bytes(prefix.to_bytes(8), "little")
        )
        packed = b"".join(_MAPPING.pack(*span) for span in inside)
        unused = _UNUSED * (shared.PAGE_MAPPINGS - len(inside))
        pages[key] = struct.pack("Q", announced_ns) + packed + unused
    return pages


def _parts(prefix: int, bits: int, spans: Sequence[Span]) -> Iterator[tuple[int, int, list[Span]]]:
    """Halves the address space until each part fits a page. A span may lie in several.

    The whole always has a page, so that the kernel can tell an unknown address from an unknown
    process. It comes last: until then a process that has grown is served by its earlier page.
    """
    if len(spans) <= shared.PAGE_MAPPINGS:
        if spans or not bits:
            yield prefix, bits, list(spans)
        return
    middle = prefix | 1 << (_ADDRESS_BITS - bits - 1)
    yield from _parts(prefix, bits + 1, [span for span in spans if span.start < middle])
    yield from _parts(middle, bits + 1, [s for s in spans if s.start + s.length > middle])
    if not bits:
        yield 0, 0, []
