"""A timer like the agent's, whose BPF program does nothing."""

import contextlib
import os
from collections.abc import Iterator

from fleetprof_agent.bpfload.libbpf import load_program
from fleetprof_agent.collectors.oncpu.timers import Timer

_RETURN_ZERO = bytes.fromhex("b700000000000000 9500000000000000")


@contextlib.contextmanager
def idle_timer(frequency_hz: int, cpu: int | None) -> Iterator[Timer]:
    """It starts disabled."""
    program_fd = load_program("idle", _RETURN_ZERO)
    try:
        with contextlib.closing(Timer(program_fd, frequency_hz, cpu)) as timer:
            yield timer
    finally:
        os.close(program_fd)
