"""What sampling really costs, measured without the agent's help.

Pinned C processes sum the gaps in their own clocks. The benchmark borrows the agent's timers and
switches them on and off in shuffled pairs of short windows; the median difference is the share of a
busy CPU that sampling takes. To that it adds the agent's CPU time as the kernel reports it.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import build_workload, process_cpu_ns
from benchmarks.solo import Ground, SoloAgent
from fleetprof.api import agent_pb2
from fleetprof.verdict.figures import target_slowdown

_WINDOWS, _WINDOW_S, _ROUNDS = 1024, 0.02, 30
_STEADY_INTERVALS = 3
_PIDFD_GETFD, _IOC_ENABLE, _IOC_DISABLE = 438, 0x2400, 0x2401
SPINNER = Path("benchmarks/spinner.c")
CPUS = sorted(os.sched_getaffinity(0))


class Comparison(NamedTuple):
    reported_tax: float
    true_tax: float
    reported_slowdown: float | None
    true_slowdown: float


@contextlib.contextmanager
def spinners(
    ground: Ground, cgroup: str, cpus: Sequence[int], depth: int, program: Path | None = None
) -> Iterator[list[memoryview]]:
    """Yields the memory that each shares: the window's number, then two totals for each window."""
    program = program or ground.folder / "spinner"
    if not program.exists():
        build_workload(SPINNER, ground.folder)
    with contextlib.ExitStack() as stack:
        accounts = []
        for cpu in cpus:
            path = ground.folder / f"books-{cpu}"
            path.write_bytes(bytes(16 * (_WINDOWS + 1)))
            with path.open("r+b") as file:
                accounts.append(memoryview(mmap.mmap(file.fileno(), 0)).cast("q"))
            stack.enter_context(ground.running([program, path, depth], cgroup, cpu))
        while not all(each[2] for each in accounts):
            time.sleep(0.01)
        yield accounts


def compare(agent: SoloAgent, accounts: Sequence[memoryview], **spec: object) -> Comparison:
    """The truth is felt before and after the time that the agent measures, since it drifts."""
    agent.assign(**spec)
    before = felt_in_pairs(agent.pid, accounts)
    agent.assign(**spec)
    report, agent_cores = steady_report(agent, _STEADY_INTERVALS)
    after = felt_in_pairs(agent.pid, accounts)
    pairs = [a + b for a, b in zip(before, after, strict=True)]
    return against_truth(agent, report, agent_cores, pairs)


def steady_report(agent: SoloAgent, intervals: int) -> tuple[agent_pb2.PolicyReport, float]:
    """The report so many intervals on, and the cores that the kernel says the agent used."""
    started_ns, started_cpu_ns = time.monotonic_ns(), process_cpu_ns(agent.pid, children=False)
    reports = [agent.next_report() for _ in range(intervals)]
    spent_ns = process_cpu_ns(agent.pid, children=False) - started_cpu_ns
    return reports[-1], spent_ns / (time.monotonic_ns() - started_ns)


def against_truth(
    agent: SoloAgent,
    report: agent_pb2.PolicyReport,
    agent_cores: float,
    pairs: Sequence[Sequence[float]],
) -> Comparison:
    felt = [statistics.median(each) for each in pairs]
    return Comparison(
        agent.steady_tax(report),
        (sum(felt) + agent_cores) / (os.cpu_count() or 1),
        target_slowdown(report.measurement),
        statistics.mean(felt),
    )


def felt_in_pairs(agent_pid: int, accounts: Sequence[memoryview]) -> list[list[float]]:
    """For each spinner, the share of its time that sampling took in each pair of windows."""
    with borrowed_timers(agent_pid) as timers:
        return felt_in_turns([timers], accounts)[0]


def felt_in_turns(
    profilers: Sequence[Sequence[int]], accounts: Sequence[memoryview]
) -> list[list[list[float]]]:
    """For each profiler's timers and each spinner, the share of time taken in each round.

    A round has one window for each profiler and one for none, in a shuffled order.
    """
    turns, rounds = len(profilers) + 1, []
    for book in accounts:
        book[4:] = memoryview(bytes(8 * (len(book) - 4))).cast("q")
    for first in range(1, turns * _ROUNDS, turns):
        rounds.append(random.sample(range(first, first + turns), turns))
        for window in range(first, first + turns):
            _enter(accounts, 0)
            for timers, own in zip(profilers, rounds[-1][1:], strict=True):
                _switch(timers, window == own)
            _enter(accounts, window)
            time.sleep(_WINDOW_S)
    _enter(accounts, 0)
    for timers in profilers:
        _switch(timers, True)

    def lost(book: memoryview, window: int) -> float:
        return book[2 * window + 3] / max(book[2 * window + 2], 1)

    return [
        [[lost(book, each[turn]) - lost(book, each[0]) for each in rounds] for book in accounts]
        for turn in range(1, turns)
    ]


def _switch(timers: Sequence[int], on: bool) -> None:
    for timer in timers:
        fcntl.ioctl(timer, _IOC_ENABLE if on else _IOC_DISABLE)


def _enter(accounts: Sequence[memoryview], window: int) -> None:
    for book in accounts:
        book[0] = window


@contextlib.contextmanager
def borrowed_timers(pid: int) -> Iterator[list[int]]:
    with contextlib.ExitStack() as stack:
        process = os.pidfd_open(pid)
        stack.callback(os.close, process)
        timers = []
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "perf_event" in os.readlink(link):
                    fd = ctypes.CDLL(None).syscall(_PIDFD_GETFD, process, int(link.name), 0)
                    if fd >= 0:
                        stack.callback(os.close, fd)
                        timers.append(fd)
        if not timers:
            raise RuntimeError(f"process {pid} has no timer that could be borrowed")
        yield timers
