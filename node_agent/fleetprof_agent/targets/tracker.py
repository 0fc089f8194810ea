"""Resolves every policy's target, pods and exclusions included, and knows when to do so again.

An exclusion must hold from a cgroup's first tick, before the agent can have heard of it. So the
kernel holds back what is new, and the agent lets it through: a pod once it is identified, and a
cgroup that might be an excluded one once it has been seen not to be.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from fleetprof.api.policy import Target
from fleetprof.api.reasons import NoticeReason
from fleetprof_agent.system.cgroups import is_within
from fleetprof_agent.system.problems import Problem, ProblemError
from fleetprof_agent.targets.listings import Folder, Listings
from fleetprof_agent.targets.pods.directory import NotYetListedError, PodDirectory
from fleetprof_agent.targets.pods.feed import PodFeed
from fleetprof_agent.targets.pods.inventory import LocalPod, PodInventory
from fleetprof_agent.targets.pods.record import PodRecord
from fleetprof_agent.targets.pods.selection import Scope, cgroups_of, matches
from fleetprof_agent.targets.pods.targeted import Targeted
from fleetprof_agent.targets.resolver import NO_CGROUP_V2, Pins, Resolved, Resolver, missing
from fleetprof_agent.targets.watch import CgroupWatch

_BLIND = Problem(
    NoticeReason.NO_INOTIFY,
    "The node has no room for another inotify watch, so new pods and cgroups are sampled late. "
    "Raise fs.inotify.max_user_watches and fs.inotify.max_user_instances, and restart the agent.",
)


class Request(NamedTuple):
    target: Target
    pins: Pins
    scope: Scope


Finding = Resolved | Problem | None
"""None until the agent's first list of pods has come or failed."""


class _Choice(NamedTuple):
    """A policy's pods. Matching each pod against each policy is most of a turn, so it is kept."""

    request: Request
    inventory: PodInventory
    pods: frozenset[frozenset[int]]
    held: frozenset[int]
    released: frozenset[int]
    excluded: list[str]
    notices: list[Problem]
    chosen: list[PodRecord]


class TargetTracker:
    def __init__(
        self, resolver: Resolver, feed: PodFeed | None, excluded_namespaces: Collection[str]
    ) -> None:
        self._resolver, self._excluded_namespaces = resolver, frozenset(excluded_namespaces)
        self._watch = CgroupWatch()
        self._listings = Listings(resolver.tree.mount) if resolver.tree else None
        self.pods = PodDirectory(feed, resolver.tree, resolver.root)
        fds = (self._watch.fd, self._listings.fd if self._listings else None)
        self.fds = {fd for fd in fds if fd is not None}
        """They become readable when `cgroups_changed` should be called."""
        self._requests: Mapping[str, Request] = {}
        self._choices: dict[str, _Choice] = {}
        self._outcome: object = None
        self.targeted = Targeted()
        self._noted: dict[str, tuple[Request, PodInventory | None]] = {}

    def cgroups_changed(self) -> bool:
        return self._watch.changed() | bool(self._listings and self._listings.changed())

    def resolve_all(self, requests: Mapping[str, Request]) -> dict[str, Finding]:
        self._requests, tree = requests, self._resolver.tree
        self._choices = {uid: each for uid, each in self._choices.items() if uid in requests}
        self._resolver.look_afresh()
        paths = {self._resolver.root} if requests else set()
        for target, _, _ in requests.values():
            paths.update(target.cgroups, target.exclude.cgroups)
        if tree and self._listings:
            self._watch.watch_only(tree.mount, paths)
            with self._listings.one_pass():
                if requests:
                    self.pods.refresh(self._listings)
                findings = {uid: self._find(uid, request) for uid, request in requests.items()}
        else:
            findings = {uid: self._find(uid, request) for uid, request in requests.items()}
        self._note_targeted()
        notices = [each.notices for each in findings.values() if isinstance(each, Resolved)]
        root_id = tree.id_of(self._resolver.root) if tree else None
        self._outcome = (findings, notices, root_id, self.pods.parents, self.pods.problems)
        return dict(findings)

    def finds_a_change(self) -> bool:
        """Most events of pods and cgroups change no target, and need no turn."""
        before = self._outcome
        self.resolve_all(self._requests)
        return self._outcome != before

    def close(self) -> None:
        self.pods.names.stop_waiting()
        self._watch.close()
        if self._listings:
            self._listings.close()

    def _note_targeted(self) -> None:
        inventory, noted = self.pods.last_inventory, self._noted
        self._noted = {uid: (request, inventory) for uid, request in self._requests.items()}
        self.targeted.keep_only(self._requests)
        for uid, request in self._requests.items():
            if uid not in noted or noted[uid][1] is not inventory or noted[uid][0] != request:
                self.targeted.note(
                    uid, _targeted(request.target, inventory, self._choices.get(uid))
                )

    def _find(self, uid: str, request: Request) -> Finding:
        target = request.target
        namespaces = self._excluded_namespaces.union(target.exclude.namespaces)
        try:
            guards = frozenset(self._guards(target))
            if target.pods or namespaces:
                resolved = self._with_pods(uid, request, namespaces)
            else:
                resolved = self._resolver.resolve(target, request.pins)
        except ProblemError as error:
            return error.problem
        except NotYetListedError:
            return None
        is_late = (
            self._listings and self._listings.is_blind and (target.pods or namespaces or guards)
        )
        notices = (*resolved.notices, _BLIND) if is_late else resolved.notices
        return replace(resolved, guards=guards, notices=notices)

    def _with_pods(self, uid: str, request: Request, namespaces: frozenset[str]) -> Resolved:
        target, pins, _ = request
        if self._resolver.tree is None:
            raise ProblemError(*NO_CGROUP_V2)
        holds = bool(namespaces and (target.all or target.cgroups or target.pids))
        try:
            inventory = self.pods.inventory(reaches_beyond_pods=holds)
        except ProblemError:
            self._resolver.resolve(target, {})  # A wrong view of the node is the likelier cause.
            raise
        choice = self._choices.get(uid)
        if not choice or choice.inventory is not inventory or choice.request != request:
            choice = self._choices[uid] = _choice(request, inventory, namespaces, holds)
        resolved = self._resolver.resolve(target, pins, choice.excluded)
        return replace(
            resolved,
            pods=choice.pods,
            held=choice.held,
            released=choice.released,
            notices=(*self.pods.problems, *resolved.notices, *choice.notices),
        )

    def _guards(self, target: Target) -> Iterator[tuple[int, int]]:
        """Each ancestor of an excluded cgroup, and its newest child. Ids only ever grow.

        A child is looked for after its parent is listed, so none that is older can be missed.
        """
        tree, root = self._resolver.tree, self._resolver.root
        if tree is None or self._listings is None:
            return
        anywhere = target.all or target.pids or target.pods
        for path in sorted(_ancestors(target.exclude.cgroups)):
            reaches = anywhere or any(is_within(path, each) for each in target.cgroups)
            if reaches and is_within(path, root) and (cgroup_id := tree.id_of(path)):
                children = self._listings.children(Folder(path, cgroup_id)).values()
                yield cgroup_id, max((child.id for child in children), default=0)


def _targeted(
    target: Target, inventory: PodInventory | None, choice: _Choice | None
) -> list[PodRecord] | None:
    """The pods that a policy's samples can be of, if that is known."""
    if inventory is None or target.pids:
        return None
    chosen = choice.chosen if choice else []
    if not (target.all or target.cgroups):
        return chosen
    if not inventory.pods.are_current:
        return None
    excluded, paths = set(choice.excluded if choice else ()), target.cgroups
    return chosen + [
        record
        for record, (_, path, *_) in inventory.local_pods
        if path not in excluded
        if target.all or any(is_within(path, each) or is_within(each, path) for each in paths)
    ]


def _ancestors(paths: Iterable[str]) -> set[str]:
    return {path[:at] or "/" for path in paths for at, mark in enumerate(path) if mark == "/"}


def _choice(
    request: Request, inventory: PodInventory, namespaces: frozenset[str], holds: bool
) -> _Choice:
    allowed = [pod for pod in inventory.local_pods if pod.record.namespace not in namespaces]
    chosen, notices = _choose(request.target, request.scope, allowed, namespaces)
    return _Choice(
        request,
        inventory,
        frozenset(chosen.values()),
        held=frozenset(root.folder.id for root in inventory.roots if holds),
        released=frozenset(pod.cgroup.id for pod in allowed if holds),
        excluded=[
            pod.cgroup.path for pod in inventory.local_pods if pod.record.namespace in namespaces
        ],
        notices=notices,
        chosen=[pod.record for pod in allowed if pod.record.uid in chosen],
    )


def _choose(
    target: Target, scope: Scope, allowed: Collection[LocalPod], excluded: frozenset[str]
) -> tuple[dict[str, frozenset[int]], list[Problem]]:
    """The cgroups of each pod that the policy gets, by its UID, and what it names in vain."""
    if (wanted := target.pods) is None:
        return {}, []
    any_labels = wanted.model_copy(update={"selector": None})
    unmatchable = [
        f"pod {record.namespace}/{record.name}"
        for record, _ in allowed
        if wanted.selector and record.labels is None and matches(any_labels, scope, record)
    ]
    pods = [
        pod
        for pod in allowed
        if matches(wanted, scope, pod.record)
        and not any(is_within(pod.cgroup.path, each) for each in target.exclude.cgroups)
    ]
    declared = {name for pod in pods for name in pod.record.container_names}
    absent = {
        "Excluded": [f"namespace {name}" for name in wanted.namespaces if name in excluded],
        "With too many labels for a selector to be tried": unmatchable,
        "In none of the selected pods": [
            f"container {name}" for name in wanted.containers if pods and name not in declared
        ],
    }
    chosen = {
        pod.record.uid: cgroups
        for pod in pods
        if (cgroups := frozenset(cgroups_of(pod, wanted.containers, scope)))
    }
    return chosen, [missing(why, each) for why, each in absent.items() if each]
