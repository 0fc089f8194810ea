"""The one way in which the agent has a child process work for it.

`spawn` starts a fresh interpreter, which reads a function's pickled arguments from its
standard input, and writes what the function yields to a pipe (see child_main.py). Memory that a
child takes goes back when it ends, and it can be stopped or killed at any moment, whatever it is
doing. `multiprocessing` would add a resource tracker, and can neither pause a child nor tell what a
killed one cost.

A child is left unreaped until `close`, so that its PID stays its own and its CPU clock can be read.
Only a trusted child's output may be unpickled: one that parses a workload's file (sandbox.py) is
held by the same class, and its bytes are checked by messages.py.
"""

import contextlib
import ctypes
import errno
import io
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from fleetprof_agent.process.files import Descriptor
from fleetprof_agent.system.child_memory import Grant

_EXIT_WAIT_S = 1.0
_INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "LD_LIBRARY_PATH", "HOME")
# The same on x86-64 and aarch64. Portable builds of Python have no functions for them.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434

_libc = ctypes.CDLL(None, use_errno=True)


class Child(contextlib.AbstractContextManager["Child"]):
    """For one thread, but any may call `kill` and read `cpu_ns`."""

    def __init__(self, pid: int, pipe: Descriptor, grant: Grant) -> None:
        self.pid, self.grant = pid, grant
        self.was_killed = False
        self.output = io.BytesIO()
        """What `read` has taken from the pipe."""
        self._pipe, self._pidfd = pipe, _open_pidfd(pid)
        self._cpu_ns = 0
        grant.pid = pid

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def cpu_ns(self) -> int:
        """As the kernel has it, so far or in all, however it ended."""
        found_ns = process_cpu_ns(self.pid)
        if self._signal(0):  # Or the PID may be another's by now.
            self._cpu_ns = max(self._cpu_ns, found_ns)
        return self._cpu_ns

    def pause(self) -> None:
        """While it is paused, it is killed if another child can't start for lack of memory."""
        self._signal(signal.SIGSTOP)
        self.grant.pause(self.kill)

    def resume(self) -> bool:
        """False while there is no memory for the rest of its grant."""
        if may_run := self.grant.resume():
            self._signal(signal.SIGCONT)
        return may_run

    def kill(self) -> None:
        self.was_killed = True
        _ = self.cpu_ns  # Whoever inherits an orphan reaps it at once.
        self._signal(signal.SIGKILL)

    def read(self, timeout_s: float, max_bytes: int = sys.maxsize) -> bool:
        """Gathers its output for a while. True once there is no more, or more than `max_bytes`."""
        deadline_s = time.monotonic() + timeout_s
        while is_readable(self._pipe.fd, max(deadline_s - time.monotonic(), 0)):
            chunk = os.read(self._pipe.fd, 1 << 16)
            self.output.write(chunk)
            if not chunk or self.output.tell() > max_bytes:
                return True
            if time.monotonic() >= deadline_s:
                break
        return False

    def results(self) -> Iterator[Any]:
        """What a trusted child yields: as it comes, or else as far as `read` has gathered it."""
        with self.output if self.output.tell() else open(self._pipe.fd, "rb", closefd=False) as got:
            self.output.seek(0)
            with contextlib.suppress(EOFError, pickle.UnpicklingError):
                while True:
                    yield pickle.load(got)

    def close(self) -> int:
        """Ends it, gives back its grant, and returns its CPU time."""
        self._signal(signal.SIGKILL)
        # A FUSE server can keep even a killed process from ending.
        is_readable(self._pidfd.fd, _EXIT_WAIT_S)
        self.grant.release()
        return self.cpu_ns

    def _signal(self, number: int) -> bool:
        """False once it has been reaped."""
        arguments = map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, self._pidfd.fd, number, 0, 0))
        return _libc.syscall(*arguments) == 0 or ctypes.get_errno() != errno.ESRCH


class _Spawned(Child):
    """It leads a process group, which ends with it."""

    def __init__(self, process: "subprocess.Popen[bytes]", pipe: Descriptor, grant: Grant) -> None:
        super().__init__(process.pid, pipe, grant)
        self._process, self._reaping = process, threading.Lock()

    def kill(self) -> None:
        self.was_killed = True
        with self._reaping, contextlib.suppress(ProcessLookupError, PermissionError):
            if self._process.returncode is None:
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> int:
        self.kill()
        cpu_ns = super().close()
        with self._reaping:
            self._process.wait()
        return cpu_ns


def spawn(
    function: str, arguments: Sequence[object], grant: Grant, pass_fds: Sequence[int] = ()
) -> Child:
    """Runs the generator `module:name`, which only the child imports. May raise OSError.

    The child owns the grant from here on, and an empty one sets no limit. It dies with the calling
    *thread*.
    """
    with contextlib.ExitStack() as on_failure, open(os.memfd_create("job"), "w+b") as job:
        on_failure.callback(grant.release)
        pickle.dump(tuple(arguments), job)
        job.seek(0)
        ours, theirs = map(Descriptor, os.pipe())
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child_main", function, str(grant.bytes)],
            stdin=job,
            stdout=theirs.fd,
            stderr=subprocess.DEVNULL,
            pass_fds=pass_fds,
            env={name: os.environ[name] for name in _INHERITED if name in os.environ},
            process_group=0,
        )
        on_failure.callback(process.wait)
        on_failure.callback(process.kill)
        child = _Spawned(process, ours, grant)
        on_failure.pop_all()
        return child


def is_readable(fd: int, timeout_s: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000))


def process_cpu_ns(pid: int) -> int:
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # As clock_getcpuclockid(3) makes it.
    except OSError:
        return 0


def _open_pidfd(pid: int) -> Descriptor:
    fd = _libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"pidfd_open: {os.strerror(ctypes.get_errno())}")
    return Descriptor(fd)
