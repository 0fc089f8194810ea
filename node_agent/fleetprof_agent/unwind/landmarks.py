"""Code that begins a stack, or moves between stacks, and whose unwind information does not say so.

Distributions strip it, and programs link it statically, so it is known by its instructions. The
rows made here take the place of whatever the binary states.
"""

import re
import struct
from collections.abc import Callable, Iterator
from itertools import islice

from fleetprof_agent.unwind.rows import (
    BEFORE_ENTRY,
    FP_LOST,
    FP_UNCHANGED,
    Kind,
    Span,
    fp_saved_at,
    frame_rule,
    pack_rule,
    step,
)
from fleetprof_agent.worker.elf_file import ElfFile

_CHUNK_BYTES, _OVERLAP_BYTES = 1 << 20, 1 << 10
_MAX_FINDS = 256
_SYMBOL = struct.Struct("<I2xHQQ")
_OUTERMOST = pack_rule(Kind.OUTERMOST)
# The return address has been left behind, just below the stack pointer.
_RETURNING = frame_rule(Kind.SP, 0)


class Landmark:
    def __init__(self, anchor: bytes, before: bytes = b"", after: bytes = b"") -> None:
        """`anchor` is literal, and so is found fast. The others are patterns for what is around."""
        self._anchor = anchor
        self._pattern = re.compile(before + re.escape(anchor) + after, re.DOTALL)

    def matches(self, code: bytes) -> Iterator[re.Match[bytes]]:
        at = -1
        for _ in range(_MAX_FINDS):
            if (at := code.find(self._anchor, at + 1)) < 0:
                return
            found = self._pattern.search(code, max(at - 128, 0), at + _OVERLAP_BYTES // 2)
            if found and found.start() <= at < found.end():
                yield found


def find_landmarks(elf: ElfFile, *wanted: Landmark) -> dict[int, tuple[Landmark, bytes]]:
    """Each one's code, by its address."""

    def finds() -> Iterator[tuple[int, tuple[Landmark, bytes]]]:
        for start, end, offset in elf.code:
            for at in range(0, end - start, _CHUNK_BYTES):
                code = elf.read(offset + at, min(_CHUNK_BYTES + _OVERLAP_BYTES, end - start - at))
                for landmark in wanted:
                    for found in landmark.matches(code):
                        yield start + at + found.start(), (landmark, found[0])

    return dict(islice(finds(), _MAX_FINDS))


_ENDBR = rb"(?:\xf3\x0f\x1e\xfa)?"
# mov $SYS_rt_sigreturn, %rax; syscall
_SIGNAL_RETURN = Landmark(b"\x0f\0\0\0\x0f\x05", before=rb"(?:\x48\xc7\xc0|\xb8)")
# glibc's __start_context: mov %rbx, %rsp; mov (%rsp), %rdi; test %rdi, %rdi; ...; call exit; hlt
_START_CONTEXT = Landmark(
    b"\x48\x89\xdc\x48\x8b\x3c\x24\x48\x85\xff", before=_ENDBR, after=rb".{2,24}?\xe8....\xf4"
)
# The end of Boost's make_fcontext: push %rbp; jmp *%rbx; xor %rdi, %rdi; call _exit; hlt
_FCONTEXT_ENTRY = Landmark(
    b"\x48\x31\xff\xe8", before=rb"\x55?\xff\xe3" + _ENDBR, after=rb"....\xf4"
)
# swapcontext, from the load of rsp, rbx and rbp until the address to go on at has been pushed.
_SWAP_CONTEXT = Landmark(
    b"\xa0\0\0\0\x48\x8b\x9a\x80\0\0\0\x48\x8b\x6a\x78",
    before=rb"\x48\x8b\xa2",
    after=rb".{0,400}?\x48\x8b\x8a\xa8\0\0\0\x51",
)
# jump_fcontext and ontop_fcontext, which save registers, change stacks, and load others.
_JUMP_FCONTEXT = Landmark(
    b"\x0f\xae\x1c\x24\xd9\x7c\x24\x04",
    before=rb"(?:\x49\x89\xd0)?\x48\x8d\x64\x24[\xb8\xc0\xc8]",
    after=rb".{20,80}?\x48\x89\xe0\x48\x89\xfc.{20,160}?\x41\xff\xe0",
)
# lea N(%rsp), %rsp
_MOVES_SP = re.compile(rb"\x48\x8d\x64\x24(.)", re.DOTALL)
_CHANGES_STACK = b"\x48\x89\xe0\x48\x89\xfc"


def _signal_return(address: int, code: bytes) -> Span:
    # A handler returns to its first byte, and so is looked up at the one before.
    return Span(address - 1, len(code) + 1, [step(0, pack_rule(Kind.SIGNAL))])


def _start_context(address: int, code: bytes) -> Span:
    before = pack_rule(Kind.OUTERMOST, BEFORE_ENTRY)
    return Span(address - 1, len(code) + 1, [step(0, before), step(1, _OUTERMOST)])


def _fcontext_entry(address: int, code: bytes) -> Span:
    return Span(address, len(code), [step(0, _OUTERMOST)])


def _swap_context(address: int, code: bytes) -> Span:
    moved, has_fp = 7, 18
    steps = [step(0, frame_rule(Kind.SP, 0, FP_LOST)), step(has_fp - moved, _RETURNING)]
    return Span(address + moved, len(code) - moved, steps)


def _jump_fcontext(address: int, code: bytes) -> Span:
    """Both stacks have the same frame, with rbp next to the return address."""
    changed = code.index(_CHANGES_STACK) + len(_CHANGES_STACK)
    moves = {
        each.end(): int.from_bytes(each[1], signed=True) for each in _MOVES_SP.finditer(code[:-1])
    }
    size, steps = 8, []
    for distance in sorted({0, changed, *moves}):
        size -= moves.get(distance, 0)
        fp = fp_saved_at(16) if distance >= changed else FP_UNCHANGED
        steps.append(step(distance, frame_rule(Kind.SP, size, fp)))
    return Span(address, len(code), steps)


_SPANS: dict[Landmark, Callable[[int, bytes], Span]] = {
    _SIGNAL_RETURN: _signal_return,
    _START_CONTEXT: _start_context,
    _FCONTEXT_ENTRY: _fcontext_entry,
    _SWAP_CONTEXT: _swap_context,
    _JUMP_FCONTEXT: _jump_fcontext,
}


def landmark_spans(elf: ElfFile) -> Iterator[Span]:
    for address, (landmark, code) in find_landmarks(elf, *_SPANS).items():
        yield _SPANS[landmark](address, code)
    yield from islice(_greenlet_entries(elf), _MAX_FINDS)


def _greenlet_entries(elf: ElfFile) -> Iterator[Span]:
    """A greenlet runs on its thread's stack, below frames that have long been overwritten."""
    for table in filter(None, map(elf.of_type, ("SHT_DYNSYM", "SHT_SYMTAB"))):
        if table.sh_link >= len(elf.sections):
            continue
        names = elf.sections[table.sh_link]
        if max(names.sh_size, table.sh_size) > _CHUNK_BYTES:
            continue
        prefix, text = b"_ZN8greenlet12UserGreenlet15inner_bootstrapE", elf.content(names)
        if prefix in text:
            symbols = elf.content(table)[: table.sh_size - table.sh_size % _SYMBOL.size]
            for name, section, address, size in _SYMBOL.iter_unpack(symbols):
                if section and size and text.startswith(prefix, name):
                    yield Span(address, size, [step(0, _OUTERMOST)])
