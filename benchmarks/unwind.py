"""Unwinding by table: how complete it is, and what it costs to prepare and to run."""

import contextlib
import queue
import shutil
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.bench import Row
from benchmarks.programs import PROGRAMS, Program, compile_c
from benchmarks.solo import Ground, SoloAgent
from benchmarks.truth import CPUS, felt_in_pairs, spinners
from fleetprof.api.policy import parse_spec
from fleetprof.errors import FleetprofError
from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Interval, Stack
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.engine.loop import Engine
from fleetprof_agent.engine.options import Options
from tools import host

_HZ, _FELT_HZ, _FRAMES = 997, 4999, 32
_NEW_PROCESSES = 9
_FLAG_NOTHING = {"maxCPUTax": "100%", "maxTargetSlowdown": "100%"}
_TARGETS = {"libc.so.6": (0.3, None), "node": (4, 150)}
"""Seconds, and megabytes."""

# Each is a process of its own, which prints the CPU time of the work and its peak memory.
_MEASURED = """
import re, sys, time
{imports}
started_s = time.process_time()
with open(sys.argv[1], "rb") as stream:
    {work}
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.process_time() - started_s, int(peak) / 1e3)
"""
_OURS = _MEASURED.format(
    imports="from fleetprof_agent.runtimes.binaries import unwind_table",
    work="unwind_table(stream)",
)
_PYELFTOOLS = _MEASURED.format(
    imports="import contextlib; from elftools.elf.elffile import ELFFile",
    work="""for entry in ELFFile(stream).get_dwarf_info(follow_links=False).EH_CFI_entries():
        with contextlib.suppress(Exception):
            entry.get_decoded()""",
)


def run() -> Iterator[Row]:
    yield from _tables()
    with Ground() as ground:
        with _Sampling(ground) as sampling:
            for name, make in PROGRAMS.items():
                (ground.folder / name).mkdir()
                try:
                    program = make(ground.folder / name)
                except FleetprofError as error:
                    yield Row(f"complete stacks: {name}", f"not measured: {error}")
                else:
                    yield _completeness(name, program, ground, sampling)
            yield _new_process(ground, sampling.intervals)
        yield from _felt_cost(ground)


def _tables() -> Iterator[Row]:
    mapped = Path("/proc/self/maps").read_text().split()
    paths = {"libc.so.6": next(each for each in mapped if each.endswith("/libc.so.6"))}
    if node := shutil.which("node"):
        # Debian's is a small program, with all of its code in a library.
        linked = [each for each in host.run(["ldd", node]).stdout.split() if "/libnode." in each]
        paths["node"] = linked[0] if linked else node
    for name, path in paths.items():
        (ours_s, ours_mb), (theirs_s, theirs_mb) = (
            map(float, host.run([sys.executable, "-c", code, path], timeout_s=900).stdout.split())
            for code in (_OURS, _PYELFTOOLS)
        )
        most_s, most_mb = _TARGETS[name]
        yield Row(
            f"the table of `{name}`",
            f"{ours_s:.2f} s, {ours_mb:.0f} MB; pyelftools {theirs_s:.1f} s, {theirs_mb:.0f} MB",
            f"under {most_s} s" + (f" and {most_mb} MB" if most_mb else ""),
            ours_s < most_s and ours_mb < (most_mb or float("inf")),
        )


class _Sampling(contextlib.ExitStack):
    """An engine in this process, with one policy for the cgroup `target`."""

    def __init__(self, ground: Ground) -> None:
        super().__init__()
        self.intervals: queue.Queue[Interval] = queue.Queue()
        spec = {
            "target": {"cgroups": [f"{ground.root}/target"]},
            "sampling": {"frequencyHz": _HZ, "stackDepth": 512, "kernelStacks": False},
            "collection": {"interval": "1s", "mode": "Stream"},
        }
        options = Options(ground.root, max_node_tax=1.0)
        self._engine = Engine(options, self._keep, lambda _snapshot: None)
        self._engine.start([AssignedPolicy("bench", "bench", 1, parse_spec(spec))])
        self.callback(self._engine.finished.result)
        self.callback(self._engine.stop, 0)

    def _keep(self, _policy: str, interval: Interval) -> None:
        self.intervals.put(interval)


def _completeness(name: str, program: Program, ground: Ground, sampling: _Sampling) -> Row:
    """From its first sample on."""
    counts: Counter[bool] = Counter()
    started_ns = time.time_ns()
    with ground.running(program.argv, "target"):
        while counts.total() < 1000:
            for stack, samples in sampling.intervals.get(timeout=120).timeline.items():
                if stack.process == program.process:
                    is_complete = stack.frames[-1] not in (INCOMPLETE, TRUNCATED)
                    counts[is_complete] += sum(at > started_ns for at, _ in samples)
    share = counts[True] / counts.total()
    figure = f"{share:.2%} of {counts.total():,}"
    return Row(f"complete stacks: {name}", figure, "at least 99%", share >= 0.99)


def _new_process(ground: Ground, intervals: "queue.Queue[Interval]") -> Row:
    """From just before it is started, to its first sample that came through `qsort` whole."""
    program = compile_c("frameless.c", ground.folder / "newcomer")
    waits_ms = []
    for _ in range(1 + _NEW_PROCESSES):
        started_ns = time.time_ns()
        with ground.running([program, "sort"], "target") as process:
            while not (times := _whole_sorts(intervals.get(timeout=120).timeline, process.pid)):
                pass
        waits_ms.append((min(times) - started_ns) / 1e6)
    known = waits_ms[1:]
    figure = f"{statistics.median(known):.0f} ms, at most {max(known):.0f}"
    what = f"until a new process of a known binary is complete, at {_HZ} Hz"
    return Row(what, figure, "within 200 ms", max(known) <= 200)


def _whole_sorts(timeline: Mapping[Stack, Any], pid: int) -> list[int]:
    return [
        time_ns
        for stack, samples in timeline.items()
        if stack.pid == pid and {"compare", "main"} <= {frame.name for frame in stack.frames}
        for time_ns, _ in samples
    ]


def _felt_cost(ground: Ground) -> Iterator[Row]:
    """The spinner keeps frame pointers, so both ways read the same frames of one process."""
    shares: dict[str, list[float]] = {"FramePointer": [], "Dwarf": []}
    with contextlib.ExitStack() as stack:
        agent = SoloAgent(ground, stack, max_node_tax="100%")
        accounts = stack.enter_context(spinners(ground, "target", CPUS[-1:], 130))
        for mode in [*shares] * 3:
            sampling = {"frequencyHz": _FELT_HZ, "stackDepth": _FRAMES, "unwind": mode}
            agent.assign(sampling=sampling, budget=_FLAG_NOTHING)
            # Under Dwarf, only a walk with all of its tables gets as far as the depth.
            while not agent.next_report().measurement.truncated:
                pass
            shares[mode] += felt_in_pairs(agent.pid, accounts)[0]
    pointers_us, tables_us = (statistics.median(each) / _FELT_HZ * 1e6 for each in shares.values())
    yield Row(
        f"felt cost of a sample of {_FRAMES} frames, by table",
        f"{tables_us:.1f} µs against {pointers_us:.1f}: {tables_us / pointers_us:.2f} times",
        "at most 1.6 times that by frame pointers",
        tables_us <= 1.6 * pointers_us,
    )
