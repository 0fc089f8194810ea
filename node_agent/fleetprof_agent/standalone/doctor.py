"""Checks that this host can run the agent, by running it for a moment on its own process."""

import os
import platform
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fleetprof.api.policy import MAX_FREQUENCY_HZ, Target, parse_spec
from fleetprof.api.protocol import State
from fleetprof.api.reasons import NoticeReason
from fleetprof.profiles.kinds import DEFAULT_KIND, ProfileKind
from fleetprof_agent.collectors.oncpu.timers import usable_rate_hz
from fleetprof_agent.collectors.registry import COLLECTORS
from fleetprof_agent.control import capabilities
from fleetprof_agent.control.recording import Recorded, Recording
from fleetprof_agent.engine.options import Options
from fleetprof_agent.symbols.kallsyms import kernel_symbols_problem
from fleetprof_agent.system import host
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.targets.resolver import NO_CGROUP_V2, Resolver

_TRIAL_HZ, _TRIAL_CPU_S, _TRIAL_NAP_S = 499, 0.2, 0.01


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str


def examine(cgroup_root: str | None) -> Iterator[Finding]:
    """Drops this process's capabilities as the agent does, and checks with those that are left."""
    yield Finding("kernel", "ok", f"Linux {platform.release()} on {platform.machine()}")
    kept = capabilities.drop_unneeded()
    yield Finding("capabilities", "warning" if kept.earlier_threads else "ok", str(kept))
    try:
        yield _limits()
    except ProblemError as error:
        yield Finding("perf events", "failed", str(error))
    yield _view(cgroup_root)
    problem = kernel_symbols_problem()
    yield _unless(problem and problem[1], "kernel names", "/proc/kallsyms shows addresses")
    yield from _trial()


def _limits() -> Finding:
    limits = host.read_limits()
    rate_hz = min(usable_rate_hz(limits), MAX_FREQUENCY_HZ)
    detail = f"{len(limits.cpus)} online CPUs, up to {rate_hz} Hz"
    if rate_hz == MAX_FREQUENCY_HZ:
        return Finding("perf events", "ok", detail)
    remedy = f"Raise kernel.perf_event_max_sample_rate ({limits.max_sample_rate_hz}) for more."
    return Finding("perf events", "warning", f"{detail}. {remedy}")


def _view(cgroup_root: str | None) -> Finding:
    resolver = Resolver(cgroup_root, speaks_for_node=True)
    try:
        resolver.root_id()
        resolver.resolve(Target(all=True), {})
    except ProblemError as error:
        return Finding("targets", "failed", str(error))
    if resolver.tree is None:
        return Finding("targets", "warning", NO_CGROUP_V2.message)
    return Finding("targets", "ok", f"cgroup v2 at {resolver.tree.mount}; processes are visible")


def _trial() -> Iterator[Finding]:
    spec = parse_spec({"target": {"pids": [os.getpid()]}, "sampling": {"frequencyHz": _TRIAL_HZ}})
    others = [kind for kind in COLLECTORS if kind is not DEFAULT_KIND]
    specs = {kind.value: spec.model_copy(update={"profiles": (kind.value,)}) for kind in others}
    recording = Recording({"doctor": spec, **specs}, "", Options(speaks_for_node=False))
    recording.start()
    found = recording.report
    if found.policies[0].state == State.PROFILING:
        until_s = time.thread_time() + _TRIAL_CPU_S
        while time.thread_time() < until_s:
            pass
        time.sleep(_TRIAL_NAP_S)
    results = recording.stop()
    profiles, report, _ = results["doctor"]
    [profile] = profiles.values()
    if report.state != State.PROFILING:
        yield Finding("BPF", "failed", report.notices[0].message)
        return
    yield Finding("BPF", "ok", "BCC compiled the programs, and the kernel loaded them")
    problems = {notice.reason: notice.message for notice in found.host.problems}
    yield _unless(problems.get(NoticeReason.NO_BTF), "BTF", "in use")
    ledger = profile.ledger
    counted = f"{ledger.recorded} samples of this process, {ledger.dropped} dropped"
    yield Finding("sampling", "ok" if ledger.recorded else "failed", counted)
    each = f"{found.host.tick_cost_ns / 1000:.1f} microseconds for each interrupt"
    yield _unless(problems.get(NoticeReason.NOISY_CALIBRATION), "tick cost", each)
    yield from (_other_kind(kind, results[kind]) for kind in others)


def _other_kind(kind: ProfileKind, result: Recorded) -> Finding:
    """Only a warning, since a node can do without."""
    if result.report.state != State.PROFILING:
        return Finding(kind.type.title, "warning", result.report.notices[0].message)
    ledger = result.profiles[kind].ledger
    counted = f"{ledger.recorded} {kind.type.events} of this process, {ledger.dropped} dropped"
    return Finding(kind.type.title, "ok" if ledger.recorded else "warning", counted)


def _unless(warning: str | None, check: str, detail: str) -> Finding:
    return Finding(check, "warning", warning) if warning else Finding(check, "ok", detail)
