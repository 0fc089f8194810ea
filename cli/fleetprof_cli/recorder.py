"""The run of `fleetprof record`: start, wait, write, and judge."""

import json
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import click

from fleetprof.api import agent_pb2
from fleetprof.api.describe import describe_target
from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import State
from fleetprof.api.status import Condition, NodeEntry
from fleetprof.api.units import parse_percent
from fleetprof.base.escaping import printable
from fleetprof.base.private_files import give_to_caller, write_privately
from fleetprof.base.short_names import short_name
from fleetprof.errors import BadInputError, FleetprofError
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import SUFFIX, write_profile
from fleetprof.verdict.aliasing import aliasing_risk
from fleetprof.verdict.conditions import BUDGET_CONDITIONS, NOT_MEASURED, OVER_BUDGET, THROTTLED
from fleetprof.verdict.idle import why_empty
from fleetprof.verdict.node import manner, node_entry, notices_of
from fleetprof.verdict.quality import quality_lines
from fleetprof_agent.control.recording import Recorded, Recording
from fleetprof_agent.engine.options import Options
from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.targets.command import HeldCommand
from fleetprof_cli.earlier_recordings import set_aside
from fleetprof_cli.exits import FlaggedError

_MAX_STEM = 240
_STATUS = ".status.json"
_SHORTEST_JUDGED_NS = 1_000_000_000
_LOOK_EVERY_S = 0.5
_WORKER_PATIENCE_S = 3.0
_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_AWAITED_SIGNALS = {*_ENDING_SIGNALS, signal.SIGCHLD}


def check_processes(pids: Sequence[int]) -> None:
    for pid in pids:
        stat = read_stat(pid)
        if stat is None or stat.exited:
            raise BadInputError(f"--pid: there is no process {pid}")
        if stat.is_thread:
            raise BadInputError(f"--pid: {pid} is a thread; give the PID of its process")


def prepare_folder(out: Path) -> None:
    """Finds out now, not after the recording, that its files could not be written."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise BadInputError(f"--out: cannot write to {out}: {error.strerror}") from None


def record(
    specs: Mapping[str, PolicySpec],
    options: Options,
    duration_s: float | None,
    held: HeldCommand | None,
    out: Path,
) -> None:
    # Blocked before any thread starts, so they wait for sigtimedwait and cut nothing short.
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
    node = socket.gethostname()
    # On a busy host the worker takes a second to start, in which a short command would be over.
    worker_ready = threading.Event()
    if held:
        options = replace(options, on_worker_ready=worker_ready.set)
    recording = Recording(specs, node, options)
    try:
        recording.start()
        _raise_if_failed(recording.report.policies)
        for report in recording.report.policies:
            click.echo(_started(specs[report.uid], report), err=True)
        for name, spec in specs.items():
            risk = aliasing_risk(spec.sampling.frequency_hz)
            if spec.takes_on_cpu and risk.status == "True":
                click.echo(f"fleetprof: {name}: {risk.message}", err=True)
        if held and not held.cgroup:
            click.echo("fleetprof: without a cgroup, children are not followed", err=True)
        if held:
            worker_ready.wait(_WORKER_PATIENCE_S)
            held.release()
        _wait(recording, specs, duration_s, held)
    finally:
        results = recording.stop()
    if held and held.exit_status:
        click.echo(f"fleetprof: the command ended with status {held.exit_status}", err=True)

    flagged = []
    for name, result in results.items():
        stem = out / short_name(name, _MAX_STEM)
        entry = _write(stem, specs[name], result, recording.off_cpu[name])
        for condition in entry.conditions:
            words = f"{name}: {condition.type}: {condition.message}"
            if condition.status == "True" and condition.type in BUDGET_CONDITIONS:
                flagged.append(words)
            elif condition.status == "True" and condition.type == THROTTLED:
                click.echo(f"fleetprof: {words}", err=True)
    _raise_if_failed([result.report for result in results.values()])
    if flagged:
        raise FlaggedError("\nfleetprof: ".join(flagged))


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


def _write(stem: Path, spec: PolicySpec, result: Recorded, off_cpu: Profile) -> NodeEntry:
    node = result.profile.node
    entry = node_entry(node, spec, 1, result.report, 0.0, datetime.now(UTC), host=result.host)
    suspended = result.report.state == State.BUDGET_SUSPENDED
    if result.report.measurement.window_ns < _SHORTEST_JUDGED_NS and not suspended:
        conditions = tuple(map(_too_short, entry.conditions))
        entry = entry.model_copy(
            update={"conditions": conditions, "cpu_tax": None, "microcores": None}
        )
    taken = (each for each in (result.profile, off_cpu) if each.kind in spec.profiles)
    profiles = {f".{each.kind.lower()}{SUFFIX}": each for each in taken}
    if earlier := set_aside(stem, (*profiles, _STATUS)):
        click.echo(f"kept the earlier recording as {', '.join(map(str, earlier))}", err=True)
    for ending, profile in profiles.items():
        _write_profile(profile, f"{stem}{ending}", entry.cpu_tax)
    status_path = Path(f"{stem}{_STATUS}")
    write_privately(status_path, f"{json.dumps(entry.to_api(), indent=2)}\n".encode())
    give_to_caller(status_path)
    for line in quality_lines(entry.quality):
        click.echo(f"  {printable(line)}", err=True)
    if why := why_empty(spec, result.report):
        click.echo(f"fleetprof: {result.profile.policy}: {why}", err=True)
    return entry


def _write_profile(profile: Profile, path: str, cpu_tax: str | None) -> None:
    for interval in profile.intervals:
        interval.cpu_tax = parse_percent(cpu_tax) if cpu_tax else None
    write_profile(profile, path)
    give_to_caller(path)
    ledger = profile.ledger
    held = f"{ledger.recorded} samples"
    if profile.kind is ProfileKind.OFF_CPU:
        seconds = sum(interval.counts.total() for interval in profile.intervals) / 1e9
        held = f"{seconds:.3f} s off-CPU in {ledger.recorded} blocks, {ledger.short} short"
    click.echo(
        f"wrote {path}: {held}, {ledger.dropped} dropped, CPU tax {cpu_tax or 'not measured'}",
        err=True,
    )


def _too_short(condition: Condition) -> Condition:
    """In less than the shortest interval, starting and stopping would decide the verdict."""
    if condition.type != OVER_BUDGET or condition.reason == NOT_MEASURED:
        return condition
    message = "The recording was shorter than a second, which is too short to judge its CPU tax."
    return condition.model_copy(
        update={"status": "Unknown", "reason": NOT_MEASURED, "message": message}
    )
