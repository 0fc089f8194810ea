"""The agent's real engine, on the real kernel, driven from the test's own process."""

import contextlib
import itertools
import os
import threading
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from fleetprof.api.policy import parse_spec
from fleetprof.api.protocol import State
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.model import FrameKind, Profile
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.collectors.sampler import Sampler
from fleetprof_agent.engine.loop import Engine
from fleetprof_agent.engine.options import Options
from fleetprof_agent.system.pacing import Pace
from tests.support.waiting import wait_for

TIMEOUT_S = 120


def spec(hz=997, depth=64, kernel=True, collection=None, more=None, **target):
    return {
        "target": target,
        "sampling": {"frequencyHz": hz, "stackDepth": depth, "kernelStacks": kernel},
        "collection": {"interval": "1s", **(collection or {})},
        **(more or {}),
    }


def by_pointers(made):
    return made | {"sampling": made["sampling"] | {"unwind": "FramePointer"}}


class LiveEngine(contextlib.AbstractContextManager):
    def __init__(self, cgroup_root, sink=None, on_turn=lambda _: None, **options):
        self.profiles = defaultdict(lambda: Profile("", ""))
        self.blocks = defaultdict(lambda: Profile("", ""))
        """The off-CPU profiles."""
        self.snapshot = None
        self.scopes = {}
        """By policy, for those that have one."""
        self.expects_imbalance = False
        self._assigned = {}
        self._generations = itertools.count(1)
        self._final = None
        options.setdefault("max_node_tax", 1.0)  # Tests of other things need the rate they ask for.
        # Nor should they wait for their tables, as they would on a slow or emulated machine.
        options.setdefault("preparation_pace", Pace(burst_s=1e6))
        self._engine = Engine(
            Options(cgroup_root, **options), sink or self.keep, self._publish, on_turn
        )
        self._engine.start([])

    def __exit__(self, *_):
        self.stop()

    @property
    def sampler(self):
        return self._engine._profiler.kernel.sampler

    def keep(self, name, interval):
        kept = self.blocks if interval.kind is ProfileKind.OFF_CPU else self.profiles
        kept[name].intervals.append(interval)

    def _publish(self, snapshot):
        self.snapshot = snapshot

    def apply(self, lasting_s=None, **specs):
        """Sets these policies, or removes those given as None, and waits until that is in force."""
        for name, data in specs.items():
            if data is None:
                del self._assigned[name]
            else:
                deadline_s = lasting_s and time.monotonic() + lasting_s
                generation = next(self._generations)
                policy = AssignedPolicy(name, name, generation, parse_spec(data), deadline_s)
                self._assigned[name] = replace(policy, scope=self.scopes.get(name, policy.scope))
        self._engine.assign(list(self._assigned.values()))
        wanted = {name: policy.generation for name, policy in self._assigned.items()}
        self.wait(
            lambda: (
                self.snapshot
                and wanted == {each.uid: each.generation for each in self.snapshot.report.policies}
                and (self._engine._feed or not self._is_starting())
            )
        )

    def _is_starting(self):
        return any(each.state == State.STARTING for each in self.snapshot.report.policies)

    def wait(self, condition, what="the engine"):
        def check():
            if self._engine.finished.done():
                self._engine.finished.result()
            return condition()

        return wait_for(check, TIMEOUT_S, what)

    def report(self, name):
        return next(each for each in self.snapshot.report.policies if each.uid == name)

    def notices(self, name):
        """By reason, but for the one that the host's other guests bring and take away."""
        notices = self.report(name).notices
        return {each.reason: each.message for each in notices if each.reason != "NoisyCalibration"}

    def wait_for_samples(self, name, count):
        goal = self.profiles[name].ledger.recorded + count
        self.wait(lambda: self.profiles[name].ledger.recorded >= goal, f"{count} samples")

    def stop(self, symbol_wait_s=60):
        """Returns each policy's report over its whole life, having checked every CPU's ledger."""
        if self._final is None:
            self._engine.stop(symbol_wait_s)
            last = self._engine.finished.result(TIMEOUT_S).report
            reports, problems = last.policies, [each.reason for each in last.host.problems]
            self._final = {report.uid: report for report in reports}
            assert self.expects_imbalance or "LedgerImbalance" not in problems
            for cpu in (cpu for report in reports for cpu in report.measurement.cpus):
                dropped = cpu.map_full + cpu.buffer_full + cpu.missed + cpu.unwritten
                assert cpu.ticks == cpu.filtered + cpu.short + cpu.thinned + cpu.recorded + dropped
            for interval in (each for p in self.profiles.values() for each in p.intervals):
                assert interval.counts.total() == interval.ledger.recorded
        return self._final

    def counts(self, name):
        return counts_of(self.profiles[name])


@contextlib.contextmanager
def reader_stopped(monkeypatch):
    """Injected fault: the engine's thread is held up at its next read, and then sets the event."""
    held, resume, drain = threading.Event(), threading.Event(), Sampler.drain
    monkeypatch.setattr(Sampler, "drain", lambda self: (held.set(), resume.wait(), drain(self)))
    try:
        yield held
    finally:
        resume.set()


def counts_of(profile, since_ns=None):
    """Of all intervals, or of those that began later."""
    counts = Counter()
    for interval in profile.intervals[:]:
        if since_ns is None or interval.start_ns > since_ns:
            counts.update(interval.counts)
    return counts


def names(stack, kind=None):
    return [frame.name for frame in stack.frames if kind in (None, frame.kind)]


def user_names(stack):
    return names(stack, FrameKind.NATIVE)


def tally(counts, key):
    totals = Counter()
    for stack, count in counts.items():
        totals[key(stack)] += count
    return totals


def by_leaf(counts):
    return tally(counts, lambda stack: next(iter(user_names(stack)), None))


def by_pid(counts):
    return tally(counts, lambda stack: stack.pid)


def descriptors(pid="self", kind=""):
    """How many of a process's descriptors are of this kind, such as perf_event or bpf-map."""
    count = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            count += kind in os.readlink(link)
    return count
