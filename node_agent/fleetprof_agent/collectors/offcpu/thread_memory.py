"""Copies pages of a sleeping thread's memory, and does not stop or wake it.

A copy is good if the thread has not run since it was found, which is checked afterwards. Pages that
the kernel would have to ask a file or the process for are passed over. Yet a process can still make
a read wait without end, as by holding the lock on its mappings. So reads are made by a thread that
is left behind if it hangs, and no tenant can have more than a few left so.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from ctypes import c_int, c_ulong, c_void_p
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from fleetprof_agent.unwind.late.memory import PAGE_BYTES, Pages, SecretMemory
from fleetprof_agent.unwind.stops import Stop, StoppedError

PATIENCE_S = 2.0
_MAX_HUNG, _MAX_HUNG_PER_TENANT = 128, 4
_PRESENT_OR_SWAPPED = 3 << 62
_ADDRESS_LIMIT = 1 << 56
_STATUS_BYTES = 1 << 20
"""It lists the groups, of which there may be 65,536."""
_STATUS = re.compile(
    rb"\nState:\t(.).*\nvoluntary_ctxt_switches:\t(\d+)\nnonvoluntary_ctxt_switches:\t(\d+)",
    re.DOTALL,
)

_Span = ctypes.c_size_t * 2
_read_process = ctypes.CDLL(None, use_errno=True).process_vm_readv
_read_process.restype = ctypes.c_ssize_t
_read_process.argtypes = (c_int, c_void_p, c_ulong, c_void_p, c_ulong, c_ulong)


class SleepingThread(NamedTuple):
    pid: int
    thread: int
    switches: int
    """How often it had left a CPU when it was found."""

    def copy(self, addresses: Collection[int]) -> Pages:
        """Those of these pages that are in memory. It may hang, or raise StoppedError."""
        try:
            pages = dict(filter(None, map(self._copy_page, self._resident(addresses))))
        except OSError as error:
            self._check()
            is_ours = error.errno in (errno.EAGAIN, errno.ENOMEM)
            raise StoppedError(Stop.NO_ROOM_TO_KEEP if is_ours else Stop.MEMORY_NOT_READ) from error
        self._check()
        return pages

    def try_memory(self) -> None:
        """Returns if the process's mappings are not locked. It may hang."""
        with contextlib.suppress(StoppedError):
            self.copy([PAGE_BYTES])

    def _open(self, name: str) -> int:
        return os.open(f"/proc/{self.pid}/task/{self.thread}/{name}", os.O_RDONLY)

    def _resident(self, addresses: Collection[int]) -> list[int]:
        if not (plausible := [at for at in addresses if 0 < at < _ADDRESS_LIMIT]):
            return []
        fd = self._open("pagemap")
        try:
            entries = [os.pread(fd, 8, at // mmap.PAGESIZE * 8) for at in plausible]
        finally:
            os.close(fd)
        return [
            at
            for at, entry in zip(plausible, entries, strict=True)
            if int.from_bytes(entry, "little") & _PRESENT_OR_SWAPPED
        ]

    def _copy_page(self, address: int) -> tuple[int, SecretMemory] | None:
        page = SecretMemory()
        to, source = _Span(page.address, PAGE_BYTES), _Span(address, PAGE_BYTES)
        if _read_process(self.thread, to, 1, source, 1, 0) == PAGE_BYTES:
            return address, page
        if (code := ctypes.get_errno()) != errno.EFAULT:
            raise OSError(code, os.strerror(code))
        return None

    def _check(self) -> None:
        try:
            fd = self._open("status")
            try:
                found = _STATUS.search(os.read(fd, _STATUS_BYTES))
            finally:
                os.close(fd)
        except (FileNotFoundError, ProcessLookupError):
            found = None
        except OSError as error:
            raise StoppedError(Stop.MEMORY_NOT_READ) from error
        if not found or found[1] in b"RZX" or int(found[2]) + int(found[3]) != self.switches:
            raise StoppedError(Stop.THREAD_RAN)


class _Job(NamedTuple):
    pid: int
    read: Callable[[], Any]
    done: Future[Any]


class _Worker:
    def __init__(self) -> None:
        self.reads = SimpleQueue[Callable[[], Any] | None]()
        self.results = SimpleQueue[Any]()
        self.thread = threading.Thread(target=self._run, name="memory", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while read := self.reads.get():
            try:
                self.results.put(read())
            except StoppedError as error:
                self.results.put(StoppedError(error.cause))  # Its traceback would hold the pages.
            except Exception as error:
                self.results.put(error)
            del read


class Reader:
    """For any thread. Tenants take turns. It has threads only while it has work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[_Job]] = {}
        self._is_running = False
        self._hung: list[tuple[Hashable, int, threading.Thread]] = []

    def submit(self, tenant: Hashable, pid: int, read: Callable[[], Any]) -> Future[Any]:
        """A read that hangs, or would, fails with StoppedError."""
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
            (tenant, job), result = turn, StoppedError(Stop.MEMORY_NOT_READ)
            if not self._would_hang(tenant, job.pid):
                worker.reads.put(job.read)
                try:
                    result = worker.results.get(timeout=PATIENCE_S)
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
