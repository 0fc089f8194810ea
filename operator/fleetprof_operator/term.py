"""All that a replica knows and does while it leads. Each term starts from nothing.

Nothing is assigned until the first lists are complete, since an empty assignment stops a node.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from fleetprof.errors import FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof_operator.kube.client import PROFILING_NODES, Kube
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.options import Options
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.sources import Sources
from fleetprof_operator.status.node_writer import NodeWriter
from fleetprof_operator.status.policy_metrics import PolicyMetrics
from fleetprof_operator.status.policy_writer import PolicyWriter


class Term:
    def __init__(self, options: Options, metrics: Metrics, by_policy: PolicyMetrics) -> None:
        self._options, self._metrics, self._by_policy = options, metrics, by_policy
        self.fleet = Fleet(options.grace_s, options.caps)
        self._sources = Sources(self.fleet, options.credentials, metrics, options.agent_daemon_set)
        self.watches = self._sources.watches

    async def load(self, kube: Kube) -> None:
        """Make the first lists."""
        await check_access(kube)
        with _explained():
            await self._sources.load(kube)
        self.fleet.mark_synced(time.monotonic())

    async def run(self, kube: Kube, take_back_signals: Callable[[], None]) -> None:
        options, fleet, metrics = self._options, self.fleet, self._metrics
        policy_writer = PolicyWriter(
            fleet, self._sources.observe_policy, kube, metrics, self._by_policy, options.heartbeat_s
        )
        node_writer = NodeWriter(fleet, kube, metrics, options.heartbeat_s)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._sources.run(kube, options.resync_s, take_back_signals))
            group.create_task(policy_writer.run())
            group.create_task(node_writer.run(options.resync_s))


async def check_access(kube: Kube) -> None:
    with _explained():
        await kube.request("GET", PROFILING_NODES.path, query={"limit": "1"})


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        remedies: dict[int | None, str] = {
            HTTPStatus.NOT_FOUND: "fleetprof's CRDs are not installed: "
            "run kubectl apply --server-side -f crds/",
            HTTPStatus.UNAUTHORIZED: "the API server does not accept these credentials",
            HTTPStatus.FORBIDDEN: "the operator lacks a permission that docs/install.md lists",
        }
        if error.status not in remedies:
            raise
        raise FleetprofError(f"{remedies[error.status]} ({error})") from error
