"""Makes a binary's unwind table from all that it says about its frames. Runs only in the worker."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import BinaryIO

from fleetprof_agent.unwind.frame_sections import debug_frame_spans, eh_frame_spans
from fleetprof_agent.unwind.inference import inferred_spans
from fleetprof_agent.unwind.job import HEADER
from fleetprof_agent.unwind.marks import Mark, mark_of
from fleetprof_agent.unwind.rows import ROW, Span
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.jobs import UnusableError

MAX_ROWS = 3 << 20
MAX_INFERRED_BYTES = 1 << 20
_SMALL_GAP_BYTES = 1 << 16
_LONGEST_PADDING = 15
_MAX_CODE_SECTIONS = 64
_SHF_EXECINSTR = 4
_MAX_OFFSET = 0xFFFFFFFF

MoreSpans = Callable[[ElfFile], Iterable[Span]]
"""Reads what a language's runtime keeps for unwinding its own code."""


def build(stream: BinaryIO, of_runtimes: MoreSpans = lambda _elf: ()) -> bytes:
    """The rows, as the kernel reads them. Empty for a binary that says nothing."""
    elf = ElfFile(stream)
    if elf.header.e_machine != "EM_X86_64" or not elf.is_64_bit:
        raise UnusableError("it is not for x86-64")
    own = list(of_runtimes(elf))
    # Where a runtime has a table of its own, .debug_frame says less than that does.
    stated = _in_order([*own, *eh_frame_spans(elf), *(() if own else debug_frame_spans(elf))])
    inferred = inferred_spans({} if own else gaps(elf, stated), elf.header.e_entry)
    return rows_of(elf, _in_order([*stated, *inferred]))


def job_result(stream: BinaryIO, of_runtimes: MoreSpans) -> bytes:
    """What job.py unpacks."""
    stream.seek(0)
    if stream.read(4) != b"\x7fELF":
        return HEADER.pack(*Mark())
    # The kernel's search needs a row at offset zero, and a row of zeros says nothing.
    return HEADER.pack(*mark_of(stream)) + bytes(ROW.size) + build(stream, of_runtimes)


def gaps(elf: ElfFile, spans: list[Span]) -> dict[int, bytes]:
    """The code that no span covers, by address. Where there is very much, it is generated code
    with conventions of its own, as in V8, and better left to its frame pointers.
    """
    code = [
        (section.sh_addr, section.sh_addr + section.sh_size)
        for section in elf.sections
        if section.sh_flags & _SHF_EXECINSTR
    ] or [(start, end) for start, end, _ in elf.code]
    ends = [span.address + span.length for span in spans]
    found = []
    for start, end in sorted(code)[:_MAX_CODE_SECTIONS]:
        position = start
        for index in range(bisect_right(ends, start), len(spans) + 1):
            stop = min(spans[index].address, end) if index < len(spans) else end
            if stop - position > _LONGEST_PADDING:
                found.append((position, stop - position))
            if stop == end:
                break
            position = ends[index]
    if sum(length for _, length in found) > MAX_INFERRED_BYTES:
        found = [gap for gap in found if gap[1] <= _SMALL_GAP_BYTES]
    if sum(length for _, length in found) > MAX_INFERRED_BYTES:
        return {}
    return {address: elf.read_at(address, length) for address, length in found}


def _in_order(spans: Iterable[Span]) -> list[Span]:
    """Of two that overlap, the one that starts first stays."""
    kept, end = [], 0
    for span in sorted(spans, key=attrgetter("address")):
        if span.address >= end:
            kept.append(span)
            end = span.address + span.length
    return kept


def rows_of(elf: ElfFile, spans: list[Span]) -> bytes:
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
