"""A workload whose stacks have a chosen depth and variety: `python spinner.py FRAMES BITS`.

A node has no compiler, and a Python process costs more to sample, so it becomes a program of a few
instructions. They recurse to the depth, calling from one of two places as each bit of a counter
says, and spin at the leaf: 2**BITS distinct stacks of FRAMES frames. It prints a line when ready.
"""

import ctypes
import os
import signal
import struct
import sys

# Each takes the levels to descend, a mask for the counter, and the turns to spin. Neither returns.
CODE = {
    "x86_64": (
        "31ed"  # xor ebp,ebp
        "49ffc0"  # again: inc r8
        "4d89c1"  # mov r9,r8
        "4921f1"  # and r9,rsi
        "89f8"  # mov eax,edi
        "e802000000"  # call descend
        "ebee"  # jmp again
        "55"  # descend: push rbp
        "4889e5"  # mov rbp,rsp
        "ffc8"  # dec eax
        "7413"  # je leaf
        "49d1e9"  # shr r9,1
        "7207"  # jb right
        "e8eeffffff"  # call descend
        "eb0b"  # jmp done
        "e8e7ffffff"  # right: call descend
        "eb04"  # jmp done
        "89d1"  # leaf: mov ecx,edx
        "e2fe"  # spin: loop spin
        "5d"  # done: pop rbp
        "c3"  # ret
    ),
    "aarch64": (
        "fd031faa"  # mov x29, xzr
        "63040091"  # again: add x3, x3, #0x1
        "6400018a"  # and x4, x3, x1
        "e50300aa"  # mov x5, x0
        "02000094"  # bl descend
        "fcffff17"  # b again
        "fd7bbfa9"  # descend: stp x29, x30, [sp, #-16]!
        "fd030091"  # mov x29, sp
        "a50400f1"  # subs x5, x5, #0x1
        "e0000054"  # b.eq leaf
        "8404c493"  # ror x4, x4, #1
        "6400f8b7"  # tbnz x4, #63, right
        "faffff97"  # bl descend
        "06000014"  # b done
        "f8ffff97"  # right: bl descend
        "04000014"  # b done
        "e60302aa"  # leaf: mov x6, x2
        "c60400f1"  # spin: subs x6, x6, #0x1
        "e1ffff54"  # b.ne spin
        "fd7bc1a8"  # done: ldp x29, x30, [sp], #16
        "c0035fd6"  # ret
    ),
}
_TURNS = 200_000
_PR_SET_PDEATHSIG = 1
_MACHINES = {"x86_64": 62, "aarch64": 183}
_LOADED_AT = 0x400000
_HEADERS = struct.Struct("<16sHHIQQQIHHHHHH IIQQQQQQ")
"""An ELF file's, and that of its one segment."""


def _passing(machine: str, arguments: tuple[int, int, int]) -> bytes:
    if machine == "x86_64":  # mov edi, esi and edx
        return b"".join(map(struct.Struct("<BI").pack, b"\xbf\xbe\xba", arguments))
    return b"".join(  # movz and movk, of x0 to x2
        struct.pack(
            "<II", 0xD2800000 | (value & 0xFFFF) << 5 | x, 0xF2A00000 | value >> 16 << 5 | x
        )
        for x, value in enumerate(arguments)
    )


def main(frames: int, bits: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    machine = os.uname().machine
    code = _passing(machine, (frames - 1, (1 << bits) - 1, _TURNS)) + bytes.fromhex(CODE[machine])
    size, entry = _HEADERS.size + len(code), _LOADED_AT + _HEADERS.size
    file = (b"\x7fELF\2\1\1", 2, _MACHINES[machine], 1, entry, 64, 0, 0, 64, 56, 1, 0, 0, 0)
    segment = (1, 5, 0, _LOADED_AT, _LOADED_AT, size, size, 1 << 16)
    fd = os.memfd_create("spinner")
    os.write(fd, _HEADERS.pack(*file, *segment) + code)
    if not os.access(f"/proc/self/fd/{fd}", os.X_OK):
        sys.exit("cannot run code from memory: see vm.memfd_noexec")
    # This fails if the parent died before the signal above was asked for.
    print("ready", flush=True)
    os.execve(fd, ["spinner"], {})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
