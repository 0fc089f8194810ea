"""Programs that are on a CPU: how many of their stacks are whole, from the first sample on."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import programs
from benchmarks.bench import Row
from benchmarks.programs import SOURCES, compile_c
from benchmarks.solo import Ground
from benchmarks.whole.captures import (
    HZ,
    IS_EMULATED,
    Agent,
    Capture,
    cache_without_tables,
    new_folder,
    perf,
    record,
)
from benchmarks.whole.judge import Shape, Tally, judge
from fleetprof.errors import FleetprofError
from fleetprof.profiles.model import FrameKind

_FEWEST_SAMPLES = 50
_PERF_S, _WARMING_S = 2, 2
_SHOWN_FAULTS, _SHOWN_FRAMES = 5, 8

_BRIEF_PYTHON = """
import json, time
def encode():
    return json.dumps([{"item": i, "price": i / 7} for i in range(300)])
def handle():
    return sorted(json.loads(encode()), key=lambda each: -each["price"])
def serve(until_s):
    while time.monotonic() < until_s:
        handle()
serve(time.monotonic() + 0.9)
"""
_PIPELINES = """
while :; do
    seq 2000 | sort -r | grep 7 | sed s/1/one/ | cut -c 2- | gzip | wc -c
    ls -l /usr/bin | head -n 50 | tr a-z A-Z | sha256sum
done >/dev/null
"""
_BUSY_SECOND = "0.5"
"""The CPU time that a program gets in a second, beside a spinning one."""
_SPLIT = Shape(("main", "split"))
_GREENLET = tuple(
    f"greenlet::UserGreenlet::{name}" for name in ("g_initialstub", "inner_bootstrap")
)


class Case(NamedTuple):
    what: str
    make: Callable[[Path], list[str]]
    """Builds in a folder what it needs, and returns its command."""
    seconds: int
    """For how long it is captured."""
    least: float
    shape: Shape = Shape()
    starts_first: bool = True
    """Otherwise it starts under the profiler's eyes."""
    is_python: bool = False
    is_warm: bool = False
    under_agent_too: bool = False


def _c(source: str, *arguments: str) -> Callable[[Path], list[str]]:
    flags = ("-fno-optimize-sibling-calls",)
    return lambda folder: [compile_c(source, folder / Path(source).stem, *flags), *arguments]


def _thread_exec(folder: Path) -> list[str]:
    return [*_c("entries.c", "thread-exec")(folder), *_c("shapes.c", "split")(folder)]


def _command(*argv: str) -> Callable[[Path], list[str]]:
    return lambda _folder: list(argv)


CASES = {
    "c": Case(
        "12 s of a new C binary", _c("shapes.c", "split"), 12, 0.995, _SPLIT, under_agent_too=True
    ),
    "gevent": Case(
        "12 s of a gevent program",
        _command(sys.executable, str(SOURCES / "greenlets.py")),
        12,
        0.995,
        Shape(("serve", "serve.<locals>.<genexpr>"), _GREENLET),
        is_python=True,
        under_agent_too=True,
    ),
    "brief-c": Case(
        "a C program of one second",
        _c("shapes.c", "split", "0", _BUSY_SECOND),
        30,
        0.99,
        _SPLIT,
        starts_first=False,
        under_agent_too=True,
    ),
    "brief-python": Case(
        "a Python program of one second",
        _command("/usr/bin/python3", "-c", _BRIEF_PYTHON),
        30,
        0.99,
        Shape(("serve", "handle", "encode")),
        starts_first=False,
        is_python=True,
        under_agent_too=True,
    ),
    "pipelines": Case(
        "shell pipelines, warm cache",
        _command("sh", "-c", _PIPELINES),
        6,
        0.95,
        is_warm=True,
        under_agent_too=True,
    ),
    "openssl": Case(
        "`openssl speed rsa2048`",
        _command("openssl", "speed", "-seconds", "2", "rsa2048"),
        30,
        0.995,
        starts_first=False,
    ),
    "node": Case("Node.js", lambda folder: programs.node(folder).argv, 4, 0.99, starts_first=False),
    "exec": Case(
        "an exec from a second thread", _thread_exec, 3, 0.995, _SPLIT, starts_first=False
    ),
    "fiber": Case(
        "a fiber",
        _c("entries.c", "fiber"),
        3,
        0.995,
        Shape(("in_fiber", "serve", "leaf"), ("in_fiber",)),
    ),
    "moved": Case(
        "code moved to anonymous memory",
        _c("moved_code.c", "all"),
        3,
        0.995,
        Shape(("main", "serve", "leaf")),
    ),
}


def measure(case: Case, ground: Ground, shows_faults: bool) -> Iterator[Row]:
    argv = case.make(new_folder(ground))
    # The program that reads Python may be compiled while samples wait for it.
    new_cache = new_folder if case.is_python else cache_without_tables
    warm = new_cache(ground)
    if case.is_warm:
        record(ground, warm, [f"--hz={HZ}", f"--duration={_WARMING_S}s", "--", *argv])
    ways = {"`record`": _by_record}
    if case.under_agent_too and not IS_EMULATED:
        ways["an agent"] = _by_agent
    for way, take in ways.items():
        capture = take(case, argv, ground, warm if case.is_warm else new_cache(ground))
        tally = judge(capture.counts, case.shape, capture.dropped)
        yield _row(f"{case.what}: {way}", case, tally, len(capture.pids))
        if shows_faults:
            _print_faults(tally)
    yield _by_perf(case, argv, ground)


def _running(
    ground: Ground, argv: list[str]
) -> contextlib.AbstractContextManager["subprocess.Popen[bytes]"]:
    return ground.running(argv, "target", stdout=subprocess.DEVNULL)


def _by_record(case: Case, argv: list[str], ground: Ground, cache: Path) -> Capture:
    flags = [f"--hz={HZ}", f"--duration={case.seconds}s"]
    if not case.starts_first:
        return record(ground, cache, [*flags, "--", *argv])
    with _running(ground, argv):
        return record(ground, cache, [*flags, f"--cgroup={ground.root}/target"])


def _by_agent(case: Case, argv: list[str], ground: Ground, cache: Path) -> Capture:
    with Agent(ground, cache) as agent:
        if not case.starts_first:
            agent.assign(sampling={"frequencyHz": HZ})
        with _running(ground, argv) as process:
            if case.starts_first:
                agent.assign(sampling={"frequencyHz": HZ})
                time.sleep(case.seconds)
            else:
                process.wait(case.seconds)
        return agent.capture()


def _by_perf(case: Case, argv: list[str], ground: Ground) -> Row:
    what = f"{case.what}: perf"
    seconds = _PERF_S if case.starts_first else case.seconds
    try:
        counts, size_bytes = perf(
            ground, seconds, ["--event=cpu-clock", f"--freq={HZ}", "--", *argv]
        )
    except FleetprofError as error:
        return Row(what, f"not measured: {error}")
    tally = judge(counts, case.shape)
    total = max(tally.total, 1)
    return Row(
        what, f"{tally.whole / total:.1%} of {total:,} whole, {size_bytes // total:,} bytes each"
    )


def _row(what: str, case: Case, tally: Tally, processes: int) -> Row:
    frames = max(tally.frames, 1)
    shares = {"whole": tally.whole / max(tally.total, 1)}
    if case.is_python:
        shares["with Python frames"] = tally.with_python / max(tally.in_python, 1)
    elif case.shape.calls:
        shares["of frames named"] = tally.named_frames / frames
    elif case.is_warm:
        shares["of frames in a known file"] = tally.placed_frames / frames
    figures = ", ".join(f"{share:.2%} {name}" for name, share in shares.items())
    if case.is_warm:
        figures += f" ({tally.named_frames / frames:.0%} named)"
    sampled = f"{tally.total:,} samples" + (f" of {processes:,} processes" if processes > 1 else "")
    is_met = min(shares.values()) >= case.least and tally.total >= _FEWEST_SAMPLES
    return Row(
        what,
        f"{sampled}: {figures}, {tally.falsely_complete} falsely complete",
        f"{100 * case.least:g}%, and none false",
        is_met and not tally.falsely_complete,
    )


def _print_faults(tally: Tally) -> None:
    """The commonest of each kind, from the root on, and with the kernel's frames cut short."""
    shown: dict[str, int] = {}
    for (fault, frames), count in tally.faults.most_common():
        user = [each.name for each in reversed(frames) if each.kind != FrameKind.KERNEL]
        kernel = [each.name for each in reversed(frames) if each.kind == FrameKind.KERNEL]
        if len(user) > _SHOWN_FRAMES:
            user[_SHOWN_FRAMES // 2 : -_SHOWN_FRAMES // 2] = ["..."]
        line = f"{fault}: {';'.join(user)} {';'.join(kernel[2:4])}"
        shown[line] = shown.get(line, 0) + count
    kinds: dict[str, list[str]] = {}
    for line in sorted(shown, key=shown.__getitem__, reverse=True):
        kinds.setdefault(line.partition(":")[0], []).append(line)
    for lines in kinds.values():
        for line in lines[:_SHOWN_FAULTS]:
            print(f"{shown[line]:6} {line}", file=sys.stderr)
