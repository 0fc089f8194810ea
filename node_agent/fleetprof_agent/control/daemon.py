"""The agent as a daemon: the engine in its thread, and the operator's stream in the main one."""

import asyncio
import contextlib
import logging
import shutil
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

from prometheus_client import CollectorRegistry, ProcessCollector

from fleetprof import __version__
from fleetprof.api import agent_pb2
from fleetprof.api.protocol import State
from fleetprof.daemon.address import Address
from fleetprof.daemon.probes import ProbeServer
from fleetprof.errors import FleetprofError
from fleetprof_agent.assignment import AssignedPolicy, policies_from
from fleetprof_agent.control import capabilities
from fleetprof_agent.control.coverage import CoverageObserver
from fleetprof_agent.control.link import Link
from fleetprof_agent.control.metrics import AgentMetrics
from fleetprof_agent.control.state import StateFolder, installation_of
from fleetprof_agent.control.trust import Trust
from fleetprof_agent.engine.loop import MAX_SLEEP_S, Engine
from fleetprof_agent.engine.options import Options
from fleetprof_agent.engine.snapshot import Snapshot
from fleetprof_agent.store.compaction import Compactor
from fleetprof_agent.store.metrics import StoreMetrics
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.store.queries import Queries
from fleetprof_agent.system.api_server import ApiServer

_STUCK_AFTER_S = 4 * MAX_SLEEP_S
_SYMBOL_PATIENCE_BEFORE_STOP_S, _SYMBOL_PATIENCE_AT_STOP_S = 3.0, 0.5
_OUTDATED_AFTER_S, _PATIENCE_WITH_OPERATOR_S = 300.0, 30.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DaemonOptions:
    node: str
    operator: Address
    metrics_address: Address
    state_dir: Path
    max_profile_bytes: int
    profiler: Options
    api: ApiServer | None = None
    trust: Trust | None = None


def run(options: DaemonOptions) -> None:
    """Returns after SIGTERM or SIGINT, once the last profiles are written."""
    kept = capabilities.drop_unneeded(options.state_dir, options.metrics_address.port)
    logger.info("capabilities", extra={"outcome": str(kept)})
    asyncio.run(_Daemon(options, kept).serve())


def _installation(trust: Trust | None) -> str:
    with contextlib.suppress(FleetprofError):  # The attempt to connect reports it.
        return installation_of(trust.token() if trust else "")
    return ""


class _Daemon:
    def __init__(self, options: DaemonOptions, kept: capabilities.Kept) -> None:
        self._options, self._kept = options, kept
        self._state = StateFolder(options.state_dir, _installation(options.trust))
        self._store = store = ProfileStore(
            self._state.profiles, options.node, options.max_profile_bytes
        )
        profiler = options.profiler
        folder = self._state.profiles.with_name("export")
        if profiler.export:
            profiler = replace(
                profiler, export=profiler.export._replace(store=store, folder=folder)
            )
        else:
            # Merges will now pass over the cursors, so a destination that returns starts anew.
            shutil.rmtree(folder, ignore_errors=True)
        self._coverage = CoverageObserver(store, profiler.excluded_namespaces)
        self._engine = Engine(profiler, store.add, self._from_engine, self._coverage.on_turn)
        self._compactor = Compactor(store, self._engine.charge_child)
        feed = options.profiler.pod_feed
        self._queries = Queries(
            store,
            self._engine.flush,
            self._engine.charge_child,
            feed.recent.known if feed else dict,
            profiler.max_node_tax,
        )
        self._link = Link(
            options.operator, options.node, self._on_assignment, options.trust, self._queries.answer
        )
        self._orders = self._state.load()
        self._is_assigned = False
        self._latest: Snapshot | None = None
        self._started_at_s = time.monotonic()
        self._stopping: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stop)
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(AgentMetrics(lambda: self._latest, lambda: self._link.connected))
        registry.register(StoreMetrics(self._store, self._compactor, self._queries))
        probes = ProbeServer(self._options.metrics_address, registry, self._live, self._ready)
        with contextlib.closing(probes):
            fields = {"node": self._options.node, "metrics_address": probes.address}
            logger.info("agent started", extra={**fields, "version": __version__})
            self._engine.start(self._first_orders())
            link = asyncio.create_task(self._link.run())
            link.add_done_callback(lambda _: self._stop())
            upkeep = asyncio.create_task(self._compactor.run())
            await asyncio.wrap_future(self._engine.finished)
            upkeep.cancel()
            await self._coverage.close()
            link.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await link
        logger.info("agent stopped")

    def _first_orders(self) -> list[AssignedPolicy]:
        """The stored ones, unless some of them may well have been deleted since."""
        if self._orders and self._state.is_of_another_installation:
            logger.info("the stored assignment is an earlier installation's; waiting for ours")
            return []
        if self._orders and self._store.absent_s > _OUTDATED_AFTER_S:
            logger.info("the stored assignment is old; the operator is asked first")
            self._loop.call_later(_PATIENCE_WITH_OPERATOR_S, self._run_stored)
            return []
        self._is_assigned = True
        self._coverage.assign(self._orders, None, is_stored=True)
        return self._orders

    def _run_stored(self) -> None:
        if not self._is_assigned:
            self._is_assigned = True
            self._coverage.assign(self._orders, None, is_stored=True)
            self._engine.assign(self._orders)

    def _stop(self) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._write_and_stop())

    async def _write_and_stop(self) -> None:
        """Whatever is waited for once sampling has stopped lengthens the gap of an upgrade."""
        try:
            flushes = [asyncio.wrap_future(self._engine.flush(o.full_name)) for o in self._orders]
            if flushes:
                await asyncio.wait(flushes, timeout=_SYMBOL_PATIENCE_BEFORE_STOP_S)
            self._coverage.before_stop()
        finally:
            self._engine.stop(_SYMBOL_PATIENCE_AT_STOP_S)

    def _on_assignment(self, assignment: agent_pb2.Assignment) -> None:
        with self._engine.preparing():
            self._orders = policies_from(assignment, self._orders)
            self._coverage.assign(self._orders, self._link.away_since_s, is_stored=False)
        self._is_assigned = True
        self._engine.assign(self._orders)

    def _from_engine(self, snapshot: Snapshot) -> None:
        self._loop.call_soon_threadsafe(self._on_snapshot, snapshot)

    def _on_snapshot(self, snapshot: Snapshot) -> None:
        for reason, message in (*self._state.problems, *self._store.problems):
            snapshot.report.host.problems.add(reason=reason, message=message)
        self._latest = snapshot
        if self._is_assigned and self._state.is_behind(snapshot.policies):
            with self._engine.preparing():
                self._state.save(snapshot.policies)
        uids = (each.uid for each in snapshot.report.policies if each.state == State.PROFILING)
        self._compactor.charge_due({snapshot.policies[u].policy.full_name: u for u in uids})
        self._link.report(snapshot)

    def _live(self) -> str | None:
        silent_s = time.monotonic() - (
            self._latest.taken_at_s if self._latest else self._started_at_s
        )
        if silent_s > _STUCK_AFTER_S:
            return f"the engine has been stuck for {silent_s:.0f} s"
        return self._kept.need_of_restart()

    def _ready(self) -> str | None:
        """An absent operator is no fault of the agent, and must not hold up its rollout."""
        if self._stopping:
            return "stopping"
        return self._live() if self._latest else "starting"
