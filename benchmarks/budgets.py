"""Whether a throttled policy really fits its budget, what overload loses, and what churn costs."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.bench import Row, build_workload
from benchmarks.solo import Ground, SoloAgent
from benchmarks.truth import CPUS, against_truth, felt_in_pairs, spinners, steady_report
from fleetprof.verdict.figures import cpu_tax, ledger_of

_BUDGET = 0.03


def run() -> Iterator[Row]:
    with Ground() as ground:
        for cpus in (CPUS[-1:], CPUS):
            yield _throttled(ground, cpus)
        for mode in ("Aggregate", "Stream"):
            yield _million_stacks(ground, mode)
        yield from _new_binaries(ground)


def _throttled(ground: Ground, cpus: Sequence[int]) -> Row:
    with contextlib.ExitStack() as stack:
        accounts = stack.enter_context(spinners(ground, "target", cpus, 32))
        agent = SoloAgent(ground, stack, max_node_tax="5%")
        budget = {"maxCPUTax": f"{_BUDGET:.0%}", "action": "Throttle"}
        rates_hz = [agent.assign(sampling={"frequencyHz": 9973}, budget=budget).frequency_hz]
        rates_hz += [agent.next_report().frequency_hz for _ in range(15)]
        report, agent_cores = steady_report(agent, 6)
        found = against_truth(agent, report, agent_cores, felt_in_pairs(agent.pid, accounts))
    steps = [rate_hz for rate_hz, _ in itertools.groupby([*rates_hz, report.frequency_hz])]
    return Row(
        f"Throttle from 9973 Hz to a budget of {_BUDGET:.0%}, {len(cpus)} busy",
        f"{' to '.join(map(str, steps))} Hz; true tax {found.true_tax:.2%}, "
        f"reported {found.reported_tax:.2%}",
        f"{_BUDGET / 2:.1%} to {_BUDGET:.0%}",
        _BUDGET / 2 <= found.true_tax <= _BUDGET,
    )


def _million_stacks(ground: Ground, mode: str) -> Row:
    program = build_workload(Path("tests/workloads/shapes.c"), ground.folder)
    with contextlib.ExitStack() as stack:
        for cpu in CPUS:
            stack.enter_context(ground.running([program, "many", 20], "target", cpu))
        agent = SoloAgent(ground, stack, max_node_tax="5%")
        report = agent.assign(sampling={"frequencyHz": 997}, collection={"mode": mode})
        lost, deadline_s = 0, time.monotonic() + 35
        while time.monotonic() < deadline_s:
            report = agent.next_report()
            lost = max(lost, ledger_of(report.measurement).dropped)
    return Row(
        f"a million stacks on every CPU at 997 Hz, {mode}, default settings",
        f"{lost} lost; tax {cpu_tax(report.measurement) or 0:.2%} at {report.frequency_hz} Hz",
        "none lost",
        not lost,
    )


def _new_binaries(ground: Ground) -> Iterator[Row]:
    """As on a CI node: a binary that the agent has never seen, every second, for three minutes."""
    with contextlib.ExitStack() as stack:
        agent = SoloAgent(ground, stack, max_node_tax="5%")
        stack.enter_context(ground.running(["sleep", "infinity"], "target"))
        agent.assign(collection={"interval": "10s"}, budget={"maxCPUTax": "5%"})
        started_s, spent_ns = time.monotonic(), [agent.cpu_ns]
        for number in itertools.count():
            with ground.running([_new_binary(ground, number), "-c", "while 1: pass"], "target"):
                time.sleep(1)
            if time.monotonic() - started_s >= 60 * len(spent_ns):
                spent_ns.append(agent.cpu_ns)
            if len(spent_ns) > 3:
                break
        agent.skip_reports()
        agent.next_report()
    true = [(b - a) / 60e9 / len(CPUS) for a, b in itertools.pairwise(spent_ns)]
    cost = agent.total.cost
    reported = (cost.agent_work_ns + cost.agent_fixed_ns) / agent.total.capacity_ns
    yield Row(
        "new binaries keep coming: the agent's share of the node in each minute",
        ", ".join(f"{each:.2%}" for each in true),
        "under the ceiling of 5%",
        max(true) <= 0.05,
    )
    yield Row(
        "the same in the third minute, as the node's tax has it",
        f"{reported:.2%} against {true[-1]:.2%}",
        "within 15%",
        abs(reported / true[-1] - 1) <= 0.15,
    )


def _new_binary(ground: Ground, number: int) -> Path:
    """Debian's Python, whose code is all in the executable, under a build ID of its own."""
    original = Path("/usr/bin/python3").read_bytes()
    at = original.index(b"\x03\0\0\0GNU\0") + 8
    for earlier in ground.folder.glob("python-*"):
        earlier.unlink()
    path = ground.folder / f"python-{number}"
    path.write_bytes(original[:at] + number.to_bytes(8) + original[at + 8 :])
    path.chmod(0o755)
    return path
