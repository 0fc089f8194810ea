"""The agent's end of the worker: starts it, hands it one job at a time, and counts its CPU time."""

import contextlib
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

from fleetprof_agent.preparation.jobs import (
    MAX_OVERHEAD_BYTES,
    NUMBER,
    Answer,
    Job,
    Status,
    parse_answer,
)
from fleetprof_agent.symbols.files import Descriptor

MAX_JOB_S = 180.0
MAX_STALL_S = 10.0

_INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "LD_LIBRARY_PATH", "HOME")


class StalledError(Exception):
    def __init__(self, child: int) -> None:
        super().__init__("its filesystem did not answer, or the node is too busy")
        self.child = child
        """The PID of a child that was killed for making no progress, which may not have ended."""


class Builder:
    """One thread calls `build` and `stop`. Any may call `abort` and read `cpu_ns`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._aborted = False
        self._child = 0
        self._earlier_workers_ns = 0
        self._earlier_children_ns = 0
        self._highest_ns = 0

    @property
    def cpu_ns(self) -> int:
        with self._lock:
            return self._measure()

    def build(self, job: Job, inputs: Sequence[Descriptor]) -> Answer:
        """Raises StalledError."""
        try:
            return parse_answer(self._run(job, inputs))
        except StalledError:
            self.stop()
            raise
        except (OSError, EOFError) as error:
            self.stop()
            return Answer(Status.TRY_LATER, f"the worker failed ({error})")
        except ValueError:
            killed = "the worker was killed, or reached its limit on CPU time"
            return Answer(Status.TRY_LATER, killed)

    def abort(self) -> None:
        """Ends the job in hand, and refuses any other."""
        with self._lock:
            self._aborted = True
            self._kill()

    def stop(self) -> None:
        with self._lock:
            self._kill()
            worker, self._worker = self._worker, None
            self._earlier_workers_ns = self._highest_ns
            self._earlier_children_ns = self._child = 0
        if self._channel is not None:
            self._channel.close()
            self._channel = None
        if worker is not None:
            # The worker touches no untrusted file, so unlike its child it can't be stuck.
            worker.wait()

    def _kill(self) -> None:
        self._measure()
        if self._worker is not None:
            # Its PID stays ours until `stop` has forgotten it and waited for it.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._worker.pid, signal.SIGKILL)

    def _measure(self) -> int:
        total = self._earlier_workers_ns + self._earlier_children_ns
        if self._worker is not None:
            total += _process_cpu_ns(self._worker.pid) + _process_cpu_ns(self._child)
        # A child can't be seen between its end and the worker's word of it.
        self._highest_ns = max(self._highest_ns, total)
        return self._highest_ns

    def _start(self) -> socket.socket:
        if self._aborted:
            raise EOFError("it was stopped")
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        module = f"{__package__}.worker"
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

    def _run(self, job: Job, inputs: Sequence[Descriptor]) -> bytearray:
        if self._channel is not None and _is_readable(self._channel.fileno()):
            self.stop()  # It died while idle.
        channel = self._channel or self._start()
        deadline = time.monotonic() + MAX_JOB_S
        result, theirs = map(Descriptor, os.pipe())
        fds = [each.fd for each in (theirs, *inputs)]
        socket.send_fds(channel, [json.dumps(job).encode()], fds, socket.MSG_NOSIGNAL)
        del theirs

        child = self._receive(channel, deadline)
        with self._lock:
            self._child = child
        answer = bytearray()
        while chunk := self._read(result.fd, deadline):
            answer += chunk
            if len(answer) > job.max_bytes + MAX_OVERHEAD_BYTES:
                raise EOFError("its answer is too long")
        child_ns = self._receive(channel, deadline)
        with self._lock:
            self._child = 0
            self._earlier_children_ns += child_ns
        return answer

    def _receive(self, channel: socket.socket, deadline: float) -> int:
        message = self._read(channel.fileno(), deadline)
        if len(message) != NUMBER.size:
            raise EOFError("it exited")
        number: int = NUMBER.unpack(message)[0]
        return number

    def _read(self, fd: int, deadline: float) -> bytes:
        """A worker on a busy node is slow, but one on a dead filesystem uses no CPU at all."""
        assert self._channel is not None
        channel = self._channel.fileno()
        used_ns = self.cpu_ns
        while time.monotonic() < deadline:
            poller = select.poll()
            poller.register(channel, select.POLLHUP)
            poller.register(fd, select.POLLIN)
            ready = dict(poller.poll(MAX_STALL_S * 1000))
            if fd in ready:
                return os.read(fd, 1 << 16)
            if ready:
                raise EOFError("it exited")
            before_ns, used_ns = used_ns, self.cpu_ns
            if used_ns == before_ns:
                break
        raise StalledError(self._child)


def exists(pid: int) -> bool:
    return _process_cpu_ns(pid) > 0


def _is_readable(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))


def _process_cpu_ns(pid: int) -> int:
    if not pid:
        return 0
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # As clock_getcpuclockid(3) makes it.
    except OSError:
        return 0
