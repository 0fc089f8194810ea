"""Runs the store's child process, and learns from the kernel what it cost."""

import asyncio
import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fleetprof_agent.store.jobs import MergeJob, QueryJob
from fleetprof_agent.system import child_memory

MAX_MEMORY_BYTES, _LEAST_MEMORY_BYTES, _PATIENCE_FOR_MEMORY_S = 320 << 20, 64 << 20, 20.0
INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "LD_LIBRARY_PATH", "HOME")


class Child:
    """All that can block happens in a thread of its own, which lives as long as the process."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store-child")
        self._process: subprocess.Popen[bytes] | None = None
        self._grant: child_memory.Grant | None = None
        self._lock = threading.Lock()
        self._is_ending = False

    async def start(self, work: QueryJob | list[MergeJob]) -> None:
        await asyncio.wrap_future(self._thread.submit(self._start, work))

    async def next_result(self) -> Any:
        """None once there are no more, also if the process has died."""
        return await asyncio.wrap_future(self._thread.submit(self._read))

    async def end(self, on_cost: Callable[[int], None]) -> None:
        with self._lock:
            self._is_ending = True
            if self._process:
                os.kill(self._process.pid, signal.SIGKILL)  # It is ours until it is reaped.
        reaped = asyncio.wrap_future(self._thread.submit(self._reap))
        reaped.add_done_callback(lambda done: on_cost(done.result()))
        self._thread.shutdown(wait=False)
        await asyncio.shield(reaped)

    def _start(self, work: QueryJob | list[MergeJob]) -> None:
        self._grant = grant = child_memory.reserve(
            MAX_MEMORY_BYTES, _LEAST_MEMORY_BYTES, _PATIENCE_FOR_MEMORY_S
        )
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fleetprof_agent.store.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: os.environ[name] for name in INHERITED if name in os.environ},
            process_group=0,
        )
        with self._lock:
            self._process = process
            if self._is_ending:
                os.kill(process.pid, signal.SIGKILL)
        grant.pid = process.pid
        if grant.bytes < MAX_MEMORY_BYTES:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (grant.bytes, grant.bytes))
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            pickle.dump(work, process.stdin)

    def _read(self) -> Any:
        assert self._process and self._process.stdout
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            return None

    def _reap(self) -> int:
        with self._grant or contextlib.nullcontext():
            if self._process is None or self._process.stdout is None:
                return 0
            self._process.stdout.close()
            _, self._process.returncode, usage = os.wait4(self._process.pid, 0)
            return round((usage.ru_utime + usage.ru_stime) * 1e9)


@contextlib.asynccontextmanager
async def working_on(
    work: QueryJob | list[MergeJob], on_cost: Callable[[int], None]
) -> AsyncIterator[Child]:
    """Leaving the block kills the process. `on_cost` gets its CPU time. May raise OSError."""
    child = Child()
    try:
        await child.start(work)
        yield child
    finally:
        await child.end(on_cost)
