"""Jobs for the scheduler's tests. The worker imports them through PYTHONPATH."""

import os
import signal
import time

from fleetprof_agent.worker.jobs import JobKind, UnusableError


def job_kind(function, **settings):
    return JobKind(function, 1, f"{__name__}:{function}")._replace(**settings)


def tail(stream):
    stream.seek(-8, os.SEEK_END)
    return stream.read()


def user(stream):
    return b"%d" % os.getuid()


def refuse(stream):
    raise UnusableError("it is not to my taste")


def fail(stream):
    raise KeyError(7)


def crash(stream):
    os.kill(os.getpid(), signal.SIGSEGV)


def hoard(stream):
    return bytes(600 << 20)


def spin(stream):
    """For as many CPU seconds as the file's first line says."""
    until_s = time.process_time() + float(stream.readline())
    while time.process_time() < until_s:
        sum(range(10_000))
    return b"spun"


def touch(stream):
    """Fills as many MB as the file's first line says, and holds them for some slices."""
    held = [b"\1" * (1 << 20) for _ in range(int(stream.readline()))]
    time.sleep(0.3)
    return b"%d" % len(held)
