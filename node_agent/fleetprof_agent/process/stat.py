"""What /proc says of a process. Its name is in the same files, and may hold any bytes."""

import os
from typing import NamedTuple


class ProcessStat(NamedTuple):
    start_ticks: int
    start_stack: int
    exited: bool
    is_thread: bool


def read_stat(pid: int) -> ProcessStat | None:
    text = _read(f"/proc/{pid}/stat")
    if not text:
        return None
    # Field 3 of proc(5) comes first. Only a thread has no exit signal.
    fields = text.rpartition(b") ")[2].split()
    exited = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    return ProcessStat(int(fields[19]), int(fields[25]), exited, fields[35] == b"-1")


def read_cgroup(pid: int) -> str | None:
    """Its cgroup v2 path."""
    for line in _read(f"/proc/{pid}/cgroup").split(b"\n"):
        if line.startswith(b"0::"):
            return os.fsdecode(line[3:])
    return None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(1 << 16)
    except OSError:
        return b""
