"""The sink in front of the store: it stores each interval, and encodes it while it is at hand.

Each destination's own threads send that from memory, and move its cursors on. What they don't get
to is read back from the store (catch_up.py). Encoding and sending a new interval are in the tax of
its policy.
"""

import contextlib
import functools
import json
import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from prometheus_client.core import Metric

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec
from fleetprof.api.reasons import ExportReason
from fleetprof.coverage.stored import Stored
from fleetprof.profiles.labels import EXPORT, Pod
from fleetprof.profiles.model import Interval
from fleetprof.verdict import exports
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.export.backlog import Queued
from fleetprof_agent.export.catch_up import CatchUp
from fleetprof_agent.export.cursors import Cursors
from fleetprof_agent.export.encoding import Format, Request, requests
from fleetprof_agent.export.failures import Failure, Reason, Transport
from fleetprof_agent.export.sender import Sender
from fleetprof_agent.export.series import LABEL_VERSION
from fleetprof_agent.export.settings import Destination, Settings
from fleetprof_agent.export.status import metrics_of, trouble_of
from fleetprof_agent.export.stored import adjoin, losses_before, sources_of
from fleetprof_agent.store.folders import Key, folder_name
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.targets.pods.names import Identity, PodNames

_LOST_CURSOR = Failure(Reason.NO_LONGER_STORED, "the record of what is unsent is unreadable")

logger = logging.getLogger(__name__)


class ExportOptions(NamedTuple):
    settings: Settings
    node: str
    store: ProfileStore | None = None
    folder: Path | None = None
    """For the cursors. The daemon adds these two, once it has its state folder."""

    def covers(self, policy: AssignedPolicy) -> bool:
        return _why_not(policy, self.settings) is None

    def start(self, meter: Meter, names: PodNames) -> "Exporter":
        assert self.store and self.folder
        return Exporter(self.settings, self.node, self.store, self.folder, meter, names.identity_of)


class Exporter:
    def __init__(
        self,
        settings: Settings,
        node: str,
        store: ProfileStore,
        folder: Path,
        meter: Meter,
        identity_of: Callable[[int], Identity],
    ) -> None:
        self._settings, self._store, self._identity_of = settings, store, identity_of
        self._policies: dict[str, AssignedPolicy] = {}
        """Of the policies that export."""
        self._have_samples: set[str] = set()
        """The UIDs of those that have had something to export."""
        self._ends_ns: dict[Key, int] = {}
        self._senders: list[Sender] = []
        self._formats: defaultdict[Format, list[Sender]] = defaultdict(list)
        self._catch_up = CatchUp(store, meter, self._is_exporting)
        with meter.preparing():
            _forget_all_but([each.name for each in settings.destinations], folder)
            for destination in settings.destinations:
                cursors = self._recovered(Cursors(folder / destination.name))
                transport = functools.partial(_transport, destination)
                sender = Sender(destination, transport, cursors, meter, self._catch_up.wake)
                if cursors.unreadable:
                    sender.health.give_up("", cursors.unreadable, _LOST_CURSOR)
                format = _format(destination, settings.cluster, node)
                format.load_encoder()
                self._senders.append(sender)
                self._formats[format].append(sender)
        store.split_for_merge = self._split_for_merge
        self._catch_up.start([(each, key) for key, own in self._formats.items() for each in own])

    def assign(self, policies: Sequence[AssignedPolicy]) -> None:
        self._policies = {
            policy.uid: policy for policy in policies if not _why_not(policy, self._settings)
        }
        self._ends_ns = {}
        self._have_samples.intersection_update(self._policies)
        for sender in self._senders:
            sender.health.track_only({policy.full_name for policy in self._policies.values()})

    def expect(self, uids: Iterable[str]) -> None:
        """These policies have samples for export, which may yet wait long for their names."""
        self._have_samples.update(uids)

    def label_of(self, pod: Pod | None, cgroup_id: int) -> str:
        """The label `export`, as series.py reads it."""
        fields: list[object] = [LABEL_VERSION]
        if pod:
            identity, settings = self._identity_of(cgroup_id), self._settings
            labels = identity.labels
            service = next(filter(None, map(labels.get, settings.service_name_labels)), "")
            chosen = {key: labels[key] for key in settings.pod_labels if labels.get(key)}
            fields += service, identity.pod_uid, identity.container_id, chosen
        return json.dumps(fields, separators=(",", ":"))

    def add(
        self,
        uid: str,
        policy: str,
        interval: Interval,
        sink: Callable[[str, Interval], Stored | None],
    ) -> None:
        """For the writer's thread. It waits for no destination, and raises what `sink` does."""
        key, stored = (policy, interval.kind), None
        has_exported = any(EXPORT in stack.labels.names for stack in interval.counts)
        if not has_exported and not (interval.ledger.dropped and uid in self._policies):
            if stored := sink(policy, interval):
                for sender in self._senders:
                    sender.cursors.pass_over(key, stored)
            return
        for sender in self._senders:
            sender.cursors.open(key, max(interval.start_ns - self._store.clock.skew_ns, 0))
        try:
            stored = sink(policy, interval)
        finally:
            losses_ns = self._losses_before(key, stored) if stored else []
            for format, senders in self._formats.items():
                _queue(uid, policy, interval, stored, losses_ns, format, senders)

    def report(self, policy: AssignedPolicy, interval_s: float) -> agent_pb2.Export:
        if why_not := _why_not(policy, self._settings):
            return why_not
        name, has_samples = policy.full_name, policy.uid in self._have_samples
        found = (
            trouble_of(sender, policy, interval_s, self._behind_s(sender, name), has_samples)
            for sender in self._senders
        )
        if troubles := [each for each in found if each]:
            return max(troubles, key=lambda each: (each.failed, exports.severity(each.reason)))
        names = ", ".join(sender.destination.name for sender in self._senders)
        message = f"has given nothing up lately for {names}."
        return agent_pb2.Export(reason=ExportReason.EXPORTING, message=message)

    def metrics(self) -> list[Metric]:
        return list(metrics_of({each: self._behind_s(each) for each in self._senders}))

    def close(self) -> None:
        """Sends what is in memory, to all destinations at once, for `flushTimeout` at most."""
        deadline_s = time.monotonic() + self._settings.flush_timeout_s
        self._catch_up.stop(self._settings.flush_timeout_s / 2)
        for sender in self._senders:
            sender.stop_by(deadline_s)
        for sender in self._senders:
            sender.join()

    def _recovered(self, cursors: Cursors) -> Cursors:
        for key in cursors:
            if "/" in key[0] and not self._settings.tenants:
                cursors.close(key, even_if_unsent=True)
            else:
                cursors.recover(key, [each.stored for each in sources_of(self._store, key)])
        return cursors

    def _losses_before(self, key: Key, stored: Stored) -> list[int]:
        last_ns, self._ends_ns[key] = self._ends_ns.get(key, 0), stored.end_ns
        if adjoin(last_ns, stored.start_ns):
            return []
        files = [each.stored for each in self._store.sources(*key)]
        return losses_before(self._store, key, stored, files)

    def _is_exporting(self, name: str) -> bool:
        return any(each.full_name == name for each in self._policies.values())

    def _split_for_merge(self, folder: str, group: list[Stored]) -> list[list[Stored]]:
        groups = [group]
        for cursors in (sender.cursors for sender in self._senders):
            for key in cursors:
                if group and (folder_name(key[0]), key[1]) == (folder, group[0].kind):
                    groups = [run for each in groups for run in cursors.split(key, each)]
        return groups

    def _behind_s(self, sender: Sender, policy: str | None = None) -> float:
        if (oldest_ns := sender.cursors.oldest_ns(policy)) is None:
            return 0.0
        return max(time.time_ns() - self._store.clock.skew_ns - oldest_ns, 0) / 1e9


def _why_not(policy: AssignedPolicy, settings: Settings) -> agent_pb2.Export | None:
    if isinstance(policy.spec, PolicySpec) and not policy.spec.export:
        message = "keeps its profiles to itself, since spec.export is false."
        return agent_pb2.Export(reason=ExportReason.OPTED_OUT, message=message)
    if policy.is_tenant and not settings.tenants:
        message = "exports no tenant's profiles, since the chart's export.tenants is false."
        return agent_pb2.Export(reason=ExportReason.TENANTS_NOT_EXPORTED, message=message)
    return None


def _queue(
    uid: str,
    policy: str,
    interval: Interval,
    stored: Stored | None,
    losses_ns: list[int],
    format: Format,
    senders: Sequence[Sender],
) -> None:
    made: list[Request] = []
    failure = None
    try:
        made.extend(requests(format, policy, [interval], {}, losses_ns))
    except Exception as error:  # Sampling must outlive whatever a profile provokes.
        logger.exception("could not encode a profile", extra={"policy": policy})
        failure = Failure(Reason.AGENT_FAULT, type(error).__name__)
    key, now_s = (policy, interval.kind), time.monotonic()
    for sender in senders:
        if failure:
            sender.health.give_up(policy, 1, failure)
        claim = sender.cursors.enter(key, stored, len(made)) if stored and made else None
        sender.put(Queued(policy, uid, each, claim, now_s) for each in made)


def _forget_all_but(destinations: Sequence[str], folder: Path) -> None:
    """One that is added again starts from then."""
    with contextlib.suppress(OSError):
        for each in folder.iterdir():
            if each.name not in destinations:
                shutil.rmtree(each, ignore_errors=True)


def _format(destination: Destination, cluster: str, node: str) -> Format:
    encoder = "pyroscope" if destination.protocol == "pyroscope" else "otlp"
    # gRPC compresses for itself, and a pprof file is compressed already.
    compression = destination.compression if destination.protocol == "otlp-http" else "none"
    limits = (destination.max_request_bytes, destination.max_request_samples)
    return Format(encoder, compression, *limits, cluster, node)


def _transport(destination: Destination) -> Transport:
    if destination.protocol == "otlp-grpc":
        from fleetprof_agent.export.grpc_transport import GrpcTransport

        return GrpcTransport(destination)
    from fleetprof_agent.export.http_transport import HttpTransport

    return HttpTransport(destination)
