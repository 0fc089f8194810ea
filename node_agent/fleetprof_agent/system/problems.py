"""Something that keeps the agent from part of its work. It ends up in a condition."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from fleetprof.api.reasons import FailureReason
from fleetprof.errors import FleetprofError


class Problem(NamedTuple):
    reason: str
    """One CamelCase word."""
    message: str
    """The cause, and its remedy."""


class ProblemError(FleetprofError):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(reason, message)


def kernel_problem(error: OSError) -> Problem:
    """Explains a refusal of the bpf or perf_event_open system call."""
    if isinstance(error, PermissionError):
        return Problem(
            FailureReason.NO_PRIVILEGES,
            f"The kernel refused ({error.strerror}). Run as root (sudo), with CAP_BPF and "
            "CAP_PERFMON or CAP_SYS_ADMIN, and with no seccomp profile that blocks "
            "bpf or perf_event_open. Where kernel.perf_event_paranoid is above 2, only "
            "CAP_SYS_ADMIN will do (in the chart, agent.capabilities), and an agent that "
            "started before it was raised must be restarted.",
        )
    return Problem(
        FailureReason.KERNEL_ERROR,
        f"The kernel refused ({error.strerror}). Run `fleetprof doctor` on the node.",
    )


@contextlib.contextmanager
def explaining_refusals() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ProblemError(*kernel_problem(error)) from error
