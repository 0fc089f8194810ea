"""Limits on queries: how many run and wait, and how much CPU time each requester gets.

A requester is a namespace, or all who may read the whole node. Namespaces share one place to run
in and the others have another, so no tenant can keep an incident's query waiting.
"""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from fleetprof.api.protocol import FetchFailure
from fleetprof.daemon.bucket import Bucket
from fleetprof_agent.store.jobs import FetchError

_MAX_FOR_NODE, _MAX_FOR_NAMESPACE, _MAX_FOR_NAMESPACES = 8, 3, 12
_NODE_CPU, _NAMESPACE_CPU = (1 / 2, 120.0), (1 / 8, 30.0)
"""A share of the node's ceiling on the tax, and the seconds that can be saved up."""
_MAX_REMEMBERED = 256


class Turns:
    def __init__(self, max_node_tax: float = 0.05) -> None:
        self._ceiling_cores = max_node_tax * (os.cpu_count() or 1)
        self._present: Counter[str] = Counter()
        self._places = {False: asyncio.Lock(), True: asyncio.Lock()}
        self._allowances: dict[str, Bucket] = {}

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

    @contextlib.asynccontextmanager
    async def running(self, namespace: str) -> AsyncIterator[None]:
        async with self._places[bool(namespace)]:
            yield

    def spend(self, namespace: str, cpu_ns: int) -> float:
        """Returns the seconds until it may ask again."""
        now_s, allowances = time.monotonic(), self._allowances
        allowance = allowances.pop(namespace, None)
        share, saved_s = _NAMESPACE_CPU if namespace else _NODE_CPU
        allowance = allowance or Bucket(share * self._ceiling_cores, saved_s, now_s)
        if len(allowances) >= _MAX_REMEMBERED:
            del allowances[next(iter(allowances))]
        allowances[namespace] = allowance
        return allowance.borrow(cpu_ns / 1e9, now_s)
