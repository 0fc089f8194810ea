"""Steps a running thread one instruction at a time, and holds the unwinders against its calls.

A debugger goes by the same unwind information as we do, and knows nothing of generated code. Here
the truth is what the thread was seen to do: each call that has not yet returned.
"""

import ctypes
import os
import re
import signal
import struct
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from fleetprof.errors import FleetprofError
from fleetprof_agent.process.stat import read_stat
from tools.entry import run_tool
from tools.recorded.live import LiveCase, read_code, running
from tools.recorded.replay import replay

_PTRACE_SINGLESTEP, _PTRACE_GETREGS, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 9, 12, 0x4206, 0x4207
_ALL_THREADS = 0x40000000
_IP, _SP, _THREAD_POINTER = 16, 19, 21
_CALL = re.compile(
    rb"[\x3e\x64\x66\x67\xf2]*[\x40-\x4f]?(\xe8|\xff[\x10-\x17\x50-\x57\x90-\x97\xd0-\xd7])"
)
_RETURN = re.compile(rb"[\xf2\xf3]?[\xc2\xc3]")
_WORD = struct.Struct("<Q")
WHOLE, STOPPED, WRONG = "whole", "stopped", "wrong"


class Step(NamedTuple):
    verdict: str
    """WRONG is a stack that counts as complete, and lacks a caller or has a false one."""
    place: str


def step_through(pid: int, steps: int) -> Counter[Step]:
    """Takes a child of this process or one of its threads, and leaves it stopped. Each instruction
    is unwound once for each of its callers, and counted as often as it ran."""
    _ptrace(_PTRACE_SEIZE, pid)
    _ptrace(_PTRACE_INTERRUPT, pid)
    os.waitpid(pid, _ALL_THREADS)
    stat = read_stat(pid)
    assert stat is not None
    case = LiveCase({}, [], 0, stat.start_stack, [], {})
    verdicts: dict[tuple[int, ...], Step] = {}
    counts = Counter[Step]()
    with (
        open(f"/proc/{pid}/mem", "rb", buffering=0) as case.process_memory,
        tempfile.TemporaryDirectory() as folder,
    ):
        read_code(case, pid, Path(folder))
        for registers, callers in _states(pid, case.process_memory.fileno(), steps):
            key = (registers[_IP], *callers[-1:])
            if key not in verdicts:
                case.registers, case.memory = registers[:_THREAD_POINTER], {}
                case.thread_pointer = registers[_THREAD_POINTER]
                verdicts[key] = _judge(case, callers[::-1])
            counts[verdicts[key]] += 1
    return counts


def _states(pid: int, memory: int, steps: int) -> Iterator[tuple[list[int], list[int]]]:
    """The registers, and the return address of each call that is under way."""
    registers, callers, code = (ctypes.c_uint64 * 27)(), list[int](), b""
    for _ in range(steps):
        _ptrace(_PTRACE_GETREGS, pid, ctypes.addressof(registers))
        if _CALL.match(code):
            callers += _WORD.unpack(os.pread(memory, _WORD.size, registers[_SP]))
        elif _RETURN.match(code):
            while callers and callers.pop() != registers[_IP]:
                pass
        elif callers and callers[-1] == registers[_IP]:  # Some return by a jump.
            callers.pop()
        yield list(registers), callers
        code = os.pread(memory, 8, registers[_IP])
        _ptrace(_PTRACE_SINGLESTEP, pid)
        if not os.WIFSTOPPED(os.waitpid(pid, _ALL_THREADS)[1]):
            return


def _judge(case: LiveCase, callers: Sequence[int]) -> Step:
    (stack,) = replay(case).stacks
    is_true = list(stack.user[1 : len(callers) + 1]) == list(callers)
    if not stack.reached_null:
        return Step(STOPPED, f"{_place(case, stack.user[-1])}: {stack.stop}")
    return Step(WHOLE if is_true else WRONG, _place(case, stack.user[0]))


def _place(case: LiveCase, address: int) -> str:
    for start, end, offset, name in case.mappings:
        if name and start <= address < end:
            return f"{name}+{address - start + offset:#x}"
    return f"{address:#x} {(case.read(address, 24) or b'').hex()}"


def _ptrace(request: int, pid: int, data: int = 0) -> None:
    if _LIBC.ptrace(request, pid, None, ctypes.c_void_p(data)):
        raise FleetprofError(f"ptrace failed: {os.strerror(ctypes.get_errno())}")


_LIBC = ctypes.CDLL(None, use_errno=True)


@click.command()
@click.option("--after", "after_s", default=1.0, show_default=True, help="Seconds to let it run.")
@click.option("--steps", default=100_000, show_default=True)
@click.option("--second-thread", is_flag=True, help="For a JVM, whose first only waits.")
@click.argument("command", nargs=-1, required=True)
def main(after_s: float, steps: int, second_thread: bool, command: Sequence[str]) -> None:
    """Print the instructions of COMMAND at which its stack is not whole."""
    with running(command) as pid:
        time.sleep(after_s)
        tid = sorted(map(int, os.listdir(f"/proc/{pid}/task")))[1] if second_thread else pid
        counts = step_through(tid, steps)
        os.kill(pid, signal.SIGKILL)
        if second_thread:
            os.waitpid(tid, _ALL_THREADS)
    for verdict in (WHOLE, STOPPED, WRONG):
        own = Counter({each.place: n for each, n in counts.items() if each.verdict == verdict})
        click.echo(f"{verdict}: {own.total() / counts.total():.2%}, at {len(own)} instructions")
        for place, count in own.most_common(0 if verdict == WHOLE else 15):
            click.echo(f"  {count:6} {place}")


if __name__ == "__main__":
    run_tool(main)
