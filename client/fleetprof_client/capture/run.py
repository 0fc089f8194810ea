"""One capture from start to end: checks, applies, waits, fetches, removes, and tells the cost."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fleetprof.api.names import NODE_PLURAL
from fleetprof.api.profile_request import MAX_NODES
from fleetprof.api.protocol import State
from fleetprof.api.reasons import ReadyReason
from fleetprof.api.status import PolicyStatus, Summary
from fleetprof.api.units import format_percent, parse_percent
from fleetprof.errors import FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof.profiles.model import Profile
from fleetprof.verdict import conditions
from fleetprof.verdict.conditions import counted
from fleetprof.verdict.quality import in_flags
from fleetprof_client.capture.policy import START_S, Capture, Settings, condition
from fleetprof_client.capture.workload import Workload
from fleetprof_client.fetch.client import Client
from fleetprof_client.fetch.gathering import gather
from fleetprof_client.fetch.query import Query, Span
from fleetprof_client.kube.cluster import Access, Cluster
from fleetprof_client.outcomes import FlaggedError
from fleetprof_client.progress import Progress
from fleetprof_client.reporters.wording import timestamp
from fleetprof_client.reporting.delivery import Delivery

_STARTING_POLL_S = 0.25
_POLL_S = 1.0
_PODS_EVERY_S = 10.0
_SETTLING_S = 3.0
"""An agent may hear of a pod that has just started a moment after the API server does."""
_WORTH_TELLING = 0.1
"""The share of samples that a binary must spoil to be named."""
_MAX_FLAWS = 3
_MAX_NODES_READ = 50
_TOLD = (
    conditions.CAPPED,
    conditions.ALIASING_RISK,
    conditions.STALLED,
    conditions.THROTTLED,
    conditions.OVER_BUDGET,
    conditions.SAMPLES_DROPPED,
)


def run_capture(
    cluster: Cluster,
    target: tuple[str, str, str],
    settings: Settings,
    delivery: Delivery,
    progress: Progress,
    flags: Mapping[str, str],
) -> None:
    """`target` is a workload's kind, name and namespace. `flags` are by the field they set."""
    client = Client(cluster, namespace=target[2])
    workload = Workload(cluster, *target)
    capture = Capture(cluster, workload, client.role)
    workload.check_has_targets(settings.container)
    watch = _Watch(capture, workload, progress)
    query = Query(
        capture.label,
        settings.kind,
        Span(time.time()),
        workload.namespace,
        workload=workload.label,
        pod=workload.name if workload.kind == "Pod" else None,
        container=settings.container,
        tells_pauses=False,
    )
    with capture.applied(settings, progress.say):
        watch.wait_for_start()
        with _retrievable(capture, query, progress):
            watch.sample_for(settings.duration_s)
            # An agent that is down on some other node takes nothing from this profile.
            nodes = workload.nodes or ()
            query = replace(query, nodes=tuple(sorted(nodes)) if len(nodes) <= MAX_NODES else ())
            profile = gather(client.events(query), query, progress)
        watch.look()
    progress.say(_cost(profile, watch.status))
    if whole_tax := _highest_node_tax(cluster, profile):
        progress.say(
            "With the agent's own work and all other policies, a node's tax over its last minute "
            f"was at most {whole_tax}."
        )
    for words in (flaws := _flaws(watch.status)):
        progress.say(in_flags(words, flags))
    ledger, is_whole = profile.ledger, not profile.coverage.missing
    if settings.kind.type.is_periodic and is_whole and not ledger.recorded + ledger.dropped:
        progress.say("No tick found the pods on a CPU. --off-cpu shows what they wait for.")
    delivery.deliver(profile, progress.say, with_remedies=not flaws)
    verdict = condition(watch.status, conditions.OVER_BUDGET)
    if verdict and verdict.status == "True":
        raise FlaggedError(f"the capture went over its budget. {verdict.message}")


@contextlib.contextmanager
def _retrievable(capture: Capture, query: Query, progress: Progress) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, FleetprofError):
        flags = [f"--{name} {value}" for name, value in query.filters.items()]
        flags.append(f"--from {timestamp(int(query.span.start_s * 1e9))}")
        flags += filter(None, [query.kind.type.flag])
        progress.say(
            f"The nodes keep what was sampled: fleetprof fetch {capture} {' '.join(flags)}"
        )
        raise


class _Watch:
    def __init__(self, capture: Capture, workload: Workload, progress: Progress) -> None:
        self._capture, self._workload, self._progress = capture, workload, progress
        self.status = PolicyStatus()
        self._is_gone = False
        self._told: set[str] = set()

    @property
    def _summary(self) -> Summary:
        return self.status.summary or Summary()

    def look(self) -> None:
        """Sampling goes on while the API server is away, so the wait does too."""
        with contextlib.suppress(ApiError):
            status = self._capture.status()
            self.status, self._is_gone = status or self.status, status is None

    def wait_for_start(self) -> None:
        began_s = time.monotonic()
        while True:
            self._progress.update(f"Waiting for the agents to take up {self._capture}")
            self.look()
            waited_s = time.monotonic() - began_s
            ready = condition(self.status, conditions.READY)
            is_stalled = conditions.is_true(self.status.conditions, conditions.STALLED)
            is_settled = is_stalled or (ready is not None and ready.status == "True")
            nodes, wanted = self._summary.profiling_nodes, len(self._workload.nodes or ())
            if nodes and (is_settled or 0 < wanted <= nodes or waited_s > START_S / 2):
                return
            if self._is_gone:
                raise FleetprofError(f"{self._capture} was deleted before it could start")
            # Other nodes may still be starting while one without an agent stalls the policy.
            is_hopeless = is_settled and not (ready and ready.reason == ReadyReason.AGENT_MISSING)
            if (is_hopeless and waited_s > _SETTLING_S) or waited_s > START_S:
                raise self._not_started()
            time.sleep(_STARTING_POLL_S)

    def _not_started(self) -> FleetprofError:
        ready = condition(self.status, conditions.READY)
        if ready is None:
            return FleetprofError(
                f"the operator did not take up {self._capture} in {START_S} s. Check that it runs"
            )
        if ready.reason == State.NO_TARGETS:
            return FleetprofError(
                f"zero targets: no agent finds a container of {self._workload}. The cluster may "
                f"exclude its namespace from profiling. {ready.message}"
            )
        return FleetprofError(f"{self._capture} does not run: {ready.message}")

    def sample_for(self, duration_s: float) -> None:
        summary, began_s = self._summary, time.monotonic()
        self._progress.say(
            f"Profiling {self._workload} for {duration_s:g} s as {self._capture}: "
            f"{counted(summary.targets, 'pod')} on {counted(summary.profiling_nodes, 'node')}."
        )
        pods_due_s = began_s + _PODS_EVERY_S
        while (left_s := began_s + duration_s - time.monotonic()) > 0:
            self._tell()
            if ending := self._early_ending():
                self._progress.say(f"Ending early: {ending}.")
                break
            summary = self._summary
            self._progress.update(
                f"{duration_s - left_s:.0f} of {duration_s:g} s: "
                f"{counted(summary.targets, 'pod')}, "
                f"tax {summary.worst_cpu_tax or 'not measured yet'}, "
                f"drops {summary.worst_drop_rate or 'not measured yet'}"
            )
            time.sleep(min(_POLL_S, left_s))
            self.look()
            if time.monotonic() > pods_due_s:
                pods_due_s += _PODS_EVERY_S
                self._find_nodes()
        self._tell()
        self._find_nodes()

    def _find_nodes(self) -> None:
        with contextlib.suppress(ApiError):
            self._workload.find_pods()

    def _early_ending(self) -> str | None:
        if self._is_gone:
            return f"{self._capture} was deleted"
        # Other workloads get new pods.
        if self._workload.kind == "Pod" and self._workload.has_ended():
            return "the pod has ended"
        return None

    def _tell(self) -> None:
        if self._workload.nodes is not None:  # A pod may come and go between two lists.
            self._workload.nodes.update(each.name for each in self.status.nodes if each.targets)
        for each in self.status.conditions:
            if each.type in _TOLD and each.status == "True" and each.type not in self._told:
                self._told.add(each.type)
                self._progress.say(f"{each.type}: {each.message}")


def _flaws(status: PolicyStatus) -> list[str]:
    """Why stacks are cut short or unnamed. Only the status tells, and it goes with the policy."""
    culprits = (each for node in status.nodes if node.quality for each in node.quality.culprits)
    words = {}
    for culprit in culprits:
        with contextlib.suppress(ValueError):
            if parse_percent(culprit.share) >= _WORTH_TELLING:
                words[culprit.binary] = f"{culprit.binary}: {culprit.message}"
    return list(words.values())[:_MAX_FLAWS]


def _highest_node_tax(cluster: Cluster, profile: Profile) -> str | None:
    """Among the profile's nodes, for a user who may read that."""
    nodes = sorted({part.node for interval in profile.intervals for part in interval.parts})
    taxes: list[str] = []
    with contextlib.suppress(ApiError):
        for node in nodes if len(nodes) <= _MAX_NODES_READ else ():
            status = cluster.call(Access("get", NODE_PLURAL, name=node)).get("status") or {}
            taxes += filter(None, [status.get("cpuTax")])
        return max(taxes, key=parse_percent, default=None) if len(taxes) == len(nodes) else None
    return None


def _cost(profile: Profile, status: PolicyStatus) -> str:
    taxes = [each.cpu_tax for each in profile.intervals if each.cpu_tax is not None]
    tax = format_percent(max(taxes)) if taxes else status.summary and status.summary.worst_cpu_tax
    own = (
        f"at most {tax} of a node, from this capture" if tax else "not measured in so short a time"
    )
    ledger = profile.ledger
    things = profile.kind.type.events
    return (
        f"Tax: {own}. Dropped: {ledger.dropped:,} of {ledger.recorded + ledger.dropped:,} {things}."
    )
