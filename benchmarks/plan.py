"""Measures the costs that `fleetprof plan` uses, rewrites costs.json, and checks its predictions.

The costs come from runs of `fleetprof record` on one workload. The predictions are then compared
with further runs, on another.
"""

import contextlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench import Row, build_workload
from benchmarks.plan_encoding import encoding_costs
from benchmarks.solo import Ground, SoloAgent
from fleetprof.api import names
from fleetprof.api.policy import parse_spec
from fleetprof.errors import FleetprofError
from fleetprof.profiles.pprof import read_profile
from fleetprof.verdict.figures import ledger_of
from fleetprof.verdict.fitting import COLD_HZ, WARM_HZ, fixed_ns
from fleetprof_agent.control.recording import Recording
from fleetprof_agent.engine.options import Options
from fleetprof_client.planning.costs import BENCHMARK, FILE_NAME, NAMES, Costs, parse_costs
from fleetprof_client.planning.trials import TRIALS, Observed, Trial, line, sampling_costs, staged
from tools import host

COSTS = host.CHECKOUT / "client/fleetprof_client/planning" / FILE_NAME
_FLEETPROF = (sys.executable, "-m", "fleetprof_cli")
_TOLERANCE = 0.3
_CPUS = os.cpu_count() or 1


class Case(NamedTuple):
    hz: int
    frames: int
    mode: str = "Aggregate"
    repeats: bool = True
    """Otherwise the workload has a million distinct stacks."""
    busy_cpus: int = _CPUS
    target_cpus: int = _CPUS
    unwind: str = "FramePointer"

    @property
    def seconds(self) -> int:
        return 15 if self.hz == COLD_HZ else 3


_CASES = (
    Case(19, 64),
    Case(19, 32, "Stream"),
    Case(997, 32),
    Case(997, 120),
    Case(4999, 8),
    Case(997, 64, "Stream"),
    Case(4999, 32, "Stream"),
    Case(997, 22, repeats=False),
    Case(997, 64, target_cpus=1),
    Case(997, 64, busy_cpus=1, target_cpus=1),
    Case(19, 64, unwind="Auto"),
    Case(997, 32, unwind="Auto"),
)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="fleetprof-bench-") as name:
        folder = Path(name)
        values = sampling_costs({trial: _run_trial(trial, 2, folder) for trial in TRIALS})
        values |= _slow_costs(values, folder) | encoding_costs()
        program = build_workload(Path("tests/workloads/shapes.c"), folder)
        values["table_frame_ns"] = table_frame_ns(program)
        text = COSTS.read_text()
        costs = parse_costs(text).with_values(values, BENCHMARK, _machine())
        COSTS.write_text(rewritten(text, costs))
        for cost, value in values.items():
            yield Row(f"`{cost}`", f"{float(f'{value:.3g}'):,.10g}")
        for case in _CASES:
            yield _compare(case, program, folder)


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    return (
        f"`python -m benchmarks plan` on {_CPUS} CPUs ({processor}), "
        f"with Linux {platform.release().partition('-')[0]} and Python {platform.python_version()}"
    )


def _slow_costs(costs: dict[str, float], folder: Path) -> dict[str, float]:
    quiet = Trial(frames=48, hz=COLD_HZ)
    brief, long = _run_trial(quiet, 1, folder), _run_trial(quiet, 13, folder)
    turning = _run_trial(quiet._replace(interval="1s"), 8, folder)
    once_ns, steady_ns = line((brief.seconds, brief.agent_ns), (long.seconds, long.agent_ns))
    # Every run ends one interval, its last.
    interval_ns = max(turning.agent_ns - once_ns - steady_ns * turning.seconds, 0) / 7
    warm_ns = costs["filter_ns"] + costs["sample_ns"] + quiet.frames * costs["frame_ns"]

    varied = Trial(frames=64, bits=9, interval="1s")
    one, many = _run_trial(varied._replace(bits=0), 6, folder), _run_trial(varied, 6, folder)
    stacks = 1 << varied.bits
    new_ns = stacks * (costs["new_stack_ns"] + varied.frames * costs["new_frame_ns"])
    return {
        "cold_factor": max(
            (long.bpf_ns + turning.bpf_ns) / (long.samples + turning.samples) / warm_ns, 1
        ),
        "known_frame_ns": max(many.agent_ns - one.agent_ns - new_ns, 0)
        / (5 * stacks * varied.frames),
        "interval_ns": interval_ns,
        "idle_ns_per_s": _overhead_ns_per_s(),
        "start_ns": max(once_ns - interval_ns, 0),
    }


def _overhead_ns_per_s() -> float:
    with Ground() as ground, contextlib.ExitStack() as stack:
        stack.enter_context(ground.running(["sleep", "infinity"], "target"))
        agent = SoloAgent(ground, stack, max_node_tax="5%")
        agent.assign(collection={"interval": "10s"})
        for _ in range(3):
            agent.next_report()
        return fixed_ns(agent.total) * 1e9 / agent.total.window_ns


def table_frame_ns(program: Path) -> float:
    """The trials' workload is generated code, for which there is no table. Both ways are recorded
    at once, since the machine drifts by more than they differ, but on timers of their own."""
    frames, rates_hz = 32, {"FramePointer": WARM_HZ, "Auto": WARM_HZ - 6}
    argv = ["setpriv", "--pdeathsig", "KILL", str(program), "deep", str(frames)]
    with subprocess.Popen(argv) as workload, contextlib.ExitStack() as cleanup:
        cleanup.callback(workload.kill)
        target, common = {"pids": [workload.pid]}, {"stackDepth": frames, "kernelStacks": False}
        specs = {
            mode: parse_spec(
                {"target": target, "sampling": {"frequencyHz": hz, "unwind": mode, **common}}
            )
            for mode, hz in rates_hz.items()
        }
        recording = Recording(specs, "", Options(speaks_for_node=False))
        try:
            recording.start()
            time.sleep(8)
        finally:
            measured = [each.report.measurement for each in recording.stop().values()]
    if not all(each.HasField("cost") for each in measured):
        raise FleetprofError("the machine is too noisy to measure unwinding by table")
    by_pointers_ns, by_table_ns = (each.cost.bpf_ns / ledger_of(each).recorded for each in measured)
    return max(by_table_ns - by_pointers_ns, 0) / frames


def _run_trial(trial: Trial, seconds: int, folder: Path) -> Observed:
    with staged(trial, spinners=_CPUS) as spec:
        return _record(_write_policy(spec, seconds, folder), trial.hz)


def _write_policy(spec: dict[str, Any], seconds: int, folder: Path) -> Path:
    unlimited = {"maxCPUTax": "100%", "maxTargetSlowdown": "100%"}
    policy = {
        "apiVersion": names.API_VERSION,
        "kind": names.POLICY_KIND,
        "metadata": {"name": "bench"},
        "spec": {**spec, "duration": f"{seconds}s", "budget": unlimited},
    }
    (folder / "bench.json").write_text(json.dumps(policy))
    return folder / "bench.json"


def _record(policy: Path, hz: int) -> Observed:
    # Or compiling and reading symbols would wait behind workloads that fill every CPU.
    record = ["nice", "-n", "-15", *_FLEETPROF, "record", "--max-node-tax=100%"]
    host.run([*record, "-f", policy, "--out", policy.parent])
    status = json.loads(policy.with_suffix(".status.json").read_text())
    intervals = read_profile(policy.with_suffix(".oncpu.pb.gz"), timestamps=False).intervals
    if {interval.frequency_hz for interval in intervals} != {hz} or "microcores" not in status:
        raise FleetprofError(f"a run at {hz} Hz was throttled, or has no tax: {status}")
    seconds = sum(interval.duration_ns for interval in intervals) / 1e9
    microcores = status["microcores"]
    microcores["agent"] -= microcores["preparation"]
    spent_ns = (microcores[part] * 1e3 * seconds for part in ("interrupt", "bpf", "agent"))
    return Observed(seconds, status["samples"]["ticks"], status["samples"]["recorded"], *spent_ns)


def _compare(case: Case, program: Path, folder: Path) -> Row:
    shape = ["deep", str(case.frames)] if case.repeats else ["many", str(case.frames - 2)]
    with contextlib.ExitStack() as cleanup:
        pids = []
        for _ in range(case.busy_cpus):
            workload = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", program, *shape])
            cleanup.enter_context(workload)
            cleanup.callback(workload.kill)
            pids.append(workload.pid)
        spec = {
            "target": {"pids": pids[: case.target_cpus]},
            "sampling": {
                "frequencyHz": case.hz,
                "stackDepth": case.frames,
                "unwind": case.unwind,
            },
            "collection": {"mode": case.mode},
        }
        policy = _write_policy(spec, case.seconds, folder)
        seen = _record(policy, case.hz)
    real = (seen.interrupt_ns + seen.bpf_ns + seen.agent_ns) / (seen.seconds * 1e9 * _CPUS)

    fleet = {
        "--cores": _CPUS,
        # As they turned out, since other work on the machine changes both.
        "--busy": f"{min(seen.ticks / (case.hz * seen.seconds * _CPUS), 1):.4%}",
        "--target-share": f"{seen.samples / seen.ticks:.4%}",
        # A stack is its process and its addresses, and the leaf's loop has a few.
        "--stacks": 4 * case.target_cpus if case.repeats else 1 << 20,
    }
    flags = [f"{flag}={value}" for flag, value in fleet.items()]
    plan = host.run([*_FLEETPROF, "plan", "-f", policy, "--json", *flags], check=False)
    predicted = json.loads(plan.stdout)["total"]["cpuTax"]["total"]
    error = predicted / real - 1
    what = (
        f"{case.hz:,} Hz, {case.frames} frames, {case.unwind}, {case.mode}, "
        f"{'few' if case.repeats else 'a million'} stacks, "
        f"targets on {case.target_cpus} of {case.busy_cpus} busy CPUs"
    )
    tick_us = seen.interrupt_ns / seen.ticks / 1e3
    figure = f"{real:.3%} at {tick_us:.1f} µs a tick; predicted {predicted:.3%} ({error:+.0%})"
    return Row(what, figure, f"within {_TOLERANCE:.0%}", abs(error) <= _TOLERANCE)


def rewritten(text: str, costs: Costs) -> str:
    """The file `text` with these costs, one on each line, and its descriptions kept."""
    entries = json.loads(text)["costs"]
    for name in NAMES:
        value = float(f"{getattr(costs, name):.3g}")
        entries[name] |= {"value": value, "from": costs.origins[name]}

    def block(items: Mapping[str, object]) -> str:
        lines = (f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in items.items())
        return "{\n" + ",\n".join(lines) + "\n  }"

    return (
        f'{{\n  "version": 1,\n  "sources": {block(costs.sources)},\n'
        f'  "costs": {block(entries)}\n}}\n'
    )
