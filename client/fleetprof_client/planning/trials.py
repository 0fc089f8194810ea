"""The runs that tell the costs apart, and the arithmetic that takes the costs from them.

Each trial differs from another in one thing, and that thing's cost is the difference. The benchmark
and `plan --measure` run the same ones.
"""

import contextlib
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fleetprof.errors import FleetprofError
from fleetprof.verdict.fitting import WARM_HZ
from fleetprof_client.planning import spinner

_MIN_TICKS = 50
_NEVER_REPEATS = 22


class Trial(NamedTuple):
    frames: int = 8
    bits: int = 0
    """The workload has 2**bits distinct stacks."""
    mode: str = "Aggregate"
    hz: int = WARM_HZ
    interval: str = "5m"
    filtered: bool = False
    """The target sleeps, and the ticks fall on something else."""


class Observed(NamedTuple):
    """Sums over one run."""

    seconds: float
    ticks: int
    samples: int
    interrupt_ns: float
    bpf_ns: float
    agent_ns: float


FILTERED = Trial(filtered=True)
SHALLOW, DEEP = Trial(), Trial(frames=120)
FRESH_SHALLOW, FRESH_DEEP = Trial(24, _NEVER_REPEATS), Trial(120, _NEVER_REPEATS)
STREAM = Trial(mode="Stream")
TRIALS = (FILTERED, SHALLOW, DEEP, FRESH_SHALLOW, FRESH_DEEP, STREAM)


@contextlib.contextmanager
def staged(trial: Trial, spinners: int) -> Iterator[dict[str, Any]]:
    """Starts the trial's processes, and gives the spec of a policy that samples nothing else."""
    machine = os.uname().machine
    if machine not in spinner.CODE:
        raise FleetprofError(
            f"costs can be measured on {' and '.join(spinner.CODE)}, not {machine}"
        )
    with contextlib.ExitStack() as cleanup:

        def start(*arguments: object) -> int:
            argv = [sys.executable, "-I", "-S", *map(str, arguments)]
            pipe = subprocess.PIPE
            process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            assert process.stdout
            if (said := process.stdout.readline()) != b"ready\n":
                cause = (said + process.stdout.read()).decode(errors="replace").strip()
                raise FleetprofError(f"cannot start a workload to measure with: {cause}")
            return process.pid

        pids = [start(spinner.__file__, trial.frames, trial.bits) for _ in range(spinners)]
        if trial.filtered:
            pids = [start("-c", "input('ready\\n')")]
        yield {
            "target": {"pids": pids},
            # Without kernel frames, no run waits for the kernel's symbols to be read.
            "sampling": {
                "frequencyHz": trial.hz,
                "stackDepth": trial.frames,
                "kernelStacks": False,
                "unwind": "FramePointer",
            },
            "collection": {"mode": trial.mode, "interval": trial.interval},
        }


def sampling_costs(seen: Mapping[Trial, Observed]) -> dict[str, float]:
    """The costs that a brief run of each of TRIALS shows."""
    counted = min(each.ticks if trial.filtered else each.samples for trial, each in seen.items())
    if counted < _MIN_TICKS:
        raise FleetprofError(
            f"cannot measure the costs: a trial got {counted} ticks, and needs {_MIN_TICKS}. "
            "The host is too busy, or kernel.perf_event_max_sample_rate too low."
        )
    filter_ns = seen[FILTERED].bpf_ns / seen[FILTERED].ticks

    def bpf_ns(trial: Trial) -> float:
        return (seen[trial].bpf_ns - seen[trial].ticks * filter_ns) / seen[trial].samples

    def agent_ns(trial: Trial) -> float:
        baseline_ns = min(seen[SHALLOW].agent_ns, seen[DEEP].agent_ns)
        return max(seen[trial].agent_ns - baseline_ns, 0) / seen[trial].samples

    costs = {
        "tick_ns": statistics.median(each.interrupt_ns / each.ticks for each in seen.values()),
        "filter_ns": filter_ns,
    }
    costs["sample_ns"], costs["frame_ns"] = line(
        *((trial.frames, bpf_ns(trial)) for trial in (SHALLOW, DEEP))
    )
    costs["new_stack_ns"], costs["new_frame_ns"] = line(
        *((trial.frames, agent_ns(trial)) for trial in (FRESH_SHALLOW, FRESH_DEEP))
    )
    costs["stream_bpf_ns"] = max(bpf_ns(STREAM) - bpf_ns(SHALLOW), 0)
    costs["stream_agent_ns"] = agent_ns(STREAM)
    return costs


def line(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    """The intercept and slope through two points. Noise can't make either negative."""
    (x1, y1), (x2, y2) = first, second
    slope = min(max((y2 - y1) / (x2 - x1), 0), max(y2, 0) / x2)
    return max(y2 - slope * x2, 0) if slope else max((y1 + y2) / 2, 0), slope
