"""What Python frames add to a sample, in the kernel and in the agent."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Row
from benchmarks.solo import Ground, SoloAgent
from fleetprof.errors import FleetprofError
from tools.pythons import find_python

FRAMES = 32
# 3.9 is not read, and so is the baseline. 3.11 is known by content, and 3.13 by serial numbers.
VERSIONS = ("3.9", "3.11", "3.13")
_WARM_UP_S, _REPORTS = 8.0, 7


def _program(folder: Path) -> Path:
    calls = [f"def step_{at}(): step_{at + 1}()" for at in range(FRAMES - 2)]
    leaf = f"def step_{FRAMES - 2}():\n while True: pass"
    path = folder / "program.py"
    path.write_text("\n".join([*calls, leaf, "step_0()\n"]))
    return path


def run() -> Iterator[Row]:
    try:
        pythons = {version: find_python(version) for version in VERSIONS}
    except FleetprofError as error:
        yield Row("Python frames", f"not measured: {error}")
        return
    with Ground() as ground, contextlib.ExitStack() as stack:
        agent, program = SoloAgent(ground, stack, "100%"), _program(ground.folder)
        for version, python in pythons.items():
            with ground.running([python, program], "target"):
                # Frame pointers keep the native part small, and alike in every version.
                sampling = {"frequencyHz": 997, "unwind": "FramePointer"}
                agent.assign(sampling=sampling)
                time.sleep(_WARM_UP_S)
                agent.assign(sampling=sampling)
                measurement = [agent.next_report() for _ in range(_REPORTS)][-1].measurement
            samples = max(sum(cpu.recorded for cpu in measurement.cpus), 1)
            cost, quality = measurement.cost, measurement.quality
            yield Row(
                f"a sample of CPython {version}, {FRAMES} calls deep, at 997 Hz",
                f"{cost.bpf_ns / samples / 1e3:.1f} µs in BPF, "
                f"{cost.agent_work_ns / samples / 1e3:.1f} µs in the agent, "
                f"{quality.frames / max(quality.samples, 1):.0f} frames",
            )
