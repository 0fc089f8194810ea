"""`fleetprof`, with its wall clock off by the nanoseconds in a file that may change as it runs.

Usage: python -m tests.faults.wrong_clock FILE ARGUMENT...
"""

import mmap
import runpy
import struct
import sys
import time

OFFSET = struct.Struct("q")


def _install(path):
    with open(path, "rb") as file:
        shared = mmap.mmap(file.fileno(), OFFSET.size, prot=mmap.PROT_READ)
    offset_ns, true_ns = memoryview(shared).cast(OFFSET.format), time.time_ns

    def wrong_s():
        # gRPC's core reads the true clock in C, and compares it with its Python side's deadlines.
        is_grpc = sys._getframe(1).f_globals.get("__name__", "").startswith("grpc")
        return (true_ns() if is_grpc else time.time_ns()) / 1e9

    time.time_ns = lambda: true_ns() + offset_ns[0]
    time.time = wrong_s


if __name__ == "__main__":
    _install(sys.argv.pop(1))
    runpy.run_module("fleetprof_cli", run_name="__main__")
