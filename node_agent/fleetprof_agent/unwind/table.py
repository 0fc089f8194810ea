"""Makes a binary's unwind table from all that it says about its frames. Runs only in the worker."""

from array import array
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import BinaryIO

from fleetprof_agent.elf_file import ElfFile
from fleetprof_agent.preparation.products import UnusableError
from fleetprof_agent.unwind.frame_sections import debug_frame_spans, eh_frame_spans
from fleetprof_agent.unwind.go_frames import go_spans
from fleetprof_agent.unwind.rows import ROW, Span

MAX_ROWS = 3 << 20
_MAX_OFFSET = 0xFFFFFFFF


def build(stream: BinaryIO) -> bytes:
    """The rows, as the kernel reads them. Empty for a binary that says nothing."""
    elf = ElfFile(stream)
    if elf.header.e_machine != "EM_X86_64" or not elf.is_64_bit:
        raise UnusableError("it is not for x86-64")
    go = list(go_spans(elf))
    # A Go program's .debug_frame says less than its own table does.
    stated = _in_order([*go, *eh_frame_spans(elf), *(() if go else debug_frame_spans(elf))])
    return _rows(elf, stated)


def _in_order(spans: Iterable[Span]) -> list[Span]:
    """Of two that overlap, the one that starts first stays."""
    kept, end = [], 0
    for span in sorted(spans, key=attrgetter("address")):
        if span.address >= end:
            kept.append(span)
            end = span.address + span.length
    return kept


def _rows(elf: ElfFile, spans: list[Span]) -> bytes:
    rows, end = array("Q"), 0
    for offset, (_, length, steps) in _placed(elf, spans):
        if offset < end or offset + length > _MAX_OFFSET:
            continue
        if offset == end and rows:
            rows.pop()
        end = offset + length
        is_repeat = bool(rows) and rows[-1] >> 32 == steps[0] >> 32
        rows.extend([each + offset for each in steps[is_repeat:]])
        rows.append(end)
        if len(rows) > MAX_ROWS:
            raise UnusableError(f"its unwind table is larger than {MAX_ROWS * ROW.size >> 20} MB")
    return rows.tobytes()


def _placed(elf: ElfFile, spans: list[Span]) -> Iterator[tuple[int, Span]]:
    for start, end, offset in sorted(elf.code, key=lambda segment: segment[2]):
        for span in spans:
            if start <= span.address <= end - span.length:
                yield span.address - start + offset, span
