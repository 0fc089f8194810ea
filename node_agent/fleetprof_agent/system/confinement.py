"""Takes away all that a process doesn't need for parsing a file that it has already opened."""

import contextlib
import os
import resource
import signal

from fleetprof_agent.system.privileges import forbid_new_privileges, prctl, set_capabilities

MAX_CPU_S = 20
MAX_MEMORY_BYTES = 512 << 20
NOBODY = 65534

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4


def step_back() -> None:
    """Goes first if the node runs out of memory, and preempts no workload on waking.

    It is not niced: a node with no idle time would starve it, and its pace bounds its CPU time.
    """
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def die_with_parent() -> None:
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def limit_memory(more_bytes: int) -> None:
    """Lets the address space grow by no more than this."""
    with open("/proc/self/statm", "rb") as statm:
        pages = int(statm.read().split()[0])
    _lower(resource.RLIMIT_AS, pages * resource.getpagesize() + more_bytes)


def limit_data(max_bytes: int) -> None:
    _lower(resource.RLIMIT_DATA, max_bytes)


def confine() -> None:
    """After this the process can open no file or socket, start no process, and import nothing."""
    # Without CAP_SETUID the user stays as it is, and still loses every capability below.
    with contextlib.suppress(OSError):
        os.setgroups([])
    with contextlib.suppress(OSError):
        os.setresgid(NOBODY, NOBODY, NOBODY)
    with contextlib.suppress(OSError):
        os.setresuid(NOBODY, NOBODY, NOBODY)
    set_capabilities(0, 0)
    forbid_new_privileges()
    prctl(_PR_SET_DUMPABLE, 0)
    die_with_parent()  # A change of user clears it.
    for limit, value in (
        (resource.RLIMIT_CPU, MAX_CPU_S),
        (resource.RLIMIT_NOFILE, 0),
        (resource.RLIMIT_NPROC, 0),
        (resource.RLIMIT_FSIZE, 0),
        (resource.RLIMIT_CORE, 0),
    ):
        _lower(limit, value)


def _lower(limit: int, value: int) -> None:
    _, hard = resource.getrlimit(limit)
    lowest = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(limit, (lowest, lowest))
