"""Runs jobs that read processes' memory.

A process can make a read wait without end, as by holding the lock on its mappings. So each job runs
in a thread that is left behind if it hangs, and no tenant can have more than a few left so.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from fleetprof_agent.process.memory import ReadError

PATIENCE_S = 2.0
"""For a job that gets no further. One that is only slow is waited for."""
_MAX_HUNG, _MAX_HUNG_PER_TENANT = 128, 4

Result = TypeVar("Result")


class _Job(NamedTuple):
    pid: int
    read: Callable[[], Any]
    done: Future[Any]


class _Worker:
    def __init__(self) -> None:
        self.reads = SimpleQueue[Callable[[], Any] | None]()
        self._results = SimpleQueue[Any]()
        self.thread = threading.Thread(target=self._run, name="memory", daemon=True)
        self.thread.start()
        self._clock = time.pthread_getcpuclockid(self.thread.ident or 0)

    def result_of(self, read: Callable[[], Any]) -> Any:
        """Raises Empty if it hangs."""
        self.reads.put(read)
        while True:
            before_ns = time.clock_gettime_ns(self._clock)
            try:
                return self._results.get(timeout=PATIENCE_S)
            except Empty:
                if time.clock_gettime_ns(self._clock) == before_ns:
                    raise

    def _run(self) -> None:
        while read := self.reads.get():
            try:
                self._results.put(read())
            except ReadError as error:
                self._results.put(type(error)(*error.args))  # Its traceback holds what was read.
            except Exception as error:
                self._results.put(error)
            del read


class Reader:
    """For any thread. Tenants take turns. It has threads only while it has work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[_Job]] = {}
        self._is_running = False
        self._hung: list[tuple[Hashable, int, threading.Thread]] = []

    def submit(self, tenant: Hashable, pid: int, read: Callable[[], Result]) -> Future[Result]:
        """A read that hangs, or would, fails with ReadError. Callbacks must be brief."""
        job = _Job(pid, read, Future())
        with self._lock:
            self._queues.setdefault(tenant, deque()).append(job)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="reader", daemon=True).start()
        return job.done

    def _next(self) -> tuple[Hashable, _Job] | None:
        with self._lock:
            if not self._queues:
                self._is_running = False
                return None
            tenant = next(iter(self._queues))
            queue = self._queues.pop(tenant)
            if len(queue) > 1:
                self._queues[tenant] = queue
            return tenant, queue.popleft()

    def _run(self) -> None:
        worker = _Worker()
        while turn := self._next():
            (tenant, job), result = turn, ReadError("reading its memory hangs")
            if not self._would_hang(tenant, job.pid):
                try:
                    result = worker.result_of(job.read)
                except Empty:
                    worker.reads.put(None)
                    self._hung.append((tenant, job.pid, worker.thread))
                    worker = _Worker()
            if isinstance(result, Exception):
                job.done.set_exception(result)
            else:
                job.done.set_result(result)
        worker.reads.put(None)

    def _would_hang(self, tenant: Hashable, pid: int) -> bool:
        self._hung = [each for each in self._hung if each[2].is_alive()]
        own = [hung_pid for whose, hung_pid, _ in self._hung if whose == tenant]
        return pid in own or len(own) >= _MAX_HUNG_PER_TENANT or len(self._hung) >= _MAX_HUNG
