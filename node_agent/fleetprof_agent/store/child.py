"""Runs a query or a round of merges in a child process, for a caller on the event loop.

The child only reads the store, so it can be killed at any moment, and its memory goes back when it
ends. All that can block happens in a thread of its own, which lives as long as the child.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fleetprof_agent.system import child_memory
from fleetprof_agent.worker.child import Child, spawn

MAX_MEMORY_BYTES, LEAST_MEMORY_BYTES = 320 << 20, 64 << 20
_WAIT_FOR_MEMORY_S = 20.0
QUERY, MERGE = f"{__package__}.query_job:run", f"{__package__}.merge_job:run"


@contextlib.asynccontextmanager
async def in_child(
    function: str, job: object, on_cost: Callable[[int], None]
) -> AsyncIterator[Callable[[], Awaitable[Any]]]:
    """Gives a call for the next result, which is None once the child has ended or died.

    Leaving the block kills it. `on_cost` gets its CPU time. May raise OSError.
    """
    thread = ThreadPoolExecutor(1, thread_name_prefix="store-child")
    child: Child | None = None

    def start() -> Iterator[Any]:
        nonlocal child
        grant = child_memory.reserve(MAX_MEMORY_BYTES, LEAST_MEMORY_BYTES, _WAIT_FOR_MEMORY_S)
        child = spawn(function, [job], grant)
        return child.results()

    try:
        results = await asyncio.wrap_future(thread.submit(start))
        yield lambda: asyncio.wrap_future(thread.submit(lambda: next(results, None)))
    finally:
        if child:
            child.kill()  # Or the thread would go on waiting for a result.
        closed = asyncio.wrap_future(thread.submit(lambda: child.close() if child else 0))
        closed.add_done_callback(lambda done: on_cost(done.result()))
        thread.shutdown(wait=False)
        await asyncio.shield(closed)
