"""Three ways to profile a program: `fleetprof record`, an agent's engine, and perf."""

import contextlib
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.solo import Ground
from benchmarks.whole.judge import Frames
from fleetprof.api.policy import parse_spec
from fleetprof.errors import FleetprofError
from fleetprof.profiles.model import Frame, FrameKind, Interval
from fleetprof.profiles.pprof import read_profile
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.engine.loop import Engine
from fleetprof_agent.engine.options import Options
from fleetprof_agent.engine.snapshot import Snapshot
from fleetprof_agent.worker.disk import DiskCache
from tools import host
from tools.localcluster.daemons import FLEETPROF
from tools.waiting import wait_for

IS_EMULATED = "FLEETPROF_GUEST" in os.environ
HZ = 199 if IS_EMULATED else 499

_EMULATED_FLEETPROF = (sys.executable, "-m", "tests.support.emulation")
_PATIENCE_S, _EMULATED_SLOWNESS = 900, 5
_CACHED = "fleetprof/tables"
_FLAGGED = 3
"""The exit status for a budget that was exceeded, or for drops. Those count against a share."""
_PERF_FRAME = re.compile(r"(?m)^\s+([0-9a-f]+) (.*) \((.*)\)$")
_KERNEL_HALF = 1 << 63


class Capture(NamedTuple):
    counts: Counter[Frames]
    dropped: int
    duration_ns: int
    pids: set[int]

    @staticmethod
    def of(intervals: Iterable[Interval]) -> "Capture":
        counts, dropped, duration_ns, pids = Counter[Frames](), 0, 0, set[int]()
        for interval in intervals:
            dropped += interval.ledger.dropped
            duration_ns += interval.duration_ns
            for stack, count in interval.counts.items():
                counts[stack.frames] += count
                pids.add(stack.pid)
        return Capture(counts, dropped, duration_ns, pids)


def new_folder(ground: Ground) -> Path:
    return Path(tempfile.mkdtemp(dir=ground.folder))


def cache_without_tables(ground: Ground) -> Path:
    """With the BPF programs that have been compiled so far: that is done before any sample."""
    compiled = {path.name: path for path in ground.folder.glob(f"*/{_CACHED}/programs-*")}
    cache = new_folder(ground)
    (cache / _CACHED).mkdir(0o700, parents=True)
    for path in compiled.values():
        shutil.copy(path, cache / _CACHED)
    return cache


def record(ground: Ground, cache: Path, arguments: Sequence[object]) -> Capture:
    out = tempfile.mkdtemp(dir=ground.folder)
    argv = ["env", f"XDG_CACHE_HOME={cache}", *(_EMULATED_FLEETPROF if IS_EMULATED else FLEETPROF)]
    argv += ["record", f"--cgroup-root={ground.root}", f"--out={out}", *map(str, arguments)]
    ended = host.run(argv, cwd=host.CHECKOUT, timeout_s=_PATIENCE_S, check=False)
    if ended.returncode not in (0, _FLAGGED):
        raise FleetprofError(f"fleetprof record failed: {ended.stderr}")
    (path,) = Path(out).glob("*.pb.gz")
    return Capture.of(read_profile(path).intervals)


class Agent(contextlib.ExitStack):
    """An engine with a node's defaults, so that budgets pace its reading of binaries.

    It has one policy, for the cgroup `target`.
    """

    def __init__(self, ground: Ground, cache: Path) -> None:
        super().__init__()
        self._target = {"cgroups": [f"{ground.root}/target"]}
        self._generation = 0
        self._intervals: list[Interval] = []
        self._snapshots: queue.Queue[Snapshot] = queue.Queue()
        options = Options(ground.root, disk_cache=DiskCache(cache / _CACHED))
        self._engine = Engine(options, self._keep, self._snapshots.put)
        self._engine.start([])
        self.callback(self._engine.finished.result)
        self.callback(self._engine.stop, 0)

    def assign(self, **spec: object) -> None:
        """Returns once it is in force."""
        self._generation += 1
        parsed = parse_spec({"target": self._target, **spec})
        self._engine.assign([AssignedPolicy("bench", "bench", self._generation, parsed)])
        while not any(
            each.generation == self._generation
            for each in self._snapshots.get(timeout=_PATIENCE_S).report.policies
        ):
            pass

    def capture(self) -> Capture:
        """All that it has sampled, as a fetch would have it written."""
        self._engine.flush("bench").result(_PATIENCE_S)
        return Capture.of(self._intervals[:])

    def _keep(self, _policy: str, interval: Interval) -> None:
        self._intervals.append(interval)


def perf(
    ground: Ground, seconds: float, arguments: Sequence[object]
) -> tuple[Counter[Frames], int]:
    """Its stacks, and the size of its file. It copies its default of 8 KB of each stack.

    Give it a program itself: behind a wrapper's exec, it confuses the old libc with the new one.
    """
    data = ground.folder / f"perf-{time.monotonic_ns()}.data"
    argv = ["perf", "record", "--call-graph=dwarf", "--no-buildid", f"--output={data}", *arguments]
    with ground.running(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: process.poll() is not None or data.exists(), _PATIENCE_S)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds * (_EMULATED_SLOWNESS if IS_EMULATED else 1))
        process.send_signal(signal.SIGINT)
        process.wait(_PATIENCE_S)
    script = ["perf", "script", "--no-inline", "--fields=pid,ip,sym,dso", f"--input={data}"]
    samples = host.run(script, timeout_s=_PATIENCE_S).stdout.split("\n\n")
    size_bytes = data.stat().st_size
    data.unlink()
    return Counter(_perf_frames(each) for each in samples if each.strip()), size_bytes


def _perf_frames(sample: str) -> Frames:
    """An address of all ones is how it says that it could go no further."""
    return tuple(
        Frame(name, FrameKind.KERNEL if at >= _KERNEL_HALF else FrameKind.NATIVE, binary, offset=at)
        for address, name, binary in _PERF_FRAME.findall(sample)
        if (at := int(address, 16)) != 2**64 - 1
    )
