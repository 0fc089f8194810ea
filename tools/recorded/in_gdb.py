"""Runs inside gdb, attached to a stopped process. Prints each thread's registers and frames."""

import json

import gdb  # type: ignore

_REGISTERS = "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp"
_REGISTERS += " ss fs_base"

threads = []
for thread in gdb.selected_inferior().threads():
    thread.switch()
    frame, frames = gdb.newest_frame(), []
    registers = [int(frame.read_register(name)) % 2**64 for name in _REGISTERS.split()]
    while frame:
        if frame.type() not in (gdb.INLINE_FRAME, gdb.TAILCALL_FRAME):
            frames.append((frame.pc(), frame.name() or "?"))
        frame = frame.older()
    threads.append((registers, frames))
print("THREADS", json.dumps(threads))
