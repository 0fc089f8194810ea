"""Joins a cgroup, spins for some milliseconds of CPU time in one of several ways, and is gone.

It joins and exits from Python code, so every sample of that cgroup that has a user stack ran some.
"""

import os
import sys
import time


def spin():
    until_s = time.thread_time() + int(MILLISECONDS) / 1000
    while time.thread_time() < until_s:
        for _ in range(5000):
            pass


def key(_):
    spin()


def work():
    """By way of C, so that the frames lie in two runs among the native ones."""
    os.write(PROCS, b"0")
    sorted([0], key=key)
    os._exit(0)


def plain():
    work()


def forked():
    if not os.fork():
        work()
    os.wait()


def threaded():
    import _thread

    _thread.start_new_thread(work, ())
    time.sleep(3600)


def awaited():
    import asyncio

    async def task():
        await asyncio.sleep(0)
        work()

    asyncio.run(task())


def in_greenlet():
    import gevent

    def start(depth):
        return next(map(start, [depth - 1])) if depth else gevent.spawn(work).join()

    start(3)


def in_subinterpreter():
    import _xxsubinterpreters as interpreters

    source = "import sys, runpy; sys.argv = {0!r}; runpy.run_path(sys.argv[0])"
    interpreters.run_string(interpreters.create(), source.format([*sys.argv[:-1], "plain"]))


PATH, MILLISECONDS, WAY = sys.argv[1:]
PROCS = os.open(PATH, os.O_WRONLY)
globals()[WAY]()
