"""Limits on queries: how many run and wait, their CPU time, and how often they force a write.

A requester is a namespace, or all who may read the whole node. Namespaces share one place to run
in and the others have another, so no tenant can keep an incident's query waiting.
"""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from fleetprof.api.protocol import FetchFailure
from fleetprof.daemon.bucket import Buckets
from fleetprof_agent.store.jobs import FetchError

_MAX_FOR_NODE, _MAX_FOR_NAMESPACE, _MAX_FOR_NAMESPACES = 8, 3, 12
_NODE_CPU, _NAMESPACE_CPU = (1 / 2, 120.0), (1 / 8, 30.0)
"""A share of the node's ceiling on the tax, and the seconds that can be saved up."""
_FLUSHES_PER_S, _FLUSHES_AT_ONCE, _MAX_WAITING_FLUSHES = 0.1, 5, 256


class QueryLimits:
    def __init__(self, max_node_tax: float = 0.05) -> None:
        ceiling_cores = max_node_tax * (os.cpu_count() or 1)
        self._present: Counter[str] = Counter()
        # Both are for the node, and then for namespaces.
        self._running = asyncio.Lock(), asyncio.Lock()
        self._cpu_s = [Buckets(n * ceiling_cores, s) for n, s in (_NODE_CPU, _NAMESPACE_CPU)]

    @contextlib.contextmanager
    def admitted(self, namespace: str) -> Iterator[None]:
        """Raises FetchError."""
        present = self._present
        if present[namespace] >= (_MAX_FOR_NAMESPACE if namespace else _MAX_FOR_NODE) or (
            namespace and present.total() - present[""] >= _MAX_FOR_NAMESPACES
        ):
            raise FetchError(FetchFailure.BUSY, "The agent has too many queries. Try again.")
        if wait_s := self.spend(namespace, 0):
            message = f"Earlier queries have used their share of CPU. Try in {wait_s + 1:.0f} s."
            raise FetchError(FetchFailure.BUSY, message)
        present[namespace] += 1
        try:
            yield
        finally:
            present -= Counter([namespace])

    def running(self, namespace: str) -> asyncio.Lock:
        return self._running[bool(namespace)]

    def spend(self, namespace: str, cpu_ns: int) -> float:
        """Returns the seconds until it may ask again."""
        return self._cpu_s[bool(namespace)][namespace].borrow(cpu_ns / 1e9, time.monotonic())


class Flushes:
    """Has the engine hand over a policy's open interval, but not so often that its tax shows it."""

    def __init__(self, flush: Callable[[str], Future[None]]) -> None:
        self._flush, self._allowances = flush, Buckets(_FLUSHES_PER_S, _FLUSHES_AT_ONCE)
        self._waiting: dict[str, asyncio.Task[None]] = {}
        """Those that have not begun, and so will do for anyone who asks meanwhile."""

    async def done_within(self, policy: str, timeout_s: float) -> bool:
        """Whether all that was sampled before the call is now in the store, or marked as lost."""
        if policy not in self._waiting:
            if len(self._waiting) >= _MAX_WAITING_FLUSHES:
                return False
            self._waiting[policy] = asyncio.create_task(self._when_allowed(policy))
        done, _ = await asyncio.wait([self._waiting[policy]], timeout=timeout_s)
        return bool(done)

    async def _when_allowed(self, policy: str) -> None:
        await asyncio.sleep(self._allowances[policy].borrow(1, time.monotonic()))
        del self._waiting[policy]
        await asyncio.shield(asyncio.wrap_future(self._flush(policy)))
