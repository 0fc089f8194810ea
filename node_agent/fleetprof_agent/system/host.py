"""What this machine is and allows, read afresh each time: all of it can change while we run."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from fleetprof.api.reasons import FailureReason
from fleetprof_agent.system.problems import ProblemError

CLOCK_TICK_NS = 1_000_000_000 // os.sysconf("SC_CLK_TCK")
_FIRST_PID_NAMESPACE_INODE = 0xEFFFFFFC


@dataclass(frozen=True)
class Limits:
    cpus: tuple[int, ...]
    """The online CPUs."""
    max_sample_rate_hz: int
    max_stack: int


def read_limits() -> Limits:
    try:
        return Limits(
            parse_cpu_list(_read("/sys/devices/system/cpu/online")),
            int(_read("/proc/sys/kernel/perf_event_max_sample_rate")),
            int(_read("/proc/sys/kernel/perf_event_max_stack")),
        )
    except OSError as error:
        raise ProblemError(
            FailureReason.NO_PERF_EVENTS,
            f"{error.filename} cannot be read ({error.strerror}). The agent needs /proc, /sys, "
            "and a Linux kernel built with CONFIG_PERF_EVENTS.",
        ) from error


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """Reads the kernel's form, such as `0-3,8`."""
    cpus: list[int] = []
    for part in text.strip().split(","):
        first, _, last = part.partition("-")
        cpus += range(int(first), int(last or first) + 1)
    return tuple(cpus)


def read_busy_ns() -> dict[int, int]:
    """Each online CPU's time spent running tasks, as the scheduler's own tick has sampled it."""
    busy = {}
    with open("/proc/stat", "rb") as lines:
        next(lines)
        for line in lines:
            if not line.startswith(b"cpu"):
                break
            name, user, nice, system, _ = line.split(maxsplit=4)
            busy[int(name[3:])] = (int(user) + int(nice) + int(system)) * CLOCK_TICK_NS
    return busy


def nested_pid_namespace() -> os.stat_result | None:
    """The agent's PID namespace, unless it is the machine's first."""
    try:
        mounted_for_us = os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        mounted_for_us = False
    if not mounted_for_us:
        raise ProblemError(
            FailureReason.PID_NAMESPACE,
            "/proc shows another PID namespace than the agent's own, so its PIDs would name the "
            "wrong processes. Run the agent in the node's PID namespace (hostPID: true).",
        )
    try:
        namespace = os.stat("/proc/self/ns/pid")
    except FileNotFoundError:  # A kernel without PID namespaces.
        return None
    return None if namespace.st_ino == _FIRST_PID_NAMESPACE_INODE else namespace


def boottime_offset_ns() -> int:
    """What a time namespace adds to the start times in /proc."""
    try:
        words = _read("/proc/self/timens_offsets").split()
    except OSError:
        return 0
    return int(words[-2]) * 1_000_000_000 + int(words[-1])


def boot_id() -> str:
    return _read("/proc/sys/kernel/random/boot_id").strip()


def _read(path: str) -> str:
    return Path(path).read_bytes().decode()


def monotonic_at(wall_ns: int) -> int:
    """A time since the Unix epoch, by the monotonic clock."""
    return wall_ns - time.time_ns() + time.monotonic_ns()
