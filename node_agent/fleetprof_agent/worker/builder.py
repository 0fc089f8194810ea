"""The agent's end of the worker: starts it, runs its jobs a slice at a time, and counts their CPU.

Several jobs may have been started, but one runs. The others' children are stopped by a signal,
which a parser can't refuse, whatever a file has done to it.
"""

import contextlib
import ctypes
import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from fleetprof_agent.process.files import Descriptor
from fleetprof_agent.system.child_memory import Grant
from fleetprof_agent.worker.jobs import (
    MAX_OVERHEAD_BYTES,
    NUMBER,
    REAP,
    Answer,
    Job,
    Status,
    parse_answer,
)

SLICE_S = 0.05
MAX_STALL_S = 10.0
MAX_BLOCKED_S = 180.0
"""For a job's filesystem, at once and in all. To wait for a CPU or for a turn counts as neither."""

_PROGRESS_NS = 1_000_000
"""Being stopped and continued takes less."""
_EXIT_PATIENCE_S = 1.0
# The same on x86-64 and aarch64. Portable builds of Python have no functions for them.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434
_INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "LD_LIBRARY_PATH", "HOME")

_libc = ctypes.CDLL(None, use_errno=True)


class StalledError(Exception):
    def __init__(self, child: int) -> None:
        super().__init__("its filesystem did not answer")
        self.child = child
        """The PID of a child that was killed for making no progress, which may not have ended."""


class Build:
    """A job that has been started. Any thread may call `evict` and `measure`."""

    def __init__(self, job: Job, pid: int, result: Descriptor, grant: Grant) -> None:
        self.job, self.pid, self.grant = job, pid, grant
        self.cpu_ns = 0
        self.blocked_s = 0.0
        self.was_evicted = False
        self._result, self._answer = result, bytearray()
        self._child = _open_pidfd(pid)
        self._stalled_s = 0.0
        grant.pid = pid

    def measure(self) -> int:
        found_ns = _process_cpu_ns(self.pid)
        if self._signal(0):  # Or the PID may be another's by now.
            self.cpu_ns = max(self.cpu_ns, found_ns)
        return self.cpu_ns

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)
        self.grant.pause(self.evict)

    def evict(self) -> None:
        """Gives its memory back. The job has to start again."""
        self.was_evicted = True
        self._signal(signal.SIGKILL)

    def run_a_slice(self) -> Answer | None:
        """It runs on until it is paused. Raises StalledError."""
        before_ns, started_s = self.measure(), time.monotonic()
        self._signal(signal.SIGCONT)
        while (left_s := started_s + SLICE_S - time.monotonic()) > 0:
            if not _is_readable(self._result.fd, left_s):
                break
            chunk = os.read(self._result.fd, 1 << 16)
            self._answer += chunk
            if len(self._answer) > self.job.max_bytes + MAX_OVERHEAD_BYTES:
                return Answer(Status.TRY_LATER, "the worker failed (its answer is too long)")
            if not chunk:
                return self._parsed()
        used_ns = self.measure() - before_ns
        if used_ns > _PROGRESS_NS:
            self._stalled_s = 0.0
        if _state_of(self.pid) != b"R":
            blocked_s = max(SLICE_S - used_ns / 1e9, 0)
            self.blocked_s += blocked_s
            self._stalled_s += blocked_s
        if self._stalled_s > MAX_STALL_S or self.blocked_s > MAX_BLOCKED_S:
            raise StalledError(self.pid)
        return None

    def end(self) -> None:
        self._signal(signal.SIGKILL)
        _is_readable(self._child.fd, _EXIT_PATIENCE_S)
        self.grant.release()

    def _parsed(self) -> Answer:
        try:
            return parse_answer(self._answer)
        except ValueError:
            killed = "the worker was killed, or reached its limit on CPU time"
            return Answer(Status.TRY_LATER, killed)

    def _signal(self, number: int) -> bool:
        """False once it has been reaped."""
        arguments = map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, self._child.fd, number, 0, 0))
        return _libc.syscall(*arguments) == 0 or ctypes.get_errno() != errno.ESRCH


class Builder:
    """For one thread, but any may call `abort` and read `cpu_ns`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._aborted = False
        self._builds: set[Build] = set()
        self._ended_ns = 0

    @property
    def cpu_ns(self) -> int:
        with self._lock:
            worker_ns = _process_cpu_ns(self._worker.pid) if self._worker else 0
            return self._ended_ns + worker_ns + sum(each.measure() for each in self._builds)

    def start(self, job: Job, inputs: Sequence[Descriptor], grant: Grant) -> Build | Answer:
        """The job is running, unless it has its answer already."""
        if self._channel is not None and _is_readable(self._channel.fileno(), 0):
            self.stop()  # It has died.
        try:
            channel = self._channel or self._start_worker()
            result, theirs = map(Descriptor, os.pipe())
            request = json.dumps(job._replace(memory_bytes=grant.bytes)).encode()
            fds = [each.fd for each in (theirs, *inputs)]
            socket.send_fds(channel, [request], fds, socket.MSG_NOSIGNAL)
            del theirs
            if len(reply := channel.recv(NUMBER.size)) != NUMBER.size:
                raise EOFError("it exited")
            build = Build(job, NUMBER.unpack(reply)[0], result, grant)
        except (OSError, EOFError) as error:
            self.stop()
            return Answer(Status.TRY_LATER, f"the worker failed ({error})")
        with self._lock:
            self._builds.add(build)
        return build

    def end(self, build: Build) -> None:
        build.end()
        with self._lock:
            self._builds.remove(build)
            self._ended_ns += build.measure()
        if self._channel is not None:
            with contextlib.suppress(OSError):
                self._channel.send(REAP, socket.MSG_NOSIGNAL)

    def abort(self) -> None:
        """Ends the jobs in hand, and refuses any other."""
        with self._lock:
            self._aborted = True
            self._kill()

    def stop(self) -> None:
        """Ends the worker. Jobs that were started are evicted with it."""
        with self._lock:
            self._kill()
            worker, self._worker = self._worker, None
            self._ended_ns += _process_cpu_ns(worker.pid) if worker else 0
        if self._channel is not None:
            self._channel.close()
            self._channel = None
        if worker is not None:
            # The worker touches no untrusted file, so unlike its child it can't be stuck.
            worker.wait()

    def _kill(self) -> None:
        for build in self._builds:
            build.measure()
            build.was_evicted = True
        if self._worker is not None:
            # Its PID stays ours until `stop` has forgotten it and waited for it.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._worker.pid, signal.SIGKILL)

    def _start_worker(self) -> socket.socket:
        if self._aborted:
            raise EOFError("it was stopped")
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._channel.settimeout(MAX_BLOCKED_S)
        module = f"{__package__}.main"
        with theirs:
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: os.environ[name] for name in _INHERITED if name in os.environ},
                process_group=0,
            )
        with self._lock:
            self._worker = worker
            if self._aborted:
                self._kill()
        return self._channel


def is_alive(pid: int) -> bool:
    return _state_of(pid) not in (b"", b"Z")


def _open_pidfd(pid: int) -> Descriptor:
    fd = _libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"pidfd_open: {os.strerror(ctypes.get_errno())}")
    return Descriptor(fd)


def _state_of(pid: int) -> bytes:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            return stat.read(4096).rpartition(b") ")[2][:1]
    except OSError:
        return b""


def _is_readable(fd: int, timeout_s: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000))


def _process_cpu_ns(pid: int) -> int:
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # As clock_getcpuclockid(3) makes it.
    except OSError:
        return 0
