"""What a binary's own bytes say of a stack: where a thread can begin, and who can call whom.

It shares no code with the agent's unwinder. Addresses are offsets in the file, as in a frame.
"""

import bisect
import contextlib
import ctypes
import functools
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from iced_x86 import Decoder, FlowControl, Mnemonic

from fleetprof.profiles.model import Frame

_ENTRY_BYTES = 64
"""Of `_start`, and in the dynamic linker of `_dl_start_user`, which follows it."""
_CLONE_BYTES = 32
"""From the system call that makes a thread to its first call."""
_DIRECT_CALL = struct.Struct("<Bi")
_CALL_OPCODE = 0xE8
_SEARCH_TABLE = bytes.fromhex("011b033b")
"""The encodings in `.eh_frame_hdr` that every linker uses."""
_JUMPS = (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.CONDITIONAL_BRANCH)
_GOES_ON = (FlowControl.NEXT, FlowControl.CONDITIONAL_BRANCH)


def is_entry(root: Frame) -> bool:
    """Whether a process or a thread begins in this frame."""
    libc, first_call = _root_of_a_thread()
    if os.path.realpath(root.binary) == libc:
        return abs(root.offset - first_call) < _CLONE_BYTES
    binary = _read(root.binary)
    return binary is not None and 0 <= root.offset - binary.entry < _ENTRY_BYTES


def skips_a_frame(callee: Frame, caller: Frame) -> bool:
    """Whether the caller stands at a direct call, from whose target no jump leads to the callee."""
    binary = _read(caller.binary)
    reached = binary and binary.reached_by_call(caller.offset + 1)
    if not binary or not reached:
        return False
    return callee.binary != caller.binary or binary.function_at(callee.offset) not in reached


class _Binary:
    def __init__(self, path: str) -> None:
        self._content = Path(path).read_bytes()
        with open(path, "rb") as stream:
            elf = ELFFile(stream)
            self.entry: int = next(elf.address_offsets(elf["e_entry"]), 0) or -_ENTRY_BYTES
            code = next(each for each in elf.iter_segments("PT_LOAD") if each["p_flags"] & 1)
            self._starts: list[int] = []
            for table in elf.iter_segments("PT_GNU_EH_FRAME"):
                if (data := table.data()).startswith(_SEARCH_TABLE):
                    base = table["p_vaddr"] - code["p_vaddr"] + code["p_offset"]
                    rows = data[12 : 12 + 8 * int.from_bytes(data[8:12], "little")]
                    self._starts = [base + at for at, _ in struct.iter_unpack("<ii", rows)]
        self._starts.append(code["p_offset"] + code["p_filesz"])
        self._exits = functools.cache(self._find_exits)

    def function_at(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset) - 1

    def reached_by_call(self, returns_to: int) -> set[int] | None:
        """The functions that can be running in the next frame. None if any could be."""
        if not _DIRECT_CALL.size <= returns_to <= len(self._content):
            return None
        opcode, distance = _DIRECT_CALL.unpack_from(self._content, returns_to - _DIRECT_CALL.size)
        called = self.function_at(returns_to + distance)
        if opcode != _CALL_OPCODE or self._starts[called] != returns_to + distance:
            return None
        reached, left = set[int](), {called}
        while left:
            reached.add(function := left.pop())
            if (exits := self._exits(function)) is None:
                return None
            left |= exits - reached
        return reached

    def _find_exits(self, function: int) -> set[int] | None:
        if not 0 <= function < len(self._starts) - 1:
            return None
        start, end = self._starts[function : function + 2]
        exits, goes_on = set[int](), False
        for each in Decoder(64, self._content[start:end], ip=start):
            if each.flow_control == FlowControl.INDIRECT_BRANCH:
                return None
            if each.flow_control in _JUMPS:
                exits.add(self.function_at(each.near_branch_target))
            if each.mnemonic != Mnemonic.NOP:
                goes_on = each.flow_control in _GOES_ON
        return exits | {function + 1} if goes_on else exits


@functools.cache
def _read(path: str) -> _Binary | None:
    with contextlib.suppress(OSError, ELFError):
        return _Binary(path) if path.startswith("/") else None
    return None


def place_of(address: int, pid: int) -> tuple[str, int]:
    """The file that a process has at an address, and the offset in it."""
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, _, offset, _, _, *path = line.split(maxsplit=5)
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end:
            return "".join(path), address - start + int(offset, 16)
    return "", address


def own_frames() -> tuple[Frame, ...]:
    """This thread's, by glibc's `backtrace`."""
    addresses = (ctypes.c_void_p * 1024)()
    count = ctypes.CDLL(None).backtrace(addresses, len(addresses))
    places = (place_of((address or 0) - 1, os.getpid()) for address in addresses[:count])
    return tuple(Frame("", binary=path, offset=offset) for path, offset in places)


@functools.cache
def _root_of_a_thread() -> tuple[str, int]:
    """Only debug symbols name `clone3`."""
    with ThreadPoolExecutor(1) as thread:
        root = thread.submit(own_frames).result()[-1]
    return root.binary, root.offset
