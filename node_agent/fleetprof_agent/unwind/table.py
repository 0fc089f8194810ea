"""Makes a binary's unwind table from all that it says about its frames. Runs only in the worker."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import attrgetter
from typing import BinaryIO

from fleetprof_agent.unwind.frame_sections import debug_frame_spans, eh_frame_spans
from fleetprof_agent.unwind.inference import inferred_spans
from fleetprof_agent.unwind.job import HEADER
from fleetprof_agent.unwind.landmarks import landmark_spans
from fleetprof_agent.unwind.marks import Mark, mark_of
from fleetprof_agent.unwind.rows import (
    ROW,
    Kind,
    Span,
    frame_rule,
    is_without_frame,
    pack_rule,
    step,
)
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.jobs import UnusableError

MAX_ROWS = 3 << 20
MAX_INFERRED_BYTES = 1 << 20
_SMALL_GAP_BYTES = 1 << 16
_LONGEST_PADDING = 15
_MAX_CODE_SECTIONS = 64
# push %rbp; mov %rsp, %rbp
_PROLOGUES = (b"\x55\x48\x89\xe5", b"\x55\x48\x8b\xec")
_MOST_BYTES_PER_PROLOGUE = 2048
_MOST_BYTES_SEARCHED = 4 << 20
_RETURNS = (b"\xc3", b"\xf3\xc3")
_MAX_SUSPECTS = 1024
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
    to_infer, too_large = ({}, []) if own else gaps(elf, stated)
    inferred = inferred_spans(to_infer, elf.header.e_entry)
    spans = _in_order([*stated, *inferred, *_chained(elf, too_large)])
    return rows_of(elf, spans, [*_last_returns(elf, stated), *landmark_spans(elf)])


def job_result(stream: BinaryIO, of_runtimes: MoreSpans) -> bytes:
    """What job.py unpacks."""
    stream.seek(0)
    if stream.read(4) != b"\x7fELF":
        return HEADER.pack(*Mark())
    # The kernel's search needs a row at offset zero, and a row of zeros says nothing.
    return HEADER.pack(*mark_of(stream)) + bytes(ROW.size) + build(stream, of_runtimes)


def gaps(elf: ElfFile, spans: list[Span]) -> tuple[dict[int, bytes], list[tuple[int, int]]]:
    """The code that no span covers, by address, and the address and length of what is too much to
    read. That is mostly generated code with conventions of its own, as in V8.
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
            # A whole section, such as .fini, may be shorter than padding.
            if stop - position > _LONGEST_PADDING or (position == start < stop == end):
                found.append((position, stop - position))
            if stop == end:
                break
            position = ends[index]
    large = []
    if sum(length for _, length in found) > MAX_INFERRED_BYTES:
        large = [gap for gap in found if gap[1] > _SMALL_GAP_BYTES]
        found = [gap for gap in found if gap[1] <= _SMALL_GAP_BYTES]
    if sum(length for _, length in found) > MAX_INFERRED_BYTES:
        found = []
    return {address: elf.read_at(address, length) for address, length in found}, large


def _last_returns(elf: ElfFile, spans: list[Span]) -> Iterator[Span]:
    """Assembly may have the last rule of its epilogue wrong, as OpenSSL's X25519 does."""
    suspects = (
        (address + _offset(steps[-1]), left)
        for address, length, steps in spans
        if (left := length - (steps[-1] & _MAX_OFFSET)) <= 2
        and not is_without_frame(steps[-1] >> 32)
    )
    for address, length in islice(suspects, _MAX_SUSPECTS):
        if elf.read_at(address, length) in _RETURNS:
            yield Span(address, length, [step(0, frame_rule(Kind.SP, 8))])


def _chained(elf: ElfFile, large_gaps: list[tuple[int, int]]) -> Iterator[Span]:
    for address, length in large_gaps:
        code = elf.read_at(address, min(length, _MOST_BYTES_SEARCHED))
        if sum(map(code.count, _PROLOGUES)) * _MOST_BYTES_PER_PROLOGUE > len(code):
            yield Span(address, length, [step(0, pack_rule(Kind.CHAINED))])


def _in_order(spans: Iterable[Span]) -> list[Span]:
    """Of two that overlap, the one that starts first stays."""
    kept, end = [], 0
    for span in sorted(spans, key=attrgetter("address")):
        if span.address >= end:
            kept.append(span)
            end = span.address + span.length
    return kept


def rows_of(elf: ElfFile, spans: list[Span], overriding: Iterable[Span] = ()) -> bytes:
    rows, end = array("Q"), 0
    for offset, (_, length, steps) in _placed(elf, spans):
        if offset < end or offset + length > _MAX_OFFSET:
            continue
        if offset == end and rows:
            rows.pop()
        end = offset + length
        is_repeat = bool(rows) and rows[-1] >> 32 == steps[0] >> 32
        if len(steps) > 1:
            rows.fromlist([each + offset for each in steps[is_repeat:]])
        elif not is_repeat:
            rows.append(steps[0] + offset)
        rows.append(end)
        if len(rows) > MAX_ROWS:
            raise UnusableError(f"its unwind table is larger than {MAX_ROWS * ROW.size >> 20} MB")
    for offset, span in _placed(elf, list(overriding)):
        if offset + span.length <= _MAX_OFFSET:
            _override(rows, offset, span)
    return rows.tobytes()


def _override(rows: "array[int]", offset: int, span: Span) -> None:
    end = offset + span.length
    first, after = bisect_left(rows, offset, key=_offset), bisect_right(rows, end, key=_offset)
    following = step(end, rows[after - 1] >> 32 if after else Kind.NONE)
    rows[first:after] = array("Q", [*(each + offset for each in span.steps), following])


def _offset(row: int) -> int:
    return row & _MAX_OFFSET


def _placed(elf: ElfFile, spans: list[Span]) -> Iterator[tuple[int, Span]]:
    for start, end, offset in sorted(elf.code, key=lambda segment: segment[2]):
        for span in spans:
            if start <= span.address <= end - span.length:
                yield span.address - start + offset, span
