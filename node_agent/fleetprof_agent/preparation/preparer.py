"""The queue of products to make, and the thread that takes it to the worker at a capped pace.

The thread starts with the first request. Once the queue has been empty for a while it ends the
worker and itself, so an agent that meets no new binary pays nothing here. No product is kept in
memory: whoever asks for one keeps it, within a bound of its own.
"""

import logging
import threading
import time
from collections.abc import Hashable

from fleetprof_agent.preparation.builder import Builder, StalledError, exists
from fleetprof_agent.preparation.disk import DiskCache, entry_name, entry_prefix
from fleetprof_agent.preparation.jobs import Job, Status
from fleetprof_agent.preparation.pacing import Pace
from fleetprof_agent.preparation.products import Outcome, Product
from fleetprof_agent.preparation.recent import remember
from fleetprof_agent.preparation.tasks import BinaryTask, Callback, Search, SearchTask, Task
from fleetprof_agent.symbols.binaries import Binary, BinaryCache
from fleetprof_agent.symbols.files import Descriptor
from fleetprof_agent.symbols.mappings import ProcessImage

IDLE_S = 15.0
RETRY_S = 300.0
DEVICE_RETRY_S = 60.0
MAX_WAITING = 8192
_CLOSE_PATIENCE_S = 10.0

NOT_AT_HAND = Outcome(None, "its file is no longer at hand", is_final=False)
_RESTING = Outcome(None, "its filesystem did not answer lately", is_final=False)

logger = logging.getLogger(__name__)


class Preparer:
    """For any thread. Callbacks come on its own thread, under no lock, and must be brief."""

    def __init__(
        self, binaries: BinaryCache, pace: Pace | None = None, disk: DiskCache | None = None
    ) -> None:
        self.binaries = binaries
        self._pace, self.disk = pace or Pace(), disk
        self._builder = Builder()
        self._changed = threading.Condition()
        self._urgent: dict[Hashable, Task] = {}
        self._others: dict[Hashable, Task] = {}
        self._thread: threading.Thread | None = None
        self._closed = False
        self._retry_at: dict[Hashable, float] = {}
        # By device: when to try it again, and the child that hung on it.
        self._stalled: dict[int, tuple[float, int]] = {}
        self._problems: dict[str, tuple[str, float]] = {}
        self._own_cpu_ns = self._other_threads_ns = 0
        self._own_clocks: set[int] = set()
        """Read as they run, so that a task under way is not taken for the agent's overhead."""

    @property
    def worker_cpu_ns(self) -> int:
        """CPU time of child processes so far, finished and running."""
        return self._builder.cpu_ns

    @property
    def cpu_ns(self) -> int:
        """CPU time so far, in workers and in this process, callbacks included."""
        with self._changed:
            own_ns = self._own_cpu_ns + sum(map(time.clock_gettime_ns, self._own_clocks))
        return own_ns + self._other_threads_ns + self.worker_cpu_ns

    def charge(self, cpu_ns: int) -> None:
        """Counts as preparation what another thread has spent on it."""
        with self._changed:
            self._other_threads_ns += cpu_ns

    def request(
        self, binary: Binary, product: Product, done: Callback, image: ProcessImage | None = None
    ) -> bool:
        """Never waits. If it says True, `done` is called once, unless this is closed first.

        False means that the file can't be had, or failed lately. `image` is a process that maps
        the file, through which it is opened again if its descriptor has been let go.
        """
        if binary.identity is None:
            return False
        with self._changed:
            task = self._enqueue(BinaryTask(self.binaries, binary.identity, product))
            if not isinstance(task, BinaryTask):
                return False
            task.join(binary, image, done)
        task.hold(binary, image)
        return True

    def search(self, search: Search, product: Product, done: Callback) -> bool:
        """Like `request`, for a file that no process maps."""
        with self._changed:
            task = self._enqueue(SearchTask(search, product))
            if task is not None:
                task.add_callback(done)
            return task is not None

    def report(self, reason: str, message: str) -> None:
        with self._changed:
            self._problems[reason] = (message, time.monotonic() + RETRY_S)

    def problems(self) -> list[tuple[str, str]]:
        """The latest of each reason, for a few minutes after it last arose."""
        now = time.monotonic()
        with self._changed:
            return [(reason, text) for reason, (text, end) in self._problems.items() if now < end]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._urgent.clear()
            self._others.clear()
            thread = self._thread
            self._changed.notify_all()
        self._builder.abort()
        if thread is not None:
            # It may be stuck on the cache's disk, which is no reason to stay.
            thread.join(_CLOSE_PATIENCE_S)

    def _queue_of(self, task: Task) -> dict[Hashable, Task]:
        return self._urgent if task.product.urgent else self._others

    def _enqueue(self, task: Task) -> Task | None:
        """This task, or its equal that was waiting already."""
        queue = self._queue_of(task)
        if task.key in queue:
            return queue[task.key]
        if self._closed or len(queue) >= MAX_WAITING or self._is_resting(task):
            return None
        queue[task.key] = task
        task.begin()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="preparation", daemon=True)
            self._thread.start()
        self._changed.notify_all()
        return task

    def _is_resting(self, task: Task) -> bool:
        device_retry_at, child = self._stalled.get(task.device, (0, 0))
        retry_at = max(self._retry_at.get(task.key, 0), device_retry_at)
        # A FUSE server can keep even a killed child from ending. It doesn't get a second one.
        return time.monotonic() < retry_at or exists(child)

    def _run(self) -> None:
        clock = time.pthread_getcpuclockid(threading.get_ident())
        with self._changed:
            self._own_clocks.add(clock)
        try:
            self._serve()
        finally:
            with self._changed:
                self._own_clocks.remove(clock)
                self._own_cpu_ns += time.thread_time_ns()

    def _serve(self) -> None:
        charged_ns = self.cpu_ns
        while task := self._next():
            before_ns = self.worker_cpu_ns
            outcome = self._attempt(task)
            self._finish(task, outcome._replace(cpu_ns=self.worker_cpu_ns - before_ns))
            del task, outcome
            spent_ns = self.cpu_ns
            self._pace.charge((spent_ns - charged_ns) / 1e9, time.monotonic())
            charged_ns = spent_ns

    def _next(self) -> Task | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._urgent or self._others, IDLE_S)
            delay_s = self._pace.next_start() - time.monotonic()
            if (self._urgent or self._others) and delay_s > 0:
                self.report(
                    "SymbolsDelayed",
                    f"Some frames have no names yet: reading new binaries has reached its cap of "
                    f"{self._pace.share:.0%} of one core. It goes on at that pace; a narrower "
                    "target brings fewer binaries.",
                )
                self._changed.wait_for(lambda: self._closed, delay_s)
            task = next(iter((self._urgent or self._others).values()), None)
            if task is None:
                self._builder.stop()
                self._thread = None
            return task

    def _attempt(self, task: Task) -> Outcome:
        if self._is_resting(task):
            return _RESTING
        try:
            prepared = task.job()
            if prepared is None:
                return NOT_AT_HAND
            outcome = self._build(task.product, *prepared)
        except StalledError as error:
            remember(self._stalled, task.device, (time.monotonic() + DEVICE_RETRY_S, error.child))
            outcome = Outcome(None, str(error), is_final=False)
        except Exception as error:
            # Other files are waiting, and this thread is the only one that serves them.
            logger.exception("could not prepare a file", extra={"product": task.product.name})
            self._builder.stop()
            outcome = Outcome(None, f"reading it failed ({error!r})", is_final=False)
        if not outcome.is_final:
            remember(self._retry_at, task.key, time.monotonic() + RETRY_S)
        return outcome

    def _build(self, product: Product, job: Job, file: Descriptor | None) -> Outcome:
        disk = self.disk if file and product.is_cached else None
        folder = disk.open() if disk else None
        if folder:
            job = job._replace(cache_prefix=entry_prefix(product.name, product.version))
        answer = self._builder.build(job, [each for each in (file, folder) if each])
        if answer.status not in (Status.BUILT, Status.CACHED):
            is_final = answer.status == Status.UNUSABLE
            return Outcome(None, answer.problem, is_final, answer.path_index)
        was_cached = answer.status == Status.CACHED
        if disk and folder:
            name = entry_name(job.cache_prefix, answer.label)
            if was_cached:
                disk.note_use(folder, name)
            elif answer.witness:
                disk.store(folder, name, answer.witness, answer.content)
        return Outcome(answer.content, "", True, answer.path_index, was_cached, answer.modified_ns)

    def _finish(self, task: Task, outcome: Outcome) -> None:
        with self._changed:
            if self._queue_of(task).pop(task.key, None) is None:
                return
        task.end()
        for done in task.callbacks:
            try:
                done(outcome)
            except Exception:
                logger.exception("could not use a product", extra={"product": task.product.name})
