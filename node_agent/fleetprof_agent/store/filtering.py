"""Cuts intervals down to what a query may see, with ledgers that still balance.

A dropped sample belongs to no known pod, so any pod that was a target may have lost it: a filtered
answer keeps all such drops, and its drop rate is an upper bound. The rest count as filtered.

A request in a namespace gets no kernel frames, host processes or count of filtered ticks. From a
cluster policy it gets no tax either, and drops are scaled to its share, but never to zero.

A tenant gets the samples that carry its namespace's UID. Those without one are told by time: they
are its own if their interval began after the namespace was made. In an interval that spans that
moment they may be a predecessor's, and are its own only if the same pod or process shows up later.
What stays in doubt is left out, and reported as a gap.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from fleetprof.api.agent_pb2 import NameCheck
from fleetprof.api.name_checks import check_names, is_named
from fleetprof.api.protocol import GapReason
from fleetprof.api.workloads import WITH_RANDOM_POD_NAMES
from fleetprof.coverage.gaps import Span
from fleetprof.profiles.labels import PID, Labels, Pod
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import FrameKind, Interval, Stack
from fleetprof_agent.store.jobs import Query
from fleetprof_agent.targets.pods.recent import identified


class QueryFilter:
    """For one query. `later` reads a few of the intervals that follow the namespace's making."""

    def __init__(
        self, query: Query, skew_ns: int, later: Callable[[], Iterable[Interval]] = tuple
    ) -> None:
        self._query, self._skew_ns, self._later = query, skew_ns, later
        self._is_narrow = bool(query.confined_to or query.filters)
        self._labels = functools.cache(lambda pod: identified(pod, query.known_pods))
        self._is_asked_for = functools.cache(lambda pod: _is_asked_for(pod, query))
        self._seen: set[Pod] = set()
        self._has_kept = False
        self.doubts: dict[GapReason, Span] = {}
        """Within each span, samples were left out that may be what was asked for."""

    def keeps(self, labels: Labels, interval: Interval) -> bool:
        """By its pod and PID alone."""
        if not self._is_narrow:
            return True
        pod = labels.pod and self._labels(labels.pod)
        return bool(pod and self._is_asked_for(pod) and self._may_see(pod, _pid(labels), interval))

    def apply(self, interval: Interval) -> Interval:
        query, named = self._query, self._identified(interval)
        if not self._is_narrow:
            return replace(named, at_risk=None)
        kept_owners = self._sort_out(named)
        part = named.where(lambda labels: (labels.pod, _pid(labels)) in kept_owners)
        counts, part.at_risk = part.counts, None
        self._has_kept |= bool(counts)
        # Exact on-CPU. Off-CPU, blocks are not counted by stack, so they are shared out as time is.
        whole, kept, total = interval.ledger, counts.total(), interval.counts.total()
        recorded = _share(whole.recorded, kept, total) if kept else 0
        drops = [whole.map_full, whole.buffer_full, whole.missed]
        if not (kept or self._was_at_risk(interval)):
            drops = [0, 0, 0]
        if not query.confined_to:
            others = whole.recorded - recorded + whole.dropped - sum(drops)
            own = Ledger(whole.ticks, whole.filtered + others, recorded, *drops)
            part.ledger = replace(own, short=whole.short, thinned=whole.thinned)
            return part
        part.node_tax = None  # It follows what other tenants do.
        if query.is_guest:
            # The policy's own figures would tell how busy its other targets were.
            drops = [max(_share(each, kept, total), 1) if each else 0 for each in drops]
            part.cpu_tax = None
        part.ledger = Ledger(recorded + sum(drops), 0, recorded, *drops)
        return part.rewritten(_without_kernel)

    def names(self) -> list[NameCheck]:
        """Of the filters, if they have left nothing."""
        return [] if self._has_kept else check_names(self._query.filters, self._seen)

    def _identified(self, interval: Interval) -> Interval:
        return interval.relabelled(lambda own: own.with_pod(own.pod and self._labels(own.pod)))

    def _sort_out(self, interval: Interval) -> set[tuple[Pod, int]]:
        """The pods and processes to keep."""
        kept, reasons = set(), set()
        for pod, pid in {(labels.pod, _pid(labels)) for labels in interval.label_sets()}:
            if pod is None:
                continue
            if not pod.namespace:
                reasons.add(GapReason.UNIDENTIFIED)
            elif may_see := self._may_see(pod, pid, interval):
                self._seen.add(pod)
                if self._is_asked_for(pod):
                    kept.add((pod, pid))
            elif may_see is None and self._is_asked_for(pod):
                reasons.add(GapReason.UNATTRIBUTED)
        start_ns = interval.start_ns - self._skew_ns
        for reason in reasons:
            edges_ns = (start_ns, start_ns + interval.duration_ns, *self.doubts.get(reason, ()))
            self.doubts[reason] = min(edges_ns), max(edges_ns)
        return kept

    def _may_see(self, pod: Pod, pid: int, interval: Interval) -> bool | None:
        """None where that can't be told."""
        query = self._query
        if not _may_be_own(pod, query):
            return False
        if pod.namespace_uid or not query.confined_uid or self._is_after_birth(interval):
            return True
        return _life_of(pod, pid) in self._later_lives or None

    def _is_after_birth(self, interval: Interval) -> bool:
        return interval.start_ns - self._skew_ns >= self._query.born_ns

    @functools.cached_property
    def _later_lives(self) -> set[tuple[str, int]]:
        return {
            _life_of(pod, _pid(labels))
            for interval in self._later()
            for labels in interval.label_sets()
            if (pod := labels.pod) and _may_be_own(pod, self._query)
            if pod.namespace_uid or self._is_after_birth(interval)
        }

    def _was_at_risk(self, interval: Interval) -> bool:
        """For an interval that has no sample of what was asked for."""
        query = self._query
        if interval.at_risk is None:
            return not query.is_guest
        return any(
            _may_be_own(pod, query) and self._is_asked_for(pod._replace(container=query.container))
            for pod in interval.at_risk
        )


def check_recent(query: Query) -> list[NameCheck]:
    """The filters' names among the node's pods, with samples or without."""
    if not query.filters:
        return []
    pods = (pod for each in query.known_pods.values() if each for pod in each.describe_all())
    return check_names(query.filters, [pod for pod in pods if _may_be_own(pod, query)])


def _may_be_own(pod: Pod, query: Query) -> bool:
    return query.confined_to in ("", pod.namespace) and (
        not query.confined_uid or pod.namespace_uid in ("", query.confined_uid)
    )


def _is_asked_for(pod: Pod, query: Query) -> bool:
    return (
        bool(pod.namespace)
        and query.namespace in ("", pod.namespace)
        and (not query.workload or is_named(query.workload, f"{pod.workload_kind}/{pod.workload}"))
        and query.revision in ("", pod.revision)
        and query.pod in ("", pod.name)
        and query.container in ("", pod.container)
    )


def _pid(labels: Labels) -> int:
    return int(labels.get(PID) or 0)


def _life_of(pod: Pod, pid: int) -> tuple[str, int]:
    """What a namespace and its successor don't have in common."""
    return pod.name, 0 if pod.workload_kind in WITH_RANDOM_POD_NAMES else pid


def _share(amount: int, part: int, whole: int) -> int:
    """Rounded up."""
    return -(-amount * part // whole) if whole else 0


def _without_kernel(stack: Stack) -> Stack:
    frames = tuple(frame for frame in stack.frames if frame.kind is not FrameKind.KERNEL)
    return stack.with_frames(frames)
