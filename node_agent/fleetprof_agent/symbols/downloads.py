"""Asks debuginfod for debug files, one at a time, on a thread that nothing else waits behind.

A download goes to a file with no name, and from there to the worker, which checks its build ID.
Only the table is kept. It is cached by build ID, since it comes from a server that the node's owner
chose; with the binary's segments in the key, a forged binary changes no other's entry. Namespaces
take turns.
"""

import hashlib
import logging
import os
import tempfile
import threading
import time
from collections.abc import Sequence
from queue import SimpleQueue
from typing import IO

from fleetprof.api.reasons import StackReason
from fleetprof_agent.process.files import Descriptor
from fleetprof_agent.process.held_paths import serials
from fleetprof_agent.process.mappings import Owner
from fleetprof_agent.worker.disk import entry_name, entry_prefix
from fleetprof_agent.worker.jobs import Arguments, JobKind, Outcome
from fleetprof_agent.worker.scheduler import JobScheduler
from fleetprof_agent.worker.tasks import Callback, Search

MAX_WAITING = 256
"""In each namespace."""

_NOT_NOW = Outcome(None, is_final=False)

logger = logging.getLogger(__name__)


class Downloads:
    def __init__(self, urls: Sequence[str], scheduler: JobScheduler, kind: JobKind) -> None:
        # An agent with no debuginfod doesn't pay for urllib.
        from fleetprof.symbols import debuginfod

        self._client = debuginfod.Debuginfod(urls)
        self._failures = (debuginfod.DebuginfodError, OSError)
        self._scheduler, self._kind = scheduler, kind
        self._lock = threading.Lock()
        self._waiting: dict[str, dict[Arguments, tuple[Owner, list[Callback]]]] = {}
        self._is_running = self._closed = False
        self._outcomes = SimpleQueue[Outcome]()

    def request(self, arguments: Arguments, owner: Owner, done: Callback) -> None:
        """`arguments` are the job's, and start with the build ID."""
        namespace = self._scheduler.namespace_of(owner.cgroup_id)
        with self._lock:
            if fits := not self._closed and len(self._waiting.get(namespace, ())) < MAX_WAITING:
                own = self._waiting.setdefault(namespace, {})
                own.setdefault(arguments, (owner, []))[1].append(done)
                if not self._is_running:
                    self._is_running = True
                    threading.Thread(target=self._run, name="debuginfod", daemon=True).start()
        if not fits:
            done(_NOT_NOW)

    def close(self) -> None:
        """Doesn't wait for a server: the download in hand ends by its own timeouts."""
        with self._lock:
            self._closed = True
        self._outcomes.put(_NOT_NOW)

    def _run(self) -> None:
        while True:
            with self._lock:
                if self._closed or not self._waiting:
                    self._is_running = False
                    return
                namespace, own = next(iter(self._waiting.items()))
                arguments, (owner, callbacks) = next(iter(own.items()))
            started_ns = time.thread_time_ns()
            try:
                outcome = self._table(arguments, owner)
            except Exception as error:
                if not isinstance(error, self._failures):
                    logger.exception("could not ask debuginfod")
                self._scheduler.report(
                    StackReason.DEBUGINFOD_FAILED,
                    f"Some frames have no names, since debuginfod failed: {error}. It is asked "
                    "again later; `fleetprof report` can also name them, by their build IDs.",
                )
                outcome = _NOT_NOW
            self._scheduler.charge(time.thread_time_ns() - started_ns)
            with self._lock:
                del own[arguments], self._waiting[namespace]
                if own:
                    self._waiting[namespace] = own
            for done in callbacks:
                done(outcome)

    def _table(self, arguments: Arguments, owner: Owner) -> Outcome:
        disk, kind = self._scheduler.disk, self._kind
        folder = disk.open() if disk else None
        cache_key = hashlib.sha256(repr(arguments).encode()).digest()
        name = entry_name(entry_prefix("debuginfod", kind.version), cache_key)
        if disk and folder and (content := disk.load(folder, name, kind.max_bytes)):
            return Outcome(content, was_cached=True)
        outcome = Outcome(None)

        def is_right() -> bool:
            nonlocal outcome
            outcome = self._read(file, arguments, owner)
            return outcome.content is not None

        with tempfile.TemporaryFile(dir=disk.path if disk and folder else None) as file:
            self._client.fetch(str(arguments[0]), file, is_right)
        if disk and folder and outcome.content:
            disk.store(folder, name, b"", outcome.content)
        return outcome

    def _read(self, file: IO[bytes], arguments: Arguments, owner: Owner) -> Outcome:
        search = Search(Descriptor(os.dup(file.fileno())), -next(serials), (), arguments=arguments)
        kind = self._kind._replace(is_cached=False)
        if self._closed or not self._scheduler.search(search, kind, self._outcomes.put, owner):
            return _NOT_NOW
        return self._outcomes.get()
