"""From the paths and PIDs in a target to what exists right now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fleetprof.api.policy import Target
from fleetprof.api.reasons import FailureReason, NoticeReason
from fleetprof.base.listing import some
from fleetprof_agent.process.stat import read_cgroup, read_stat
from fleetprof_agent.system.cgroups import CgroupTree, is_within
from fleetprof_agent.system.host import nested_pid_namespace
from fleetprof_agent.system.problems import Problem, ProblemError

NO_CGROUP_V2 = Problem(
    FailureReason.NO_CGROUP_V2,
    "No cgroup v2 hierarchy is mounted, so cgroups can be neither targeted nor excluded. Mount "
    "the host's /sys/fs/cgroup into the agent, or boot with systemd.unified_cgroup_hierarchy=1.",
)
CGROUP_NAMESPACE = Problem(
    FailureReason.CGROUP_NAMESPACE,
    "The agent sees only its own part of the cgroup hierarchy. Mount the host's /sys/fs/cgroup "
    "into it, or pass --cgroup-root / if this part is the whole node.",
)
PID_NAMESPACE = Problem(
    FailureReason.PID_NAMESPACE,
    "The agent is in a PID namespace that hides processes from it, so it cannot identify or name "
    "them. Run it in the node's PID namespace (hostPID: true).",
)

Pins = Mapping[int, int | None]
"""For each PID, the start time of the process that it first meant; None if it meant none."""


@dataclass(frozen=True)
class Resolved:
    everything: bool = False
    cgroups: frozenset[int] = frozenset()
    excluded: frozenset[int] = frozenset()
    processes: frozenset[tuple[int, int]] = frozenset()
    """PID and start time in clock ticks."""
    notices: tuple[Problem, ...] = field(default=(), compare=False)
    pods: frozenset[frozenset[int]] = frozenset()
    """For each pod, its cgroup, or those of its chosen containers."""
    held: frozenset[int] = frozenset()
    """Nothing below these cgroups is sampled, but for what is below a `released` one."""
    released: frozenset[int] = frozenset()
    guards: frozenset[tuple[int, int]] = frozenset()
    """A cgroup and its newest child. No newer child is sampled."""

    @property
    def count(self) -> int:
        return self.everything + len(self.cgroups) + len(self.processes) + len(self.pods)


def pin_processes(pids: Sequence[int], pins: Pins) -> Pins:
    """Keeps what each PID already meant, so that an edit does not follow a reused one."""

    def start_of(pid: int) -> int | None:
        stat = read_stat(pid)
        return None if stat is None or stat.is_thread else stat.start_ticks

    return {pid: pins[pid] if pid in pins else start_of(pid) for pid in pids}


class Resolver:
    """`speaks_for_node`: paths and PIDs are the node's, not just as this process sees them."""

    def __init__(self, cgroup_root: str | None, speaks_for_node: bool) -> None:
        self.tree = CgroupTree.find()
        self.root = cgroup_root or "/"
        self._speaks_for_node = speaks_for_node
        self._needs_whole_tree = speaks_for_node and cgroup_root is None
        self._hides_processes: dict[str, bool] = {}

    def look_afresh(self) -> None:
        """Until this is called, what is dear to find out is shared among policies."""
        self._hides_processes = {}

    def root_id(self) -> int:
        """The cgroup that sampling is confined to, or zero for the whole machine."""
        if self.root == "/" and (self.tree is None or self.tree.is_whole):
            return 0
        if self.tree is None:
            raise ProblemError(*NO_CGROUP_V2)
        if root_id := self.tree.id_of(self.root):
            return root_id
        raise ProblemError(
            FailureReason.CGROUP_ROOT_MISSING,
            f"The agent's --cgroup-root {self.root} does not exist under {self.tree.mount}. "
            "Create it, or correct the flag.",
        )

    def resolve(self, target: Target, pins: Pins, held: Sequence[str] = ()) -> Resolved:
        """Its cgroups and PIDs. Raises ProblemError where the answer could not be trusted.

        `held` are cgroups that the caller keeps from being sampled.
        """
        self._check_view(target)
        excluded = (*target.exclude.cgroups, *held)
        absent: dict[str, list[str]] = {}
        cgroups, processes, everything = set(), set(), False
        for path in ("/",) if target.all else target.cgroups:
            covers_root = is_within(self.root, path)
            if why := self._out_of_reach(self.root if covers_root else path, excluded):
                absent.setdefault(why, []).append(f"cgroup {path}")
            elif covers_root:
                everything = True
            elif self.tree and (cgroup_id := self.tree.id_of(path)):
                cgroups.add(cgroup_id)
            else:
                absent.setdefault("Not found, and awaited", []).append(f"cgroup {path}")
        for pid, start_ticks in pins.items():
            if why := self._why_not_process(pid, start_ticks, excluded):
                absent.setdefault(why, []).append(f"PID {pid}")
            elif start_ticks is not None:
                processes.add((pid, start_ticks))
        excluded_ids = map(self.tree.id_of, target.exclude.cgroups) if self.tree else ()
        return Resolved(
            everything,
            frozenset(cgroups),
            frozenset(filter(None, excluded_ids)),
            frozenset(processes),
            tuple(missing(why, names) for why, names in absent.items()),
        )

    def _check_view(self, target: Target) -> None:
        nested = nested_pid_namespace()
        if self.tree is None:
            if target.cgroups or target.exclude.cgroups:
                raise ProblemError(*NO_CGROUP_V2)
            if nested and (self._speaks_for_node or target.all):
                raise ProblemError(*PID_NAMESPACE)
            return
        if self._needs_whole_tree and not self.tree.is_whole:
            raise ProblemError(*CGROUP_NAMESPACE)
        if nested:
            paths = [self.root] if self._speaks_for_node or target.all else target.cgroups
            for path in paths:
                if path not in self._hides_processes:
                    self._hides_processes[path] = self.tree.has_foreign_processes(path)
                if self._hides_processes[path]:
                    raise ProblemError(*PID_NAMESPACE)

    def _out_of_reach(self, path: str, excluded: Sequence[str]) -> str | None:
        if not is_within(path, self.root):
            return f"Outside the agent's --cgroup-root {self.root}"
        return "Excluded" if any(is_within(path, each) for each in excluded) else None

    def _why_not_process(self, pid: int, start: int | None, excluded: Sequence[str]) -> str | None:
        stat = read_stat(pid)
        if start is None:
            if stat and stat.is_thread:
                return "A thread, not a process (give its process's PID)"
            return "No such process when the policy arrived"
        if stat is None or stat.exited or stat.start_ticks != start:
            return "Exited"
        path = read_cgroup(pid)
        why = path and self._out_of_reach(path, excluded)
        # /proc/PID/cgroup counts from our cgroup namespace's root, which the mount may not.
        return why if path and why and self.tree and self.tree.holds(path, pid) else None


def missing(why: str, names: Sequence[str]) -> Problem:
    return Problem(NoticeReason.TARGET_MISSING, f"{why}: {some(name[:120] for name in names)}.")
