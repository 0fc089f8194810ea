"""Runs tests/workloads/rounds.c, and reads the round out of its stacks."""

import os
from collections import Counter

from elftools.elf.elffile import ELFFile

from fleetprof.profiles.kinds import RUNNABLE
from tests.faults.history import Round
from tests.support.workloads import built

_BITS = 20


class RoundsWorkload:
    def __init__(self, workloads, cgroup, folder):
        self._log = folder / "rounds.log"
        self._log.touch()
        self._program = built("rounds", "-pie", "-fPIE")
        # Each CPU's timer has a phase of its own.
        cpu = max(os.sched_getaffinity(0))
        self._pid = workloads.hold(cgroup, self._program, self._log, cpu=cpu).go().pid
        with open(self._program, "rb") as file:
            symbols = ELFFile(file).get_section_by_name(".symtab")
            found = [symbols.get_symbol_by_name(name)[0] for name in ("zero", "one")]
        self._digits = [range(s["st_value"], s["st_value"] + s["st_size"]) for s in found]

    def rounds(self):
        lines = (map(int, line.split()) for line in self._log.read_text().split("\n")[:-1])
        return [
            Round(number, *(ns / 1e9 for ns in times_ns), runs, preemptions)
            for number, *times_ns, runs, preemptions in lines
        ]

    def by_round(self, profile):
        """Goes by offsets, so that a stack which was stored before it had names counts too."""
        totals = Counter()
        for interval in profile.intervals:
            for stack, count in interval.counts.items():
                bits = "".join(
                    str(digit)
                    for frame in stack.frames
                    for digit, offsets in enumerate(self._digits)
                    if frame.binary == self._program and frame.offset in offsets
                )
                if stack.pid == self._pid and len(bits) == _BITS and stack.state != RUNNABLE:
                    totals[int(bits, 2)] += count
        return totals
