"""Sends profiles to the chart's destinations. Nothing imports this unless there is one.

The engine's thread decides whose samples are whose (pipeline/overlap.py). The writer's marks them
so, stores the interval, and encodes it while it is at hand. Each destination's own threads send
that from memory, and move its cursors on. What they don't get to is read back from the store
(catch_up.py).
"""

import contextlib
import functools
import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from prometheus_client.core import Metric

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec
from fleetprof.profiles.model import Stack
from fleetprof.profiles.stored import Stored
from fleetprof.verdict import exports
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.collectors.stacks import RawStack
from fleetprof_agent.export import coverage, marks
from fleetprof_agent.export.answers import Failure, Reason, Transport
from fleetprof_agent.export.backlog import Batch
from fleetprof_agent.export.batches import Format, Request, requests
from fleetprof_agent.export.catch_up import CatchUp, sources_of
from fleetprof_agent.export.cursor import Key
from fleetprof_agent.export.cursors import Cursors
from fleetprof_agent.export.sender import Sender
from fleetprof_agent.export.settings import Destination, Settings
from fleetprof_agent.export.tally import Tally, metrics_of
from fleetprof_agent.export.troubles import trouble_of
from fleetprof_agent.pipeline.parts import IntervalPart
from fleetprof_agent.store.folders import folder_name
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
        self._orders: dict[str, AssignedPolicy] = {}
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

    def assign(self, orders: Sequence[AssignedPolicy]) -> None:
        self._orders = {order.uid: order for order in orders if not _why_not(order, self._settings)}
        self._ends_ns = {}
        self._have_samples.intersection_update(self._orders)
        for sender in self._senders:
            sender.health.track_only({order.full_name for order in self._orders.values()})

    def offer(
        self,
        piece: IntervalPart,
        named: Mapping[RawStack, Stack],
        store: Callable[[], Stored | None],
    ) -> None:
        """For the writer's thread. It waits for no destination, and raises what `store` does."""
        interval, stored = piece.interval, None
        key = piece.policy, interval.kind
        if not piece.exported and not (interval.ledger.dropped and piece.uid in self._orders):
            if stored := store():
                for sender in self._senders:
                    sender.cursors.pass_over(key, stored)
            return
        if piece.exported:
            self._have_samples.add(piece.uid)
            marks.mark(piece, named, self._identity_of, self._settings)
        for sender in self._senders:
            sender.cursors.open(key, max(interval.start_ns - self._store.clock.skew_ns, 0))
        try:
            stored = store()
        finally:
            losses_ns = self._losses_before(key, stored) if stored else []
            for format, senders in self._formats.items():
                _queue(piece, stored, losses_ns, format, senders)

    def report(self, order: AssignedPolicy, interval_s: float) -> agent_pb2.Export:
        if why_not := _why_not(order, self._settings):
            return why_not
        policy, has_samples = order.full_name, order.uid in self._have_samples
        found = (
            trouble_of(sender, order, interval_s, self._behind_s(sender, policy), has_samples)
            for sender in self._senders
        )
        if troubles := [each for each in found if each]:
            return max(troubles, key=lambda each: (each.failed, exports.severity(each.reason)))
        names = ", ".join(sender.destination.name for sender in self._senders)
        message = f"has given nothing up lately for {names}."
        return agent_pb2.Export(reason=exports.EXPORTING, message=message)

    def metrics(self) -> list[Metric]:
        return list(metrics_of([self._tally(sender) for sender in self._senders]))

    def close(self) -> None:
        """Sends what is in memory, to all destinations at once, for `flushTimeout` at most."""
        deadline_s = time.monotonic() + self._settings.flush_timeout_s
        self._catch_up.stop(self._settings.flush_timeout_s / 2)
        for sender in self._senders:
            sender.stop_by(deadline_s)
        for sender in self._senders:
            sender.join()

    def _recovered(self, cursors: Cursors) -> Cursors:
        for key in cursors.keys():  # noqa: SIM118 (it is no mapping)
            if "/" in key[0] and not self._settings.tenants:
                cursors.close(key, even_if_unsent=True)
            else:
                cursors.recover(key, [each.stored for each in sources_of(self._store, key)])
        return cursors

    def _losses_before(self, key: Key, stored: Stored) -> list[int]:
        last_ns, self._ends_ns[key] = self._ends_ns.get(key, 0), stored.end_ns
        if coverage.adjoin(last_ns, stored.start_ns):
            return []
        files = [each.stored for each in self._store.sources(*key)]
        return coverage.losses_before(self._store, key, stored, files)

    def _is_exporting(self, policy: str) -> bool:
        return any(order.full_name == policy for order in self._orders.values())

    def _split_for_merge(self, folder: str, group: list[Stored]) -> list[list[Stored]]:
        groups = [group]
        for cursors in (sender.cursors for sender in self._senders):
            for key in cursors.keys():  # noqa: SIM118
                if group and (folder_name(key[0]), key[1]) == (folder, group[0].kind):
                    groups = [run for each in groups for run in cursors.split(key, each)]
        return groups

    def _behind_s(self, sender: Sender, policy: str | None = None) -> float:
        if (oldest_ns := sender.cursors.oldest_ns(policy)) is None:
            return 0.0
        return max(time.time_ns() - self._store.clock.skew_ns - oldest_ns, 0) / 1e9

    def _tally(self, sender: Sender) -> Tally:
        health, destination = sender.health, sender.destination
        counts = health.accepted, health.given_up, health.sent_bytes, health.failures
        queue = sender.queue_bytes, destination.max_queue_bytes
        return Tally(destination.name, *counts, *queue, self._behind_s(sender))


def _why_not(order: AssignedPolicy, settings: Settings) -> agent_pb2.Export | None:
    if isinstance(order.spec, PolicySpec) and not order.spec.export:
        message = "keeps its profiles to itself, since spec.export is false."
        return agent_pb2.Export(reason=exports.OPTED_OUT, message=message)
    if order.is_tenant and not settings.tenants:
        message = "exports no tenant's profiles, since the chart's export.tenants is false."
        return agent_pb2.Export(reason=exports.TENANTS_NOT_EXPORTED, message=message)
    return None


def _queue(
    piece: IntervalPart,
    stored: Stored | None,
    losses_ns: list[int],
    format: Format,
    senders: Sequence[Sender],
) -> None:
    made: list[Request] = []
    failure = None
    try:
        made.extend(requests(format, piece.policy, [piece.interval], {}, losses_ns))
    except Exception as error:  # Sampling must outlive whatever a profile provokes.
        logger.exception("could not encode a profile", extra={"policy": piece.policy})
        failure = Failure(Reason.AGENT_FAULT, type(error).__name__)
    key, now_s = (piece.policy, piece.interval.kind), time.monotonic()
    for sender in senders:
        if failure:
            sender.health.give_up(piece.policy, 1, failure)
        claim = sender.cursors.enter(key, stored, len(made)) if stored and made else None
        sender.put(Batch(piece.policy, piece.uid, each, claim, now_s) for each in made)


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
        from fleetprof_agent.export.over_grpc import GrpcTransport

        return GrpcTransport(destination)
    from fleetprof_agent.export.over_http import HttpTransport

    return HttpTransport(destination)
