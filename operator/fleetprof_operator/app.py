"""Starts the operator's parts on one event loop, and stops them on SIGTERM or SIGINT."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import time
from collections.abc import Coroutine
from typing import Any

from fleetprof import __version__
from fleetprof.daemon.descriptors import allow_many_descriptors
from fleetprof.daemon.probes import ProbeServer
from fleetprof.kube.errors import ApiError
from fleetprof_operator.channel.server import ControlServer, Security
from fleetprof_operator.channel.tls.renewal import CertificateRenewer
from fleetprof_operator.channel.tokens import Tokens
from fleetprof_operator.fetch.audit import Audit
from fleetprof_operator.fetch.readers import Readers
from fleetprof_operator.fetch.service import FetchService
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.kube.election import Election
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.options import Options
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.status.policy_metrics import PolicyMetrics
from fleetprof_operator.term import Term, check_access

_BLOCKED_S = 60.0
_HEARTBEAT_S = 5.0
_YIELD_S = 5.0
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
"""Reports make no cycles, and at Python's default all that is kept of them is walked often."""

logger = logging.getLogger(__name__)


def run(options: Options) -> None:
    """Return after a signal. Raises FleetprofError where the operator can't start."""
    if not logger.isEnabledFor(logging.DEBUG):
        logging.getLogger("kopf").setLevel(logging.WARNING)
    # It logs two lines for every event, each with all of kopf's settings attached.
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    allow_many_descriptors()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    asyncio.run(_Operator(options).run())


class _Operator:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._metrics = Metrics()
        self._by_policy = PolicyMetrics(self._metrics.registry)
        self._audit = Audit(self._metrics.registry)
        self._term: Term | None = None
        self._election: Election | None = None
        self._fetching: FetchService | None = None
        self._started = False
        self._metrics.policies.set_function(lambda: len(self._fleet().policies))
        self._metrics.nodes.set_function(lambda: len(self._fleet().nodes))
        self._metrics.leader.set_function(lambda: self._term is not None)
        self._stopping = asyncio.Event()
        self._heartbeat_s = time.monotonic()

    async def run(self) -> None:
        self._take_signals()
        serving = asyncio.create_task(self._serve())
        stopping = asyncio.create_task(self._stopping.wait())
        await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
        logger.info("stopped")

    def _take_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)

    def _fleet(self) -> Fleet:
        return term.fleet if (term := self._term) else Fleet(self._options.grace_s)

    def _leads(self) -> bool:
        return self._election is None or self._election.leads()

    async def _serve(self) -> None:
        options, metrics = self._options, self._metrics
        async with contextlib.AsyncExitStack() as stack:
            kube = Kube(options.credentials, metrics)
            stack.push_async_callback(kube.close)
            probes = ProbeServer(
                options.metrics_address, metrics.registry, self._why_dead, self._why_not_ready
            )
            stack.callback(probes.close)
            loops, security, renewer = [self._heartbeat], None, None
            if channel := options.channel:
                renewer = CertificateRenewer(kube, metrics, channel)
                tokens = Tokens(kube, metrics, channel)
                security = Security(await renewer.start(), tokens, channel.max_connections)
                loops.append(functools.partial(renewer.run, self._leads))
            server = ControlServer(metrics, security)
            listening = await server.start(options.listen)
            stack.push_async_callback(server.stop)
            fields = {
                "version": __version__,
                "listen": str(listening),
                "metrics_address": str(probes.address),
            }
            if options.fetch:
                self._fetching = FetchService(options.fetch, server.uploads, renewer, self._audit)
                stack.callback(self._fetching.listener.close)
                loops.append(self._fetching.listener.run)
                fields["fetch_listen"] = str(self._fetching.listener.address)
            if options.lease is None:
                work = self._lead(server, "started", fields)
            else:
                election = self._election = Election(kube, options.lease, listening.port)
                await check_access(kube)
                await election.check()
                stack.push_async_callback(election.release)
                self._started = True
                logger.info("started", extra=fields | {"identity": options.lease.identity})
                work = self._stand_for_election(server, election)
            await _until_one_ends(work, *(loop() for loop in loops))

    async def _stand_for_election(self, server: ControlServer, election: Election) -> None:
        """A replica that loses the Lease stands by again: an API outage is no reason to restart."""

        async def hold() -> str:
            cause = await election.hold()
            server.stand_by(None)  # At once: the watches can take seconds to stop.
            return cause

        while True:
            await election.win(server.stand_by)
            try:
                cause = await _until_one_ends(hold(), self._lead(server, "leading", {}))
            except ApiError as error:
                cause = str(error)
                await election.release()
                await asyncio.sleep(_YIELD_S)  # Lets the other replica try.
            logger.warning("no longer leading", extra={"cause": cause})

    async def _lead(self, server: ControlServer, message: str, fields: dict[str, str]) -> None:
        kube = Kube(self._options.credentials, self._metrics, may_write=self._leads)
        term = self._term = Term(self._options, self._metrics, self._by_policy)
        self._metrics.terms.inc()
        server.lead(term.fleet)
        try:
            await term.load(kube)
            server.wake_all()
            self._started = True
            counts = {"policies": len(term.fleet.policies), "nodes": len(term.fleet.nodes)}
            logger.info(message, extra={**fields, **counts})
            fetching = [self._fetching.lead(kube, term.fleet)] if self._fetching else []
            if (fetch := self._options.fetch) and (name := self._options.reader_bindings):
                fetching.append(Readers(kube, fetch.namespace, name).run())
            await _until_one_ends(term.run(kube, self._take_signals), *fetching)
        finally:
            # The writers are cancelled before the streams end, so a stop leaves no mark on status.
            server.stand_by(None)
            self._term = None
            # What it last knew of the policies would go on firing their alerts.
            self._by_policy.choose(self._fleet())
            self._metrics.conditions.clear()
            await kube.close()

    async def _heartbeat(self) -> None:
        while True:
            self._heartbeat_s = time.monotonic()
            await asyncio.sleep(_HEARTBEAT_S)

    def _why_dead(self) -> str | None:
        if self._started and time.monotonic() - self._heartbeat_s > _BLOCKED_S:
            return "the event loop is blocked"
        return term.watches.problem() if (term := self._term) else None

    def _why_not_ready(self) -> str | None:
        """A standby is ready, or a rollout would wait for it for ever."""
        if self._stopping.is_set():
            return "stopping"
        return None if self._started else "the first lists are not complete"


async def _until_one_ends(*work: Coroutine[Any, Any, Any]) -> Any:
    """The first one's result or error, once the rest have stopped. A TaskGroup would wrap it."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
