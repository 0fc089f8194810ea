"""Generators for a child process to run. It imports them through PYTHONPATH."""

import os
import signal
import time


def each_of(items):
    yield from items


def spin_then_hang(cpu_s):
    while time.process_time() < cpu_s:
        sum(range(10_000))
    yield "spun"
    signal.pause()


def crash_after(result, signal_number):
    yield result
    os.kill(os.getpid(), signal_number)


def can_allocate(sizes):
    for size in sizes:
        try:
            yield len(bytearray(size)) == size
        except MemoryError:
            yield False
