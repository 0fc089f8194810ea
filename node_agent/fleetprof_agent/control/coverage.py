"""Tells the store's coverage record, as plain data, what the engine's policies are and do.

The engine resolves the targets only of a policy that runs. For one that is kept from running, whose
targets ran is found here from the pods alone, and a cgroup or a process is taken to be there.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from fleetprof.api.policy import PolicySpec, Target
from fleetprof.api.protocol import GapReason, State
from fleetprof.coverage.record import ANYONE, SAMPLED, SOMETHING
from fleetprof.coverage.timeline import Value
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.engine.admission import Decision
from fleetprof_agent.engine.profiler import Profiler
from fleetprof_agent.process.stat import read_cgroup
from fleetprof_agent.store.folders import folder_name
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.store.recorder import Assigned, Recorder, Seen
from fleetprof_agent.system.cgroups import is_within
from fleetprof_agent.targets.pods.directory import PodDirectory
from fleetprof_agent.targets.pods.record import PodRecord
from fleetprof_agent.targets.pods.selection import matches

_OUTCOMES: dict[State, Value] = {
    State.PROFILING: SAMPLED,
    State.STARTING: (GapReason.STARTING,),
    State.NO_TARGETS: (GapReason.NO_TARGETS,),
    State.SUSPENDED: (GapReason.SUSPENDED,),
    State.EXPIRED: (GapReason.ENDED,),
    State.BUDGET_SUSPENDED: (GapReason.BUDGET_SUSPENDED,),
}
_API_CLOCK_SLACK_S = 2.0
"""A container's end is given in whole seconds."""


class CoverageObserver:
    """The record is changed in the store's own thread, so no caller waits for the disk."""

    def __init__(self, store: ProfileStore, excluded_namespaces: Iterable[str] = ()) -> None:
        self._store, self._excluded = store, frozenset(excluded_namespaces)
        self._profiler: Profiler | None = None
        self._turned_at_s = time.monotonic()
        self._idle_at_stop: dict[str, Value] = {}
        self._gist: object = None
        self._pods: object = None
        self._by_namespace: dict[str, list[PodRecord]] = {}
        self._seen: dict[str, tuple[object, Seen]] = {}

    def assign(
        self, policies: Sequence[AssignedPolicy], away_since_s: float | None, is_stored: bool
    ) -> None:
        """Call before the engine hears of them."""
        assigned = {folder_name(each.full_name): self._assigned(each) for each in policies}
        now_ns = self._store.clock.at(time.monotonic())
        away_since_ns = None if away_since_s is None else self._store.clock.at(away_since_s)
        self._record(lambda recorder: recorder.assign(assigned, now_ns, away_since_ns, is_stored))

    def on_turn(self, profiler: Profiler) -> None:
        """For the engine's thread."""
        times_s = profiler.swapped_at_s, self._turned_at_s
        self._profiler, self._turned_at_s = profiler, times_s[0]
        if (seen := self._changes(profiler)) is not None:
            at_ns, previous_ns = map(self._store.clock.at, times_s)
            self._record(lambda recorder: recorder.follow(seen, at_ns, previous_ns))

    def before_stop(self) -> None:
        """Call before the engine is told to stop, so that what runs after this was not seen."""
        if profiler := self._profiler:
            for run in list(profiler.runs.values()):
                if idle := _idle(run.policy, profiler):
                    self._idle_at_stop[folder_name(run.policy.full_name)] = idle

    async def close(self) -> None:
        """Call once the engine has ended. Closes the store."""
        stopped_ns = self._store.clock.at(self._profiler.swapped_at_s) if self._profiler else None
        await self._store.on_disk(lambda: self._store.close(stopped_ns, self._idle_at_stop))

    def _record(self, change: Callable[[Recorder], None]) -> None:
        def locked() -> None:
            with self._store.locked() as recorder:
                change(recorder)

        self._store.soon_on_disk(locked)

    def _changes(self, profiler: Profiler) -> Mapping[str, Seen] | None:
        """None if nothing differs from the last time."""
        pods, runs = profiler.node.tracker.pods, profiler.runs.values()
        basis = (pods.known, pods.last_inventory)
        gist = [(run.policy, _outcome(run.decision)) for run in runs]
        if basis == self._pods and gist == self._gist:
            return None
        running = {name for name, (_, seen) in self._seen.items() if seen.outcome == SAMPLED}
        if basis != self._pods:
            self._by_namespace, self._seen = {}, {}
            for pod in pods.known.by_uid.values():
                self._by_namespace.setdefault(pod.namespace, []).append(pod)
        earlier, self._seen, self._pods, self._gist = self._seen, {}, basis, gist
        for run, key in zip(runs, gist, strict=True):
            folder = folder_name(run.policy.full_name)
            known = earlier.get(folder)
            is_same = known is not None and known[0] == key
            seen = known[1] if known and is_same else self._see(run.policy, run.decision, pods)
            if not is_same and folder not in running:
                seen = seen._replace(idle=_idle(run.policy, profiler))
            self._seen[folder] = key, seen
        return {folder: seen for folder, (_, seen) in self._seen.items()}

    def _assigned(self, policy: AssignedPolicy) -> Assigned:
        spec, times_s = policy.spec, (policy.created_s, policy.deadline_s)
        kinds = map(ProfileKind, spec.profiles) if isinstance(spec, PolicySpec) else ProfileKind
        created_ns, deadline_ns = (None if s is None else self._store.clock.at(s) for s in times_s)
        reach = self._reach(policy)
        return Assigned(policy.uid, policy.generation, tuple(kinds), reach, created_ns, deadline_ns)

    def _reach(self, policy: AssignedPolicy) -> Value:
        if policy.is_tenant:
            return SOMETHING, policy.scope.namespace
        if not isinstance(policy.spec, PolicySpec):
            return SOMETHING, ANYONE
        target, pods = policy.spec.target, policy.spec.target.pods
        if target.all or target.pids or any(map(_may_hold_pods, target.cgroups)):
            return SOMETHING, ANYONE
        if pods is None:
            return (SOMETHING,)
        if pods.namespace_selector:
            return SOMETHING, *policy.scope.selected_namespaces
        return SOMETHING, *(pods.namespaces or [ANYONE])

    def _see(self, policy: AssignedPolicy, decision: Decision, pods: PodDirectory) -> Seen:
        spec, outcome, state = policy.spec, _outcome(decision), decision.state
        if not isinstance(spec, PolicySpec):
            return Seen(policy.uid, policy.generation, outcome, self._reach(policy))
        target, is_resolved = spec.target, state in (State.PROFILING, State.NO_TARGETS)
        living, ended = set(), dict[str, float]()
        for pod in self._chosen(policy, target):
            if pod.ended_at_s is None:
                living.add(pod.namespace)
            else:
                ended[pod.namespace] = max(ended.get(pod.namespace, 0), pod.ended_at_s)
        living.update(self._namespaces_within(target, pods))
        if living or state is State.PROFILING or target.all or target.cgroups or target.pids:
            living.add(SOMETHING)
        if state is State.NO_TARGETS:
            living.clear()
        elif not is_resolved and pods.problems:
            living.update(self._reach(policy))
        needs_pods = bool(target.pods or (decision.slot and decision.slot.targets.held))
        misses_pods = is_resolved and needs_pods and _has_unknown_pods(pods)
        offset_s = time.monotonic() - time.time() + _API_CLOCK_SLACK_S
        ends = tuple((name, self._store.clock.at(at_s + offset_s)) for name, at_s in ended.items())
        return Seen(
            policy.uid, policy.generation, outcome, tuple(sorted(living)), ends, misses_pods
        )

    def _chosen(self, policy: AssignedPolicy, target: Target) -> Iterator[PodRecord]:
        namespaces = {policy.scope.namespace} if policy.is_tenant else self._by_namespace.keys()
        for namespace in namespaces - self._excluded - {*target.exclude.namespaces}:
            for pod in self._by_namespace.get(namespace, ()):
                if target.all or (target.pods and matches(target.pods, policy.scope, pod)):
                    yield pod

    def _namespaces_within(self, target: Target, pods: PodDirectory) -> set[str]:
        """Of the pods that a target reaches by cgroup or by PID."""
        local_pods = pods.last_inventory.local_pods if pods.last_inventory else ()
        paths = [
            *target.cgroups,
            *filter(None, map(read_cgroup, target.pids if local_pods else ())),
        ]
        found = {
            record.namespace
            for record, cgroup in (local_pods if paths else ())
            for n, path in enumerate(paths)
            if is_within(path, cgroup.path)
            or (n < len(target.cgroups) and is_within(cgroup.path, path))
        }
        return found - self._excluded - {*target.exclude.namespaces}


def _idle(policy: AssignedPolicy, profiler: Profiler) -> Value:
    """As `Seen.idle`."""
    tree, target = profiler.node.resolver.tree, getattr(policy.spec, "target", None)
    if tree is None or target is None or target.all or target.pids or target.pods:
        return ()
    usage = []
    for path in target.cgroups:
        try:
            cpu_time = Path(f"{tree.mount}/{path}/cpu.stat").read_text().split()[1]
        except (OSError, IndexError):
            return ()
        if tree.is_populated(path):
            return ()
        usage.append(f"{tree.id_of(path)}:{cpu_time}")
    return tuple(usage)


def _outcome(decision: Decision) -> Value:
    if decision.state is not State.FAILED:
        return _OUTCOMES[decision.state]
    why = decision.notices[0].reason
    return (GapReason.NODE_FULL,) if why == GapReason.NODE_FULL else (GapReason.FAILED, why)


def _may_hold_pods(cgroup: str) -> bool:
    """A kubelet may keep its pods below any cgroup but the services' and the users'."""
    return "kubepods" in cgroup or not cgroup.startswith(("/system.slice/", "/user.slice/"))


def _has_unknown_pods(pods: PodDirectory) -> bool:
    inventory = pods.last_inventory
    if inventory is None or not inventory.pods.failure:
        return False
    return sum(len(root.pods) for root in inventory.roots) > len(inventory.local_pods)
