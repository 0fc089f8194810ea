"""Fits the policies that want to sample into what the node and its kernel allow. Pure.

Cluster policies are served first. What they leave of the places, the filter and the map memory is
split evenly among namespaces, however many policies each has.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetprof.api.policy import MAX_BUFFER_PAGES, MAX_STACKS, PolicySpec
from fleetprof.api.protocol import State
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.budgets.thinning import one_in
from fleetprof_agent.budgets.throttle import Cap
from fleetprof_agent.collectors.buffers import stream_bytes
from fleetprof_agent.collectors.maps import BYTES_PER_COUNT, MAX_FILTER_ENTRIES
from fleetprof_agent.collectors.plan import BlockSettings, Slot
from fleetprof_agent.engine.growth import Size
from fleetprof_agent.system.host import Limits
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.targets.resolver import Resolved

# The kernel throttles a timer that nears its limit within one scheduler tick, so keep clear of it.
_USABLE_SHARE_OF_RATE_LIMIT = 0.75
_MIN_ENTRIES = 4096
_INTERVALS_OF_ROOM = 6
_NO_MEMORY_LEFT = Problem(
    "NodeFull",
    "The node has no map memory left for tenants. Ask the cluster's administrator to raise it.",
)


class DesiredSampling(NamedTuple):
    spec: PolicySpec
    targets: Resolved
    size: Size
    """The spec's, or what autoGrow has made of it."""
    cap: Cap | None = None
    """What budgets allow."""
    namespace: str = ""
    """Set for a tenant's policy."""
    block_cap: Cap | None = None
    """The same as `cap`, for OffCPU."""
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


@dataclass
class Admission:
    decisions: dict[str, Decision] = field(default_factory=dict)
    map_entries: int = 0


def failed(problem: Problem) -> Decision:
    return Decision(State.FAILED, (problem,))


def usable_rate_hz(limits: Limits) -> int:
    return max(int(limits.max_sample_rate_hz * _USABLE_SHARE_OF_RATE_LIMIT), 1)


def admit(wishes: Mapping[str, DesiredSampling], room: NodeCapacity) -> Admission:
    """Among equal claims, earlier wishes win over later ones."""
    admission, cpus = Admission(), len(room.limits.cpus)
    wanting = {uid: wish for uid, wish in wishes.items() if wish.targets.count}
    places = _Places(MAX_FILTER_ENTRIES - room.own_entries)
    for uid, wish in wanting.items():
        if not wish.namespace and (problem := places.take(uid, wish)):
            admission.decisions[uid] = failed(problem)
    needs = {uid: _bytes_needed(wishes[uid], cpus) for uid in places.taken}
    shares = _fair_shares(needs, max(room.free_bytes, 0))
    left_bytes = max(room.free_bytes, 0) - sum(shares.values())

    # The least that a policy can run with must not come out of the cluster's share.
    least_bytes = max(stream_bytes(1, cpus), (1 + cpus) * BYTES_PER_COUNT)
    tenants: list[str] = []
    for uid in _tenants_in_turn(wanting, places):
        has_memory = len(tenants) < left_bytes // least_bytes
        if problem := places.take(uid, wishes[uid]) if has_memory else _NO_MEMORY_LEFT:
            admission.decisions[uid] = failed(problem)
        else:
            tenants.append(uid)
            needs[uid] = _bytes_needed(wishes[uid], cpus)
    shares |= _by_namespace(tenants, wishes, needs, least_bytes, left_bytes)

    for uid, wish in wishes.items():
        if uid not in admission.decisions:
            size = wish.size
            if uid in shares:
                if shares[uid] < needs[uid]:
                    size = _size_within(wish, shares[uid], cpus)
                if not _streams(wish):
                    admission.map_entries += shares[uid] // BYTES_PER_COUNT
            admission.decisions[uid] = _decide(wish, room, size)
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

    def take(self, uid: str, wish: DesiredSampling) -> Problem | None:
        targets = wish.targets
        if len(self.taken) == shared.MAX_POLICIES:
            return self._full(wish, f"{shared.MAX_POLICIES} policies")
        if (entries := self.entries_for([targets])) > self.free_entries:
            return self._full(wish, f"{MAX_FILTER_ENTRIES} cgroups and PIDs")
        self.taken[uid] = wish
        self.free_entries -= entries
        self._pods = self._pods.union(targets.held, targets.released, *targets.pods)
        return None

    def _full(self, wish: DesiredSampling, limit: str) -> Problem:
        if not wish.namespace:
            # Tenants' policies give way by themselves.
            remedy = "Suspend, narrow or delete another ProfilingPolicy."
        elif own := sum(each.namespace == wish.namespace for each in self.taken.values()):
            remedy = (
                f"Namespaces share that evenly, and this one's share is taken by {own} of its "
                "policies. Suspend, narrow or delete one of those."
            )
        else:
            remedy = (
                "Namespaces share that evenly, and too little is left for this one. It starts when "
                "there is room; ask the cluster's administrator."
            )
        return Problem("NodeFull", f"A node holds at most {limit} at once. {remedy}")


def _tenants_in_turn(wishes: Mapping[str, DesiredSampling], places: _Places) -> list[str]:
    """Every namespace's first policy, then every second one, and so on.

    Those that would take more than their namespace's share of the filter get what is left.
    """
    tenants = [uid for uid, wish in wishes.items() if wish.namespace]
    tenants.sort(key=lambda uid: not wishes[uid].is_running)
    namespaces = _grouped(tenants, wishes)
    targets = {name: [wishes[uid].targets for uid in own] for name, own in namespaces.items()}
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
    wishes: Mapping[str, DesiredSampling],
    needs: Mapping[str, int],
    least: int,
    available: int,
) -> dict[str, int]:
    """Each gets the least, and the rest is split among namespaces and then within each."""
    shares = {uid: min(needs[uid], least) for uid in uids}
    more = {
        name: {uid: needs[uid] - shares[uid] for uid in own}
        for name, own in _grouped(uids, wishes).items()
    }
    totals = {name: sum(own.values()) for name, own in more.items()}
    for name, share in _fair_shares(totals, available - sum(shares.values())).items():
        for uid, part in _fair_shares(more[name], share).items():
            shares[uid] += part
    return shares


def _grouped(uids: Iterable[str], wishes: Mapping[str, DesiredSampling]) -> dict[str, list[str]]:
    namespaces = defaultdict(list)
    for uid in uids:
        namespaces[wishes[uid].namespace].append(uid)
    return namespaces


def _streams(wish: DesiredSampling) -> bool:
    return wish.spec.collection.mode == "Stream"


def _bytes_needed(wish: DesiredSampling, cpus: int) -> int:
    if _streams(wish):
        return stream_bytes(wish.size.buffer_pages, cpus)
    # maxStacks is a quota: a policy can't find more stacks than it has ticks.
    ticks = wish.spec.sampling.frequency_hz * cpus * wish.spec.collection.interval_s
    entries = min(wish.size.max_stacks, max(math.ceil(ticks * _INTERVALS_OF_ROOM), _MIN_ENTRIES))
    if wish.spec.takes_off_cpu:
        entries = wish.size.max_stacks
    # CPUs that pass the quota's check at the same moment can each add one stack more.
    return (entries + cpus) * BYTES_PER_COUNT


def _size_within(wish: DesiredSampling, share_bytes: int, cpus: int) -> Size:
    """Never less than one page or stack."""
    if not _streams(wish):
        return wish.size._replace(max_stacks=max(share_bytes // BYTES_PER_COUNT - cpus, 1))
    pages = wish.size.buffer_pages
    while pages > 1 and stream_bytes(pages, cpus) > share_bytes:
        pages //= 2
    return wish.size._replace(buffer_pages=pages)


def _fair_shares(needs: Mapping[str, int], available: int) -> dict[str, int]:
    """Small needs are met in full, and the large ones split the rest evenly."""
    shares = {}
    for served, uid in enumerate(sorted(needs, key=needs.__getitem__)):
        shares[uid] = min(needs[uid], available // (len(needs) - served))
        available -= shares[uid]
    return shares


def _decide(wish: DesiredSampling, room: NodeCapacity, size: Size) -> Decision:
    sampling, collection, limits = wish.spec.sampling, wish.spec.collection, room.limits
    notices = list(wish.targets.notices)
    wanted_hz = wish.cap.frequency_hz if wish.cap else sampling.frequency_hz
    wanted_hz *= wish.spec.takes_on_cpu
    rate_hz = min(wanted_hz, usable_rate_hz(limits))
    if rate_hz < wanted_hz:
        message = (
            f"Sampling at {rate_hz} Hz, not {sampling.frequency_hz}, to stay clear of "
            f"kernel.perf_event_max_sample_rate ({limits.max_sample_rate_hz}). Raise that sysctl."
        )
        notices.append(Problem("RateLimited", message))
    depth = sampling.stack_depth
    if not room.walks_stacks_itself:
        depth = min(depth, max(min(limits.max_stack, shared.MAX_USER_FRAMES) - 1, 1))
    if depth < sampling.stack_depth:
        message = (
            f"Keeping {depth} user frames, not {sampling.stack_depth}: without BTF the kernel "
            f"reads stacks, and stops at kernel.perf_event_max_stack ({limits.max_stack})."
        )
        notices.append(Problem("DepthLimited", message))
    if room.walks_stacks_itself and not room.has_tables and sampling.unwind != "FramePointer":
        message = (
            "Following only frame pointers: unwinding by table is for x86-64. Build with "
            "-fno-omit-frame-pointer, and set sampling.unwind to FramePointer."
        )
        notices.append(Problem("FramePointersOnly", message))
    if sampling.kernel_stacks and limits.max_stack < shared.MAX_KERNEL_FRAMES:
        message = (
            f"Kernel stacks stop at {limits.max_stack} frames. "
            f"Raise kernel.perf_event_max_stack to {shared.MAX_KERNEL_FRAMES}."
        )
        notices.append(Problem("KernelDepthLimited", message))
    granted, wanted, asked, most, unit = (
        (size[1], wish.size[1], collection.buffer_pages, MAX_BUFFER_PAGES, "pages for each CPU")
        if _streams(wish)
        else (size[0], wish.size[0], collection.max_stacks, MAX_STACKS, "distinct stacks")
    )
    if granted < asked:
        message = (
            f"Holding {granted} {unit}, not {asked}, under the node's ceiling on map memory. "
            "Raise the agent's --max-map-memory."
        )
        notices.append(Problem("MapMemoryLimited", message))
    slot = Slot(
        rate_hz,
        depth,
        sampling.kernel_stacks,
        size.max_stacks,
        size.buffer_pages if _streams(wish) else 0,
        collection.auto_grow,
        can_grow=wanted == granted < most,
        targets=wish.targets,
        unwind=sampling.unwind if room.has_tables else "FramePointer",
        blocks=_block_settings(wish) if wish.spec.takes_off_cpu else None,
    )
    state = State.PROFILING if wish.targets.count else State.NO_TARGETS
    return Decision(state, tuple(notices), slot, wish.block_cap or wish.cap)


def _block_settings(wish: DesiredSampling) -> BlockSettings:
    spec, min_block_ns = wish.spec, wish.spec.off_cpu.min_block_ns
    stacks = (spec.sampling.stack_depth, spec.sampling.kernel_stacks, spec.sampling.unwind)
    return BlockSettings(min_block_ns, one_in(wish.block_cap), (spec.target, stacks, min_block_ns))
