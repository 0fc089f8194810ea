"""Runs policies on this host with no operator, through the same engine as the daemon."""

import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import State
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.merge import append
from fleetprof.profiles.model import Interval, Profile
from fleetprof.profiles.renaming import named_once
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.engine.loop import Engine
from fleetprof_agent.engine.options import Options
from fleetprof_agent.engine.snapshot import Snapshot
from fleetprof_agent.system.pacing import Pace

_SYMBOL_PATIENCE_S = 30.0


class Recorded(NamedTuple):
    profiles: dict[ProfileKind, Profile]
    """Of each kind that the policy takes."""
    report: agent_pb2.PolicyReport
    """Its sample counts cover the whole recording."""
    host: agent_pb2.Host


class Recording:
    """Policies are known by name, which also serves as their UID."""

    def __init__(self, specs: Mapping[str, PolicySpec], node: str, options: Options) -> None:
        self._specs = specs
        self._profiles = {
            name: {
                kind: Profile(name, node, kind_if_empty=kind)
                for kind in ProfileKind
                if kind in spec.profiles
            }
            for name, spec in specs.items()
        }
        self._last_sampling: dict[str, agent_pb2.PolicyReport] = {}
        self._started = threading.Event()
        # Someone is waiting for the result, so its tables are not held to the node's ceiling.
        options = replace(options, preparation_pace=options.preparation_pace or Pace())
        self._engine = Engine(options, self._keep, self._on_snapshot)
        self._engine.finished.add_done_callback(lambda _: self._started.set())
        self.report = agent_pb2.Report()
        """The latest."""

    @property
    def has_ended(self) -> bool:
        return self._engine.finished.done()

    def start(self) -> None:
        """Returns once each policy is in force or has failed."""
        self._engine.start(
            [AssignedPolicy(name, name, 1, spec) for name, spec in self._specs.items()]
        )
        self._started.wait()
        if self.has_ended:
            self._engine.finished.result()
        # A duration counts from here, so that compiling takes nothing from it.
        now_s = time.monotonic()
        if any(spec.duration_s for spec in self._specs.values()):
            self._engine.assign(
                [
                    AssignedPolicy(name, name, 1, spec, spec.duration_s and now_s + spec.duration_s)
                    for name, spec in self._specs.items()
                ]
            )

    def stop(self) -> dict[str, Recorded]:
        self._engine.stop(_SYMBOL_PATIENCE_S)
        final = self._engine.finished.result().report
        results = {}
        for profile in (each for own in self._profiles.values() for each in own.values()):
            profile.intervals = named_once(profile.intervals)
        for report in final.policies:
            # A target that has exited, or a duration that ran out, is how a recording ends.
            sampled = self._last_sampling.get(report.uid)
            if sampled and report.state in (State.NO_TARGETS, State.EXPIRED):
                sampled.measurement.CopyFrom(report.measurement)
                report.CopyFrom(sampled)
            results[report.uid] = Recorded(self._profiles[report.uid], report, final.host)
        return results

    def _keep(self, policy: str, interval: Interval) -> None:
        append(self._profiles[policy][interval.kind].intervals, interval)

    def _on_snapshot(self, snapshot: Snapshot) -> None:
        self.report = snapshot.report
        for report in snapshot.report.policies:
            if report.state == State.PROFILING:
                self._last_sampling[report.uid] = report
        if all(report.state != State.STARTING for report in snapshot.report.policies):
            self._started.set()
