"""Measures what the kernel's call of the hook costs a context switch.

The hook times itself, but only from its first reading of the clock to its last. For the rest, a
second program is attached behind it for a few milliseconds, and times the gap between the two. It
does so on the node's own switches, since a call costs less the more often it comes. The agent naps
meanwhile, so that an idle node has some too.
"""

import logging
import os
import time

from fleetprof_agent.bpfload.libbpf import Map, attach_to_tracepoint
from fleetprof_agent.collectors.averages import middle_mean

_NAPS, _NAP_S = 8, 0.0002
_SWITCHES_PER_READING = 200_000
"""So many take the hook fifty times what a reading takes the agent, or more."""
_SHORTEST_GAP_S = 0.9

logger = logging.getLogger(__name__)


class CallCost:
    def __init__(self, program_fd: int, gaps: Map) -> None:
        self._program_fd, self._gaps = program_fd, gaps
        self._cost_ns = self._switches = 0
        self._read_at_s = 0.0

    def of_each(self, switches: int) -> int:
        """In nanoseconds, for these latest switches. The hook must be attached."""
        self._switches += switches
        is_stale = self._switches >= _SWITCHES_PER_READING or not self._cost_ns
        if switches and is_stale and time.monotonic() - self._read_at_s >= _SHORTEST_GAP_S:
            self._switches, self._read_at_s = 0, time.monotonic()
            try:
                self._cost_ns = self._read_ns() or self._cost_ns
            except OSError as error:
                logger.warning("could not measure the call of the hook", extra={"error": error})
        return self._cost_ns

    def _read_ns(self) -> int:
        link = attach_to_tracepoint("sched_switch", self._program_fd)
        try:
            for _ in range(_NAPS):
                time.sleep(_NAP_S)
        finally:
            os.close(link)
        cpus = [each for each in self._gaps.take(0) if each.count]
        total_ns = sum(middle_mean(each.gaps_ns[: each.count]) * each.count for each in cpus)
        return round(total_ns / (sum(each.count for each in cpus) or 1))
