"""Fits the policies that want to sample into what the node and its kernel allow. Pure.

Cluster policies are served first. What they leave of the places, the filter and the map memory is
split evenly among namespaces, however many policies each has.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from fleetprof.api.policy import MAX_BUFFER_PAGES, MAX_STACKS, PolicySpec
from fleetprof.api.protocol import State
from fleetprof.api.reasons import FailureReason, NoticeReason
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.budgets.throttle import Cap
from fleetprof_agent.collectors.buffers import stream_bytes
from fleetprof_agent.collectors.maps import BYTES_PER_COUNT, MAX_FILTER_ENTRIES
from fleetprof_agent.collectors.plan import Slot
from fleetprof_agent.collectors.registry import collectors_for
from fleetprof_agent.engine.growth import Size
from fleetprof_agent.system.host import Limits
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.targets.resolver import Resolved

_MIN_ENTRIES = 4096
_INTERVALS_HELD = 6
_NO_MEMORY_LEFT = Problem(
    FailureReason.NODE_FULL,
    "The node has no map memory left for tenants. Ask the cluster's administrator to raise it.",
)


class DesiredSampling(NamedTuple):
    spec: PolicySpec
    targets: Resolved
    size: Size
    """The spec's, or what autoGrow has made of it."""
    caps: Mapping[ProfileKind, Cap] = MappingProxyType({})
    """What budgets allow."""
    namespace: str = ""
    """Set for a tenant's policy."""
    is_running: bool = False
    """It keeps its place against a tenant's policy that has no better claim."""


class NodeCapacity(NamedTuple):
    limits: Limits
    walks_stacks_itself: bool
    free_bytes: int
    """Under the ceiling on map memory, for counts and Stream buffers."""
    own_entries: int = 0
    """In the filter, for no policy in particular."""
    has_tables: bool = True
    """Whether the node can unwind by table."""


@dataclass(frozen=True)
class Decision:
    state: State
    notices: tuple[Problem, ...] = ()
    slot: Slot | None = None
    """The settings in force. They reach the kernel only in the state Profiling."""
    cap: Cap | None = None
    """That of the last of its kinds that has one."""


@dataclass
class Admission:
    decisions: dict[str, Decision] = field(default_factory=dict)
    map_entries: int = 0


def failed(problem: Problem) -> Decision:
    return Decision(State.FAILED, (problem,))


def admit(policies: Mapping[str, DesiredSampling], capacity: NodeCapacity) -> Admission:
    """Among equal claims, earlier policies win over later ones."""
    admission, cpus = Admission(), len(capacity.limits.cpus)
    wanting = {uid: policy for uid, policy in policies.items() if policy.targets.count}
    places = _Places(MAX_FILTER_ENTRIES - capacity.own_entries)
    for uid, policy in wanting.items():
        if not policy.namespace and (problem := places.take(uid, policy)):
            admission.decisions[uid] = failed(problem)
    needs = {uid: _bytes_needed(policies[uid], cpus) for uid in places.taken}
    shares = _fair_shares(needs, max(capacity.free_bytes, 0))
    left_bytes = max(capacity.free_bytes, 0) - sum(shares.values())

    # The least that a policy can run with must not come out of the cluster's share.
    least_bytes = max(stream_bytes(1, cpus), (1 + cpus) * BYTES_PER_COUNT)
    tenants: list[str] = []
    for uid in _tenants_in_turn(wanting, places):
        has_memory = len(tenants) < left_bytes // least_bytes
        if problem := places.take(uid, policies[uid]) if has_memory else _NO_MEMORY_LEFT:
            admission.decisions[uid] = failed(problem)
        else:
            tenants.append(uid)
            needs[uid] = _bytes_needed(policies[uid], cpus)
    shares |= _by_namespace(tenants, policies, needs, least_bytes, left_bytes)

    for uid, policy in policies.items():
        if uid not in admission.decisions:
            size = policy.size
            if uid in shares:
                if shares[uid] < needs[uid]:
                    size = _size_within(policy, shares[uid], cpus)
                if not _streams(policy):
                    admission.map_entries += shares[uid] // BYTES_PER_COUNT
            admission.decisions[uid] = _decide(policy, capacity, size)
    return admission


class _Places:
    """The node's places for policies, and the entries of its filter."""

    def __init__(self, entries: int) -> None:
        self.taken: dict[str, DesiredSampling] = {}
        self.free_entries = entries
        self._pods: frozenset[int] = frozenset()

    def entries_for(self, targets: Iterable[Resolved]) -> int:
        """Many policies name the same pods, which takes one entry."""
        entries, pods = 0, set[int]()
        for each in targets:
            entries += each.count - len(each.pods) + len(each.excluded) + len(each.guards)
            pods.update(each.held, each.released, *each.pods)
        return entries + len(pods - self._pods)

    def take(self, uid: str, policy: DesiredSampling) -> Problem | None:
        targets = policy.targets
        if len(self.taken) == shared.MAX_POLICIES:
            return self._full(policy, f"{shared.MAX_POLICIES} policies")
        if (entries := self.entries_for([targets])) > self.free_entries:
            return self._full(policy, f"{MAX_FILTER_ENTRIES} cgroups and PIDs")
        self.taken[uid] = policy
        self.free_entries -= entries
        self._pods = self._pods.union(targets.held, targets.released, *targets.pods)
        return None

    def _full(self, policy: DesiredSampling, limit: str) -> Problem:
        if not policy.namespace:
            # Tenants' policies give way by themselves.
            remedy = "Suspend, narrow or delete another ProfilingPolicy."
        elif own := sum(each.namespace == policy.namespace for each in self.taken.values()):
            remedy = (
                f"Namespaces share that evenly, and this one's share is taken by {own} of its "
                "policies. Suspend, narrow or delete one of those."
            )
        else:
            remedy = (
                "Namespaces share that evenly, and too little is left for this one. It starts when "
                "there is room; ask the cluster's administrator."
            )
        return Problem(FailureReason.NODE_FULL, f"A node holds at most {limit} at once. {remedy}")


def _tenants_in_turn(policies: Mapping[str, DesiredSampling], places: _Places) -> list[str]:
    """Every namespace's first policy, then every second one, and so on.

    Those that would take more than their namespace's share of the filter get what is left.
    """
    tenants = [uid for uid, policy in policies.items() if policy.namespace]
    tenants.sort(key=lambda uid: not policies[uid].is_running)
    namespaces = _grouped(tenants, policies)
    targets = {name: [policies[uid].targets for uid in own] for name, own in namespaces.items()}
    needs = {name: places.entries_for(own) for name, own in targets.items()}
    shares = _fair_shares(needs, places.free_entries)
    turns: dict[str, tuple[bool, int]] = {}
    for name, own in namespaces.items():
        within: list[Resolved] = []
        for uid, more in zip(own, targets[name], strict=True):
            is_over = needs[name] > shares[name] < places.entries_for([*within, more])
            turns[uid] = (is_over, len(within))
            within += [] if is_over else [more]
    return sorted(tenants, key=turns.__getitem__)


def _by_namespace(
    uids: Sequence[str],
    policies: Mapping[str, DesiredSampling],
    needs: Mapping[str, int],
    least: int,
    available: int,
) -> dict[str, int]:
    """Each gets the least, and the rest is split among namespaces and then within each."""
    shares = {uid: min(needs[uid], least) for uid in uids}
    more = {
        name: {uid: needs[uid] - shares[uid] for uid in own}
        for name, own in _grouped(uids, policies).items()
    }
    totals = {name: sum(own.values()) for name, own in more.items()}
    for name, share in _fair_shares(totals, available - sum(shares.values())).items():
        for uid, part in _fair_shares(more[name], share).items():
            shares[uid] += part
    return shares


def _grouped(uids: Iterable[str], policies: Mapping[str, DesiredSampling]) -> dict[str, list[str]]:
    namespaces = defaultdict(list)
    for uid in uids:
        namespaces[policies[uid].namespace].append(uid)
    return namespaces


def _streams(policy: DesiredSampling) -> bool:
    return policy.spec.collection.mode == "Stream"


def _bytes_needed(policy: DesiredSampling, cpus: int) -> int:
    if _streams(policy):
        return stream_bytes(policy.size.buffer_pages, cpus)
    # maxStacks is a quota: a policy can't find more stacks than it has events.
    spec = policy.spec
    per_s = sum(each.most_events_per_s(spec, cpus) for each in collectors_for(spec).values())
    events = per_s * spec.collection.interval_s * _INTERVALS_HELD
    entries = math.ceil(min(policy.size.max_stacks, max(events, _MIN_ENTRIES)))
    # CPUs that pass the quota's check at the same moment can each add one stack more.
    return (entries + cpus) * BYTES_PER_COUNT


def _size_within(policy: DesiredSampling, share_bytes: int, cpus: int) -> Size:
    """Never less than one page or stack."""
    if not _streams(policy):
        return policy.size._replace(max_stacks=max(share_bytes // BYTES_PER_COUNT - cpus, 1))
    pages = policy.size.buffer_pages
    while pages > 1 and stream_bytes(pages, cpus) > share_bytes:
        pages //= 2
    return policy.size._replace(buffer_pages=pages)


def _fair_shares(needs: Mapping[str, int], available: int) -> dict[str, int]:
    """Small needs are met in full, and the large ones split the rest evenly."""
    shares = {}
    for served, uid in enumerate(sorted(needs, key=needs.__getitem__)):
        shares[uid] = min(needs[uid], available // (len(needs) - served))
        available -= shares[uid]
    return shares


def _decide(policy: DesiredSampling, capacity: NodeCapacity, size: Size) -> Decision:
    sampling, collection, limits = policy.spec.sampling, policy.spec.collection, capacity.limits
    notices = list(policy.targets.notices)
    kinds, last_cap = {}, None
    for kind, collector in collectors_for(policy.spec).items():
        cap = policy.caps.get(kind)
        rate_hz = cap.frequency_hz if cap else collector.asked_hz(policy.spec)
        kinds[kind], problems = collector.settings_for(policy.spec, rate_hz, limits)
        notices += problems
        last_cap = cap or last_cap
    depth = sampling.stack_depth
    if not capacity.walks_stacks_itself:
        depth = min(depth, max(min(limits.max_stack, shared.MAX_USER_FRAMES) - 1, 1))
    if depth < sampling.stack_depth:
        message = (
            f"Keeping {depth} user frames, not {sampling.stack_depth}: without BTF the kernel "
            f"reads stacks, and stops at kernel.perf_event_max_stack ({limits.max_stack})."
        )
        notices.append(Problem(NoticeReason.DEPTH_LIMITED, message))
    if (
        capacity.walks_stacks_itself
        and not capacity.has_tables
        and sampling.unwind != "FramePointer"
    ):
        message = (
            "Following only frame pointers: unwinding by table is for x86-64. Build with "
            "-fno-omit-frame-pointer, and set sampling.unwind to FramePointer."
        )
        notices.append(Problem(NoticeReason.FRAME_POINTERS_ONLY, message))
    if sampling.kernel_stacks and limits.max_stack < shared.MAX_KERNEL_FRAMES:
        message = (
            f"Kernel stacks stop at {limits.max_stack} frames. "
            f"Raise kernel.perf_event_max_stack to {shared.MAX_KERNEL_FRAMES}."
        )
        notices.append(Problem(NoticeReason.KERNEL_DEPTH_LIMITED, message))
    granted, wanted, asked, most, unit = (
        (size[1], policy.size[1], collection.buffer_pages, MAX_BUFFER_PAGES, "pages for each CPU")
        if _streams(policy)
        else (size[0], policy.size[0], collection.max_stacks, MAX_STACKS, "distinct stacks")
    )
    if granted < asked:
        message = (
            f"Holding {granted} {unit}, not {asked}, under the node's ceiling on map memory. "
            "Raise the agent's --max-map-memory."
        )
        notices.append(Problem(NoticeReason.MAP_MEMORY_LIMITED, message))
    slot = Slot(
        kinds,
        depth,
        sampling.kernel_stacks,
        size.max_stacks,
        size.buffer_pages if _streams(policy) else 0,
        collection.auto_grow,
        can_grow=wanted == granted < most,
        targets=policy.targets,
        unwind=sampling.unwind if capacity.has_tables else "FramePointer",
    )
    state = State.PROFILING if policy.targets.count else State.NO_TARGETS
    return Decision(state, tuple(notices), slot, last_cap)
