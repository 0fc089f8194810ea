"""Where in a binary threads and fibers begin, for walks by frame pointer. Runs only in the worker.

Such a walk can't get through a C library that keeps no frame pointers. It is whole all the same if
it has come to the library's own call of `main`, or of a thread's function. Distributions strip
these functions, and a program may use their names for its own, so they are known by their code.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from fleetprof_agent.process.entry_ranges import MAX_RANGES, RANGE
from fleetprof_agent.unwind.frame_sections import eh_frame_ranges
from fleetprof_agent.unwind.landmarks import Landmark, find_landmarks, landmark_spans
from fleetprof_agent.unwind.rows import Kind, pack_rule
from fleetprof_agent.unwind.table import MoreSpans
from fleetprof_agent.worker.elf_file import ElfFile, is_elf

_START_BYTES = 64
# _start, up to its first call that is followed by hlt, or its only one.
_START = re.compile(rb".*?(\xff\x15|\xe8)....\xf4|\x48\x89\xe7\xe8....", re.DOTALL)
# That of a program with no C library: it clears the frame pointer, as the ABI asks, and calls.
_BARE_START = re.compile(rb".{0,16}?\x31\xed.{0,32}?\xe8....", re.DOTALL)
# glibc notes where to jump if the thread is cancelled, before it calls the thread's function or
# `main`: mov %rax, %fs:0x300. The other functions that do so call nothing.
_NOTES_CANCELLATION = Landmark(b"\x25\0\x03\0\0", before=rb"\x64[\x48\x4c]\x89.")
# Each of these ends with the call that begins a thread.
_CALLS = (
    # glibc's clone and clone3: xor %ebp, %ebp in the child.
    Landmark(b"\x74\x01\xc3\x31\xed", before=rb"\x0f\x05.{4,10}", after=rb".{0,12}?\xff[\xd0\xd2]"),
    # The same on aarch64: mov x29, #0; mov x0, ...; blr x10.
    Landmark(b"\x1d\0\x80\xd2\xe0\x03", after=rb".\xaa\x40\x01\x3f\xd6"),
)
_CALLS_OF_MUSL = (
    # It finds the environment behind the arguments, runs constructors, and calls exit(main(...)).
    Landmark(
        b"\x89\xc7\xe8",
        before=rb"[\x48-\x4f]\x8d..\x08.{0,24}?\xe8.{10,16}?\x41?\xff[\xd0-\xd7]",
    ),
    # It restores the signal mask, and calls pthread_exit(function(argument)).
    Landmark(b"\x48\x89\xc7\xe8", before=rb"\x0f\x05[\x48\x49]\x8b.\x08\x41?\xff[\x10-\x17]"),
)


def job_result(stream: BinaryIO, of_runtimes: MoreSpans) -> bytes:
    """What process/entry_ranges.py unpacks."""
    if not is_elf(stream):
        return b""
    elf = ElfFile(stream)
    return b"".join(
        RANGE.pack(address - start + offset, length)
        for address, length in islice(_entries(elf, of_runtimes), MAX_RANGES)
        for start, end, offset in elf.code[:4]
        if start <= address <= end - length
    )


def _entries(elf: ElfFile, of_runtimes: MoreSpans) -> Iterator[tuple[int, int]]:
    """Each one's address and length."""
    for span in (*of_runtimes(elf), *landmark_spans(elf)):
        if span.steps[-1] >> 32 == pack_rule(Kind.OUTERMOST):
            yield span.address, span.length
    if elf.header.e_machine != "EM_X86_64":
        yield elf.header.e_entry, _START_BYTES
    else:
        start = elf.read_at(elf.header.e_entry, _START_BYTES)
        is_program = elf.header.e_type == "ET_EXEC"
        if found := _START.match(start) or (is_program and _BARE_START.match(start)):
            yield elf.header.e_entry, found.end()
    # What needs another library's versioned symbols has no musl in it.
    of_musl = () if elf.of_type("SHT_GNU_verneed") else _CALLS_OF_MUSL
    finds = find_landmarks(elf, _NOTES_CANCELLATION, *_CALLS, *of_musl)
    notes = [at for at, (landmark, _) in finds.items() if landmark is _NOTES_CANCELLATION]
    for address, (landmark, code) in finds.items():
        if landmark is not _NOTES_CANCELLATION:
            yield address, len(code)
    for address, length in eh_frame_ranges(elf) if notes else ():
        if any(address <= each < address + length for each in notes):
            yield address, length
