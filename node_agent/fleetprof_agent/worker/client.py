"""The agent's end of the worker: starts it, runs its jobs a slice at a time, and counts their CPU.

Several jobs may have been started, but one runs. The others are stopped by a signal, which a parser
can't refuse, whatever a file has done to it.
"""

import contextlib
import os
import pickle
import socket
import threading
from collections.abc import Sequence

from fleetprof_agent.process.files import Descriptor
from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.system.child_memory import Grant
from fleetprof_agent.worker.child import Child, is_readable, spawn
from fleetprof_agent.worker.messages import (
    MAX_OVERHEAD_BYTES,
    PID,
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


class StalledError(Exception):
    def __init__(self, pid: int) -> None:
        super().__init__("its filesystem did not answer")
        self.pid = pid
        """Of a job that is killed for making no progress, and may not end even so."""


class RunningJob(Child):
    """One that was killed has to start again."""

    def __init__(self, job: Job, pid: int, pipe: Descriptor, grant: Grant) -> None:
        super().__init__(pid, pipe, grant)
        self.job = job
        self.blocked_s = self._stalled_s = 0.0

    def run_a_slice(self) -> Answer | None:
        """It runs on until it is paused. Raises StalledError."""
        before_ns, max_bytes = self.cpu_ns, self.job.max_bytes + MAX_OVERHEAD_BYTES
        if self.read(SLICE_S, max_bytes):
            if self.output.tell() > max_bytes:
                return Answer(Status.TRY_LATER, "the worker failed (its answer is too long)")
            try:
                return parse_answer(self.output.getbuffer())
            except ValueError:
                killed = "the worker was killed, or reached its limit on CPU time"
                return Answer(Status.TRY_LATER, killed)
        used_ns, stat = self.cpu_ns - before_ns, read_stat(self.pid)
        if used_ns > _PROGRESS_NS:
            self._stalled_s = 0.0
        if not (stat and stat.is_running):
            blocked_s = max(SLICE_S - used_ns / 1e9, 0)
            self.blocked_s += blocked_s
            self._stalled_s += blocked_s
        if self._stalled_s > MAX_STALL_S or self.blocked_s > MAX_BLOCKED_S:
            raise StalledError(self.pid)
        return None


class WorkerClient:
    """For one thread, but any may call `abort` and read `cpu_ns`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: Child | None = None
        self._channel: socket.socket | None = None
        self._aborted = False
        self._jobs: set[RunningJob] = set()
        self._ended_ns = 0

    @property
    def cpu_ns(self) -> int:
        with self._lock:
            worker_ns = self._worker.cpu_ns if self._worker else 0
            return self._ended_ns + worker_ns + sum(each.cpu_ns for each in self._jobs)

    def start(self, job: Job, inputs: Sequence[Descriptor], grant: Grant) -> RunningJob | Answer:
        """The job is running, unless it has its answer already."""
        if self._channel is not None and is_readable(self._channel.fileno(), 0):
            self.stop()  # It has died.
        try:
            channel = self._channel or self._start_worker()
            ours, theirs = map(Descriptor, os.pipe())
            request = pickle.dumps(job._replace(memory_bytes=grant.bytes))
            fds = [each.fd for each in (theirs, *inputs)]
            socket.send_fds(channel, [request], fds, socket.MSG_NOSIGNAL)
            del theirs
            if len(reply := channel.recv(PID.size)) != PID.size:
                raise EOFError("it exited")
            running = RunningJob(job, PID.unpack(reply)[0], ours, grant)
        except (OSError, EOFError) as error:
            self.stop()
            return Answer(Status.TRY_LATER, f"the worker failed ({error})")
        with self._lock:
            self._jobs.add(running)
        return running

    def end(self, running: RunningJob) -> None:
        cpu_ns = running.close()
        with self._lock:
            self._jobs.remove(running)
            self._ended_ns += cpu_ns
        if self._channel is not None:
            with contextlib.suppress(OSError):
                self._channel.send(REAP, socket.MSG_NOSIGNAL)

    def abort(self) -> None:
        """Ends the jobs in hand, and refuses any other."""
        with self._lock:
            self._aborted = True
            self._kill()

    def stop(self) -> None:
        """Ends the worker, and with it the jobs that were started."""
        with self._lock:
            self._kill()
            worker = self._worker
        # The worker touches no untrusted file, so unlike its forks it can't be stuck.
        cpu_ns = worker.close() if worker else 0
        with self._lock:
            self._worker, self._ended_ns = None, self._ended_ns + cpu_ns
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _kill(self) -> None:
        for child in (*self._jobs, self._worker):
            if child:
                child.kill()

    def _start_worker(self) -> socket.socket:
        if self._aborted:
            raise EOFError("it was stopped")
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._channel.settimeout(MAX_BLOCKED_S)
        with theirs:
            fds = [theirs.fileno()]
            worker = spawn(f"{__package__}.fork_server:serve", fds, Grant(0), pass_fds=fds)
        with self._lock:
            self._worker = worker
            if self._aborted:
                self._kill()
        return self._channel
