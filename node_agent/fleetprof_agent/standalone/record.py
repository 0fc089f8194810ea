"""The run of `fleetprof record`: start, wait, write, and judge."""

import logging
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fleetprof.api import agent_pb2
from fleetprof.api.describe import describe_target
from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import State
from fleetprof.errors import BadInputError, FleetprofError
from fleetprof.verdict.aliasing import aliasing_risk
from fleetprof.verdict.conditions import BUDGET_CONDITIONS, THROTTLED
from fleetprof.verdict.node import manner, notices_of
from fleetprof_agent.control.recording import Recording
from fleetprof_agent.engine.options import Options
from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.standalone.record_files import Say, Wording, write_files
from fleetprof_agent.targets.command import HeldCommand

_LOOK_EVERY_S = 0.5
_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_AWAITED_SIGNALS = {*_ENDING_SIGNALS, signal.SIGCHLD}


def check_processes(pids: Sequence[int]) -> None:
    for pid in pids:
        stat = read_stat(pid)
        if stat is None or stat.exited:
            raise BadInputError(f"--pid: there is no process {pid}")
        if stat.is_thread:
            raise BadInputError(f"--pid: {pid} is a thread; give the PID of its process")


def record(
    specs: Mapping[str, PolicySpec],
    options: Options,
    duration_s: float | None,
    held: HeldCommand | None,
    out: Path,
    say: Say,
    wording: Wording,
) -> list[str]:
    """Returns the budgets that were broken, in words."""
    # Blocked before any thread starts, so they wait for sigtimedwait and cut nothing short.
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
    node = socket.gethostname()
    recording = Recording(specs, node, options)
    try:
        recording.start()
        _raise_if_failed(recording.report.policies)
        for report in recording.report.policies:
            say(_started(specs[report.uid], report))
        for name, spec in specs.items():
            risk = aliasing_risk(spec.sampling.frequency_hz)
            if spec.takes_on_cpu and risk.status == "True":
                say(f"fleetprof: {name}: {risk.message}")
        if held and not held.cgroup:
            say("fleetprof: without a cgroup, children are not followed")
        if held:
            held.release()
        _wait(recording, specs, duration_s, held)
    finally:
        results = recording.stop()
    if held and held.exit_status:
        say(f"fleetprof: the command ended with status {held.exit_status}")

    flagged = []
    for name, result in results.items():
        entry = write_files(out, node, specs[name], result, say, wording)
        for condition in entry.conditions:
            words = f"{name}: {condition.type}: {condition.message}"
            if condition.status == "True" and condition.type in BUDGET_CONDITIONS:
                flagged.append(words)
            elif condition.status == "True" and condition.type == THROTTLED:
                say(f"fleetprof: {words}")
    _raise_if_failed([result.report for result in results.values()])
    return flagged


def sample_briefly(
    specs: Mapping[str, PolicySpec], duration_s: float, before_stop: Callable[[], None]
) -> dict[str, agent_pb2.PolicyReport]:
    """For what the sampling costs. The profiles are thrown away."""
    logging.getLogger("fleetprof_agent").addHandler(logging.NullHandler())
    recording = Recording(specs, "", Options(speaks_for_node=False))
    try:
        recording.start()
        if all(policy.state == State.PROFILING for policy in recording.report.policies):
            time.sleep(duration_s)
    finally:
        before_stop()
        results = recording.stop()
    return {name: result.report for name, result in results.items()}


def _raise_if_failed(reports: Sequence[agent_pb2.PolicyReport]) -> None:
    for report in reports:
        if report.state == State.FAILED:
            raise FleetprofError(f"cannot record {report.uid!r}: {report.notices[0].message}")


def _started(spec: PolicySpec, report: agent_pb2.PolicyReport) -> str:
    if report.state == State.SUSPENDED:
        return f"fleetprof: {report.uid} has suspend: true, so it records nothing"
    words = f"profiling {report.uid}: {describe_target(spec)} {manner(spec, report.frequency_hz)}."
    nothing = " Zero targets so far." if report.state == State.NO_TARGETS else ""
    return f"{words}{nothing} {notices_of(report)}".rstrip()


def _wait(
    recording: Recording,
    specs: Mapping[str, PolicySpec],
    duration_s: float | None,
    held: HeldCommand | None,
) -> None:
    deadline_s = time.monotonic() + (duration_s or float("inf"))
    while (left_s := deadline_s - time.monotonic()) > 0 and not recording.has_ended:
        if held.has_exited() if held else _nothing_left(recording.report, specs):
            return
        caught = signal.sigtimedwait(_AWAITED_SIGNALS, min(left_s, _LOOK_EVERY_S))
        if caught and caught.si_signo in _ENDING_SIGNALS:
            return


def _nothing_left(report: agent_pb2.Report, specs: Mapping[str, PolicySpec]) -> bool:
    """A cgroup can always gain a process, but a PID that has exited stays so."""
    for policy in report.policies:
        target = specs[policy.uid].target
        if policy.state in (State.SUSPENDED, State.BUDGET_SUSPENDED, State.EXPIRED):
            continue
        stats = map(read_stat, target.pids if policy.targets else ())
        if target.all or target.cgroups or any(stat and not stat.exited for stat in stats):
            return False
    return True
