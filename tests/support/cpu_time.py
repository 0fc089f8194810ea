"""How long a workload held a CPU, on a virtual machine whose host takes time away.

The kernel leaves stolen time out of a process's CPU time. A timer runs on through it, and gives one
tick for each theft, however long. So the ticks that a workload is due lie between its CPU time's
worth, and that plus the stolen time's.
"""

import os
from pathlib import Path

import pytest


def stolen_so_far_s():
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


class CpuTime(float):
    """CPU seconds, with what was stolen from the whole machine meanwhile."""

    def __new__(cls, seconds, stolen_s):
        self = super().__new__(cls, seconds)
        self.stolen_s = stolen_s
        return self

    def __add__(self, other):
        return CpuTime(float(self) + float(other), self.stolen_s + getattr(other, "stolen_s", 0))

    __radd__ = __add__

    def ticks(self, hz, rel):
        """Equals a count within `rel` of what is due."""
        least, most = hz * self * (1 - rel), hz * (self * (1 + rel) + self.stolen_s)
        return pytest.approx((least + most) / 2, abs=(most - least) / 2)

    def seconds(self, rel):
        return self.ticks(1, rel)
