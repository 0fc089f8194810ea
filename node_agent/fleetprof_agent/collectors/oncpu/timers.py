"""The cpu-clock perf events that drive the programs: one for each distinct rate and online CPU.

They are per CPU rather than per cgroup, which would slow every switch between cgroups.
"""

import ctypes
import errno
import fcntl
import os
import platform
import struct
from collections.abc import Collection

from fleetprof_agent.collectors.perf_events import ATTRIBUTES, SYSCALL_NUMBERS, TYPE_SOFTWARE
from fleetprof_agent.system.host import Limits

_CPU_CLOCK = 0
_DISABLED, _EXCLUDE_IDLE = 1 << 0, 1 << 7
_FLAG_CLOEXEC = 8
_WITH_TIME_ENABLED = 1
_TIMES = struct.Struct("QQ")
_IOC_ENABLE, _IOC_DISABLE, _IOC_SET_BPF = 0x2400, 0x2401, 0x40042408
# The kernel throttles a timer that nears its limit within one scheduler tick, so keep clear of it.
_USABLE_SHARE_OF_RATE_LIMIT = 0.75

_libc = ctypes.CDLL(None, use_errno=True)


def usable_rate_hz(limits: Limits) -> int:
    return max(int(limits.max_sample_rate_hz * _USABLE_SHARE_OF_RATE_LIMIT), 1)


def period_ns(frequency_hz: int) -> int:
    """Distinct for every allowed rate, which is how the programs tell the timers apart."""
    return round(1e9 / frequency_hz)


class Timer:
    """A timer on one CPU, or with `cpu=None` on the calling thread. It starts disabled."""

    def __init__(self, program_fd: int, frequency_hz: int, cpu: int | None) -> None:
        # Without exclude_idle the kernel throttles the timer on an idle CPU, and a target that
        # runs in short bursts loses samples that nothing counts. A period, unlike a frequency,
        # reaches the program unchanged.
        attributes = ATTRIBUTES.pack(
            TYPE_SOFTWARE,
            ATTRIBUTES.size,
            _CPU_CLOCK,
            period_ns(frequency_hz),
            0,
            _WITH_TIME_ENABLED,
            _DISABLED | _EXCLUDE_IDLE,
            0,
        )
        where = (0, -1) if cpu is None else (-1, cpu)
        arguments = map(ctypes.c_long, (*where, -1, _FLAG_CLOEXEC))
        number = ctypes.c_long(SYSCALL_NUMBERS[platform.machine()])
        self._fd: int = _libc.syscall(number, ctypes.create_string_buffer(attributes), *arguments)
        if self._fd < 0:
            code = ctypes.get_errno()
            raise OSError(code, f"opening a {frequency_hz} Hz timer: {os.strerror(code)}")
        self._stood_ns: int | None = None
        try:
            fcntl.ioctl(self._fd, _IOC_SET_BPF, program_fd)
        except OSError:
            self.close()
            raise

    def enable(self) -> None:
        fcntl.ioctl(self._fd, _IOC_ENABLE, 0)

    def disable(self) -> None:
        fcntl.ioctl(self._fd, _IOC_DISABLE, 0)

    def has_stopped(self) -> bool:
        """A timer dies when its CPU goes offline, and stays dead when the CPU comes back."""
        return self._times_ns() == self._times_ns()

    def take_throttled_ns(self) -> int:
        """Since the last call. A timer's own count is the time for which it ran."""
        ran_ns, enabled_ns = self._times_ns()
        # The kernel takes the count a moment after the other, so a reading may fall short.
        before_ns = enabled_ns - ran_ns if self._stood_ns is None else self._stood_ns
        self._stood_ns = max(before_ns, enabled_ns - ran_ns)
        return self._stood_ns - before_ns

    def _times_ns(self) -> tuple[int, ...]:
        """An event that the kernel has given up on reads as empty."""
        return _TIMES.unpack(os.read(self._fd, _TIMES.size).ljust(_TIMES.size, b"\0"))

    def close(self) -> None:
        os.close(self._fd)


class Timers:
    def __init__(self, program_fd: int) -> None:
        self._program_fd = program_fd
        self._open: dict[tuple[int, int], Timer] = {}

    def __len__(self) -> int:
        return len(self._open)

    def start(self, rates_hz: Collection[int], cpus: Collection[int]) -> None:
        """Opens those that are missing. They follow CPUs, whatever cpuset the agent is in."""
        for key in ((hz, cpu) for hz in rates_hz for cpu in cpus):
            if key not in self._open:
                try:
                    self._open[key] = timer = Timer(self._program_fd, *key)
                except OSError as error:
                    if error.errno == errno.ENODEV:  # The CPU has just gone offline.
                        continue
                    raise
                timer.enable()
                timer.take_throttled_ns()

    def take_throttled_ns(self) -> dict[int, dict[int, int]]:
        """By rate and CPU."""
        throttled_ns: dict[int, dict[int, int]] = {}
        for (hz, cpu), timer in self._open.items():
            throttled_ns.setdefault(hz, {})[cpu] = timer.take_throttled_ns()
        return throttled_ns

    def keep_only(self, rates_hz: Collection[int], cpus: Collection[int]) -> None:
        for hz, cpu in list(self._open):
            if hz not in rates_hz or cpu not in cpus:
                self._open.pop((hz, cpu)).close()

    def close_stopped(self, cpus: Collection[int] | None) -> bool:
        """Among those on these CPUs, or on any. Returns whether there were some."""
        suspects = [key for key in self._open if cpus is None or key[1] in cpus]
        stopped = [key for key in suspects if self._open[key].has_stopped()]
        for key in stopped:
            self._open.pop(key).close()
        return bool(stopped)
