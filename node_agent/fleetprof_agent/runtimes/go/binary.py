"""Names and unwind rows for Go code, from the table that its runtime keeps for tracebacks.

Go keeps frame pointers, but a walk by them skips the caller of every function that has no frame.
"""

from collections.abc import Iterator

from fleetprof_agent.process.symbol_table import Function
from fleetprof_agent.runtimes.go.pclntab import GoFunction, read_table
from fleetprof_agent.unwind.leb128 import unsigned
from fleetprof_agent.unwind.rows import Kind, Span, fp_saved_at, pack_rule, step
from fleetprof_agent.worker.elf_file import ElfFile

_TOP_FRAME, _WRITES_SP = 1, 2
_FP_SLOT = fp_saved_at(16)
_SWITCH = pack_rule(Kind.SWITCH, 16, _FP_SLOT)
# These leave a goroutine for the scheduler's stack, which begins with them.
_LEAVING = (b"runtime.mcall", b"runtime.morestack")
# Go's own tracebacks end here, but the signal's frame leads on to what was interrupted.
_SIGNAL_HANDLER = b"runtime.sigtramp"


def functions(elf: ElfFile) -> list[Function]:
    _, listed = read_table(elf)
    return [
        (each.address - start + offset, each.length, each.name)
        for start, end, offset in elf.code
        for each in listed
        if each.name and start <= each.address <= end - each.length
    ]


def unwind_spans(elf: ElfFile) -> Iterator[Span]:
    data, listed = read_table(elf)
    for function in listed:
        if function.stack_sizes:
            try:
                sizes, length = _stack_sizes(data, function)
            except (IndexError, ValueError):
                continue
            if sizes:
                yield Span(function.address, length, _steps(function, sizes))


def _stack_sizes(data: bytes, function: GoFunction) -> tuple[dict[int, int], int]:
    """By distance, and the length of the code that they cover."""
    sizes: dict[int, int] = {}
    at, size, distance = function.stack_sizes, -1, 0
    while distance < function.length and (data[at] or not sizes):
        change, at = unsigned(data, at)
        advance, at = unsigned(data, at)
        if not advance:
            break
        size += ~(change >> 1) if change & 1 else change >> 1
        sizes[distance] = size
        distance += advance
    return sizes, min(distance, function.length)


def _steps(function: GoFunction, sizes: dict[int, int]) -> list[int]:
    is_top = function.flags & _TOP_FRAME and function.name != _SIGNAL_HANDLER
    if is_top or function.name in _LEAVING:
        return [step(0, pack_rule(Kind.OUTERMOST))]
    writes_sp = bool(function.flags & _WRITES_SP)
    if writes_sp and not any(sizes.values()):
        # Before Go 1.21 it has no frame, and leaves the frame pointer at its caller's.
        is_known = function.name == b"runtime.systemstack"
        return [step(0, _SWITCH if is_known else pack_rule(Kind.UNSUPPORTED))]
    return [step(distance, _rule(size, writes_sp)) for distance, size in sizes.items()]


def _rule(size: int, writes_sp: bool) -> int:
    if not size:
        return pack_rule(Kind.SP, 8)
    return _SWITCH if writes_sp else pack_rule(Kind.SP, size + 8, _FP_SLOT)
