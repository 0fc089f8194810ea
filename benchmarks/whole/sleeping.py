"""Threads that blocked before the capture began: are all there, for all of it, as gdb sees them?"""

import contextlib
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Row
from benchmarks.programs import compile_c
from benchmarks.solo import Ground
from benchmarks.whole.binaries import place_of
from benchmarks.whole.captures import Agent, Capture, cache_without_tables, new_folder, perf, record
from fleetprof.errors import FleetprofError
from fleetprof.profiles.model import FrameKind
from tools import host
from tools.waiting import wait_for

_SECONDS, _MOST_ERROR = 3, 0.02
_HUNG_THREADS = 3
_GDB = (
    *("gdb", "--batch", "--nx", "-iex", "set debuginfod enabled off"),
    *("-iex", "set debug-file-directory /nonexistent"),
    *("-ex", "set backtrace past-main on"),
    *("-ex", "thread apply all frame apply all -q print/x $pc"),
)
"""With no debug information, it adds no frames for inlined functions or tail calls."""

_Places = tuple[tuple[str, int], ...]
"""Each frame's file and offset, leaf first."""


def deadlock(ground: Ground, is_alone: bool = True) -> Iterator[Row]:
    what = "a deadlock" if is_alone else "a deadlock beside a live thread"
    with _hung(ground, "deadlock" if is_alone else "beside") as (pid, threads):
        flags = ["--profiles=OffCPU", f"--duration={_SECONDS}s", f"--pid={pid}"]
        capture = record(ground, cache_without_tables(ground), flags)
        try:
            switches = ["--event=context-switches", "--count=1", f"--tid={','.join(threads)}"]
            seen = f"{perf(ground, 1, switches)[0].total()} samples of them"
        except FleetprofError as error:
            seen = f"not measured: {error}"
        yield _against_gdb(f"{what}: `record`", capture, _SECONDS * 1e9, pid, threads)
        yield Row(f"{what}: perf", seen)


def edit(ground: Ground) -> Iterator[Row]:
    with (
        _hung(ground, "deadlock") as (pid, threads),
        Agent(ground, cache_without_tables(ground)) as agent,
    ):
        agent.assign(profiles=["OffCPU"])
        started_ns = time.monotonic_ns()
        for change in ({"offCPU": {"minBlock": "5ms"}}, {"sampling": {"stackDepth": 64}}):
            time.sleep(_SECONDS / 2)
            agent.assign(profiles=["OffCPU"], **change)
        time.sleep(_SECONDS / 2)
        lasted_ns = time.monotonic_ns() - started_ns
        what = "a deadlock, through two edits of the policy: an agent"
        yield _against_gdb(what, agent.capture(), lasted_ns, pid, threads)


@contextlib.contextmanager
def _hung(ground: Ground, shape: str) -> Iterator[tuple[int, list[str]]]:
    """The process, and those of its threads that wait for ever."""
    program = compile_c("hung.c", new_folder(ground) / "hung")
    with ground.running([program, shape], "target") as process:

        def hung() -> list[str]:
            threads = Path(f"/proc/{process.pid}/task").iterdir()
            waiting = [each.name for each in threads if "(stuck) S" in (each / "stat").read_text()]
            return waiting if len(waiting) == _HUNG_THREADS else []

        yield process.pid, wait_for(hung, what="the deadlock")


def _against_gdb(
    what: str, capture: Capture, lasted_ns: float, pid: int, threads: list[str]
) -> Row:
    """gdb comes last, since it wakes the threads. `lasted_ns` is by the benchmark's own clock."""
    try:
        expected = Counter(stack for tid, stack in _backtraces(pid).items() if tid in threads)
    except FleetprofError as error:
        return Row(what, f"not measured: {error}")
    blocked_ns = Counter[_Places]()
    for frames, weight_ns in capture.counts.items():
        user = (each for each in frames if each.kind != FrameKind.KERNEL)
        blocked_ns[tuple((each.binary, each.offset) for each in user)] += weight_ns
    found = sum(count for stack, count in expected.items() if blocked_ns[stack])
    shares = [blocked_ns[stack] / count / capture.duration_ns for stack, count in expected.items()]
    is_long_enough = capture.duration_ns >= (1 - _MOST_ERROR) * lasted_ns
    return Row(
        what,
        f"{found} of {len(threads)} hung threads with gdb's frames, for {min(shares):.1%} to "
        f"{max(shares):.1%} of {capture.duration_ns / 1e9:.1f} s",
        f"all, for all of it within {_MOST_ERROR:.0%}",
        found == len(threads)
        and is_long_enough
        and all(abs(share - 1) <= _MOST_ERROR for share in shares),
    )


def _backtraces(pid: int) -> dict[str, _Places]:
    """By thread. A profile has a caller's address within its call, and gdb the one after it."""
    text = host.run([*_GDB, f"--pid={pid}"], timeout_s=600).stdout
    return {
        re.findall(r"LWP (\d+)", thread)[0]: tuple(
            place_of(int(address, 16) - (depth > 0), pid)
            for depth, address in enumerate(re.findall(r"= (0x\w+)", thread))
        )
        for thread in text.split("\nThread ")[1:]
    }
