"""Runs a child process that is stopped whenever it has had its share of CPU time.

Reading one merged file can take many seconds, so a pause between files would not keep the pace.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from fleetprof_agent.store.child import INHERITED
from fleetprof_agent.system import child_memory
from fleetprof_agent.system.pacing import Pace

_MOST_BYTES, _LEAST_BYTES = 320 << 20, 64 << 20
_SLICE_S, _BETWEEN_TRIES_S = 0.1, 1.0


def run(
    module: str, job: object, pace: Pace, book: Callable[[int], None], stopping: threading.Event
) -> Iterator[Any]:
    """Yields what the child wrote before it ended, however it did. May raise OSError.

    `book` gets its CPU time as it is spent.
    """
    with _memory_file() as given, _memory_file() as written:
        pickle.dump(job, given)
        given.seek(0)
        with child_memory.reserve(_MOST_BYTES, _LEAST_BYTES, patience_s=0) as grant:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"fleetprof_agent.{module}", str(grant.bytes)],
                stdin=given,
                stdout=written,
                stderr=subprocess.DEVNULL,
                env={name: os.environ[name] for name in INHERITED if name in os.environ},
                process_group=0,
            )
            grant.pid = process.pid
            try:
                _keep_pace(process.pid, grant, pace, book, stopping)
            finally:
                grant.release()
                process.kill()
                process.wait()
        written.seek(0)
        while True:
            try:
                yield pickle.load(written)
            except (EOFError, pickle.UnpicklingError):
                return


def _memory_file() -> IO[bytes]:
    return open(os.memfd_create("export"), "w+b")


def _keep_pace(
    pid: int,
    grant: child_memory.Grant,
    pace: Pace,
    book: Callable[[int], None],
    stopping: threading.Event,
) -> None:
    """Returns once the child has ended, or should. It is not reaped, so the PID stays its own."""
    clock, booked_ns = ~pid << 3 | 2, 0  # As clock_getcpuclockid(3) makes it.
    while True:
        is_over = not _wait(pid, _SLICE_S, stopping)
        spent_ns = time.clock_gettime_ns(clock) - booked_ns
        booked_ns += spent_ns
        book(spent_ns)
        pace.charge(spent_ns / 1e9, now_s := time.monotonic())
        if is_over:
            return
        if (wait_s := pace.next_start() - now_s) > 0:
            os.kill(pid, signal.SIGSTOP)
            grant.pause(lambda: os.kill(pid, signal.SIGKILL))
            _wait(pid, wait_s, stopping)
            while not grant.resume() and _wait(pid, _BETWEEN_TRIES_S, stopping):
                pass
            os.kill(pid, signal.SIGCONT)


def _wait(pid: int, wait_s: float, stopping: threading.Event) -> bool:
    """False if the child has ended meanwhile, or should."""
    until_s = time.monotonic() + wait_s
    while not stopping.wait(min(until_s - time.monotonic(), _BETWEEN_TRIES_S)):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
        if time.monotonic() >= until_s:
            return True
    return False
