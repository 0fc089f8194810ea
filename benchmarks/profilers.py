"""The profilers that benchmarks/peers.py compares, each sampling one process at one rate.

They run on the first CPU and the workload on the last, so that no time is counted twice.
"""

import contextlib
import os
import platform
import re
import shutil
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from benchmarks.bench import process_cpu_ns
from benchmarks.solo import Ground, SoloAgent
from benchmarks.truth import CPUS, borrowed_timers
from fleetprof.verdict.figures import ledger_of
from fleetprof_agent.collectors.oncpu.timers import period_ns
from tools import host
from tools.debian import unpack, unpacked_package
from tools.idle_timer import idle_timer
from tools.waiting import wait_for

HZ = 4999
_SHORT_S, _LONG_S = 0.3, 5.3


class Work(NamedTuple):
    """A profiler's own CPU time, and what it made with it."""

    cpu_ns: int
    samples: int
    complete: int
    lost: int


class Profiler(Protocol):
    def timers(self) -> contextlib.AbstractContextManager[list[int]]:
        """Descriptors that switch its sampling on and off, while it samples."""

    def steady_work(self) -> Work:
        """Over a stretch of sampling, up to named stacks, and without its start-up."""


class BareTimer:
    """The floor: the same timer, with a program that only returns."""

    @contextlib.contextmanager
    def timers(self) -> Iterator[list[int]]:
        with idle_timer(HZ, CPUS[-1]), borrowed_timers(os.getpid()) as timers:
            yield timers

    def steady_work(self) -> Work:
        return Work(0, 0, 0, 0)


class Fleetprof:
    """A real agent, with the default interval. It writes each interval's profile to disk."""

    def __init__(self, ground: Ground, unwind: str, cgroup: str = "target") -> None:
        self._ground, self._is_filtered = ground, cgroup != "target"
        self._agent = SoloAgent(ground, ground, max_node_tax="100%", cpu=CPUS[0])
        self._spec: dict[str, Any] = {
            "target": {"cgroups": [f"{ground.root}/{cgroup}"]},
            "sampling": {"frequencyHz": HZ, "unwind": unwind},
            "budget": {"maxCPUTax": "100%", "maxTargetSlowdown": "100%"},
        }

    @contextlib.contextmanager
    def timers(self) -> Iterator[list[int]]:
        with self._sampling("5m"), borrowed_timers(self._agent.pid) as timers:
            yield timers

    def steady_work(self) -> Work:
        with self._sampling("10s"):
            started_ns = process_cpu_ns(self._agent.pid)
            while not (measured := self._agent.next_report().measurement).cpus:
                pass
            spent_ns = process_cpu_ns(self._agent.pid) - started_ns
        ledger = ledger_of(measured)
        if self._is_filtered:
            return Work(spent_ns, ledger.filtered, 0, ledger.dropped)
        whole = ledger.recorded - measured.incomplete - measured.truncated
        return Work(spent_ns, ledger.recorded, whole, ledger.dropped)

    @contextlib.contextmanager
    def _sampling(self, interval: str) -> Iterator[None]:
        """Short intervals first, until there is nothing left to prepare."""
        self._agent.assign(**self._spec)
        self._agent.wait_until_prepared()
        self._agent.assign(**self._spec, collection={"interval": interval})
        time.sleep(0.1)
        yield
        self._agent.assign(**self._spec, suspend=True)


class _Recorder(ABC):
    """A tool that samples until it is interrupted, and names its stacks afterwards.

    Its steady work is the difference between a long run and a short one.
    """

    def __init__(self, ground: Ground, argv: list[object], **environment: str) -> None:
        self._ground, self._argv, self._environment = ground, argv, {**os.environ, **environment}
        self._output = ground.folder / "recorder.out"

    @contextlib.contextmanager
    def timers(self) -> Iterator[list[int]]:
        with self._started() as process, borrowed_timers(process.pid) as timers:
            yield timers

    def steady_work(self) -> Work:
        short, long = self._run_for(_SHORT_S), self._run_for(_LONG_S)
        return Work(*(more - less for more, less in zip(long, short, strict=True)))

    @abstractmethod
    def _named(self) -> Work:
        """What the run that has just ended gives, and the CPU time that naming it took."""

    @contextlib.contextmanager
    def _started(self) -> Iterator["subprocess.Popen[bytes]"]:
        argv = [*self._argv, "-p", *self._ground.pids("target")]
        with (
            self._output.open("w") as output,
            self._ground.running(
                argv, cpu=CPUS[0], env=self._environment, stdout=output, stderr=output
            ) as process,
        ):
            wait_for(lambda: process.poll() is not None or _is_sampling(process.pid), 120)
            if process.returncode is not None:
                raise RuntimeError(f"{argv[0]} ended: {self._output.read_text()[-1000:]}")
            yield process

    def _run_for(self, seconds: float) -> Work:
        with self._started() as process:
            started_ns = process_cpu_ns(process.pid)
            time.sleep(seconds)
            process.send_signal(signal.SIGINT)
            spent_ns = _cpu_ns_at_exit(process) - started_ns
        named = self._named()
        return named._replace(cpu_ns=named.cpu_ns + spent_ns)


class Perf(_Recorder):
    def __init__(self, ground: Ground, call_graph: str) -> None:
        self._data = ground.folder / "perf.data"
        argv = ["perf", "record", "--event=cpu-clock", f"--count={period_ns(HZ)}"]
        argv += [f"--call-graph={call_graph}", "--no-buildid", f"--output={self._data}"]
        super().__init__(ground, [*argv])

    def _named(self) -> Work:
        # Inlined frames would need debug information, which the others don't read either.
        argv = ["perf", "script", "--no-inline", "--show-lost-events", f"--input={self._data}"]
        with (
            self._output.open("w") as output,
            self._ground.running(argv, cpu=CPUS[0], stdout=output, stderr=output) as process,
        ):
            spent_ns = _cpu_ns_at_exit(process)
        self._data.unlink()
        text = self._output.read_text()
        lost = sum(map(int, re.findall(r"PERF_RECORD_LOST lost (\d+)", text)))
        return Work(spent_ns, text.count(" cpu-clock:"), text.count(" main+0x"), lost)


class BccProfile(_Recorder):
    """Debian's, compiled against Debian's kernel headers."""

    def __init__(self, ground: Ground) -> None:
        script = unpacked_package("bpfcc-tools") / "usr/sbin/profile-bpfcc"
        headers = host.cached("kernel-headers", _fetch_headers) / "merged"
        argv = ["/usr/bin/python3", script, "--folded", "-F", HZ]
        super().__init__(ground, argv, BCC_KERNEL_SOURCE=str(headers))

    def _named(self) -> Work:
        rows = re.findall(r"(?m)^(.*;.*) (\d+)$", self._output.read_text())

        def total(part: str) -> int:
            return sum(int(count) for stack, count in rows if part in stack)

        lost = total("[Missed User Stack]")
        return Work(0, total("") - lost, total(";main;"), lost)


def _fetch_headers(folder: Path) -> None:
    package = f"linux-headers-{'arm64' if platform.machine() == 'aarch64' else 'amd64'}"
    packages = []
    for _ in range(2):  # This architecture's part, which depends on the common one.
        needs = host.run(["apt-cache", "depends", package]).stdout
        packages.append(package := re.findall(r"Depends: (linux-headers-\S+)", needs)[0])
    unpack(packages, folder)
    for tree in folder.glob("usr/src/*"):
        for part in ("include", "arch"):
            shutil.copytree(tree / part, folder / "merged" / part, dirs_exist_ok=True)


def _is_sampling(pid: int) -> bool:
    """It has a timer, and its start-up's work has died down."""
    try:
        with borrowed_timers(pid):
            before_ns = process_cpu_ns(pid)
            time.sleep(0.2)
            return process_cpu_ns(pid) - before_ns < 0.05e9
    except RuntimeError:
        return False


def _cpu_ns_at_exit(process: "subprocess.Popen[bytes]") -> int:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return round((usage.ru_utime + usage.ru_stime) * 1e9)
