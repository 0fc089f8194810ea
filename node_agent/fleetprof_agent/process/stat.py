"""What /proc says of a process. Its name is in the same files, and may hold any bytes."""

import os
from typing import NamedTuple

from fleetprof_agent.system.host import CLOCK_TICK_NS

_PF_KTHREAD = 0x00200000


class ProcessStat(NamedTuple):
    start_ticks: int
    start_stack: int
    """Tells one exec from the next. It reads as zero once the first thread has exited."""
    exited: bool
    is_thread: bool
    is_running: bool
    is_kernel_thread: bool
    code: range = range(0)
    data: range = range(0)
    """Both are where the kernel loaded the program's."""


class ProcessKey(NamedTuple):
    """One exec of one process, as BPF knows it. A fork, an exec or a reused PID has another."""

    pid: int
    start_ns: int
    """Zero on a kernel without BTF."""
    exec_count: int
    start_stack: int

    def matches(self, stat: ProcessStat | None) -> bool:
        return (
            stat is not None
            and stat.start_ticks == self.start_ns // CLOCK_TICK_NS
            and stat.start_stack in (self.start_stack, 0)
        )

    @property
    def is_gone(self) -> bool:
        stat = read_stat(self.pid)
        return stat is None or stat.exited or not self.matches(stat)


def read_stat(pid: int) -> ProcessStat | None:
    return parse_stat(_read(f"/proc/{pid}/stat"))


def parse_stat(text: bytes) -> ProcessStat | None:
    # Field 3 of proc(5) comes first.
    fields = text.rpartition(b") ")[2].split()
    if len(fields) < 44:
        return None
    return ProcessStat(
        start_ticks=int(fields[19]),
        start_stack=int(fields[25]),
        exited=fields[0] in (b"Z", b"X") and int(fields[17]) <= 1,
        is_thread=fields[35] == b"-1",  # Only a thread has no exit signal.
        is_running=fields[0] == b"R",
        is_kernel_thread=bool(int(fields[6]) & _PF_KTHREAD),
        code=range(int(fields[23]), int(fields[24])),
        data=range(int(fields[42]), int(fields[43])),
    )


def read_status(pid: int) -> bytes:
    return _read(f"/proc/{pid}/status", 1 << 20)  # Its list of groups can be long.


def read_cgroup(pid: int) -> str | None:
    """Its cgroup v2 path."""
    for line in _read(f"/proc/{pid}/cgroup").split(b"\n"):
        if line.startswith(b"0::"):
            return os.fsdecode(line[3:])
    return None


def _read(path: str, max_bytes: int = 1 << 16) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(max_bytes)
    except OSError:
        return b""
