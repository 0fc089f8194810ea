"""Moves a task on by one slice: finds it memory, starts or resumes its job, and stores the result.

A large file waits for a whole grant of memory while other children hold some, so that it does not
fail for their sake. A small one starts with what there is, and evicts paused jobs if it must.
"""

import logging
import time

from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.system import child_memory
from fleetprof_agent.system.confinement import MAX_MEMORY_BYTES
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.client import RunningJob, StalledError, WorkerClient
from fleetprof_agent.worker.disk import DiskCache, entry_name, entry_prefix
from fleetprof_agent.worker.jobs import Outcome
from fleetprof_agent.worker.messages import Answer, Status
from fleetprof_agent.worker.tasks import Task

DEVICE_RETRY_S = 60.0
MAX_STARTED = 16
LEAST_MEMORY_BYTES = 32 << 20
_MEMORY_RETRY_S = 1.0

FILE_GONE = Outcome(None, "its file is no longer at hand", is_final=False, was_tried=False)
_STALLED_LATELY = Outcome(
    None, "its filesystem did not answer lately", is_final=False, was_tried=False
)

logger = logging.getLogger(__name__)


class Runner:
    """For the scheduler's thread, but any may call `refusal_of`."""

    def __init__(self, disk: DiskCache | None) -> None:
        self.client, self._disk = WorkerClient(), disk
        self._started: dict[Task, RunningJob] = {}
        self._running: RunningJob | None = None
        self._no_memory_until_s: dict[Task | bool, float] = {}
        """For a task that has been started, and for all others by whether they are large."""
        # By device: when to try it again, and the child that hung on it.
        self._stalled: dict[int, tuple[float, int]] = {}

    def refusal_of(self, task: Task) -> Outcome | None:
        retry_at_s, pid = self._stalled.get(task.device, (0, 0))
        # A FUSE server can keep even a killed child from ending. It gets no second one.
        is_stuck = pid and (stat := read_stat(pid)) and not stat.exited
        return _STALLED_LATELY if is_stuck or time.monotonic() < retry_at_s else None

    def may_run(self, task: Task, now_s: float) -> bool:
        return now_s >= self._no_memory_until_s.get(task if task.is_started else task.is_large, 0)

    def run_a_slice(self, task: Task) -> Outcome | None:
        """None while there is more to do."""
        try:
            return self._advance(task)
        except StalledError as error:
            remember(self._stalled, task.device, (time.monotonic() + DEVICE_RETRY_S, error.pid))
            outcome = Outcome(None, str(error), is_final=False)
        except child_memory.NoMemoryError as error:
            outcome = Outcome(None, str(error.strerror), is_final=False, lacks_memory=True)
        except Exception as error:
            # Other files are waiting, and this thread is the only one that serves them.
            logger.exception("could not prepare a file", extra={"kind": task.kind.name})
            outcome = Outcome(None, f"reading it failed ({type(error).__name__})", is_final=False)
        self._end(task)
        return outcome

    def pause(self) -> None:
        if self._running:
            self._running.pause()
            self._running = None

    def stop(self) -> None:
        for task in list(self._started):
            self._end(task)
        self.client.stop()

    def _advance(self, task: Task) -> Outcome | None:
        if self._running is not self._started.get(task):
            self.pause()
        for each in [each for each, running in self._started.items() if running.was_killed]:
            self._end(each)
        running = self._started.get(task) or self._start(task)
        if not isinstance(running, RunningJob):
            return running
        if not running.resume():
            self._wait_for_memory(task)
            # The newest job had memory when it started. If it has none now, the agent has grown.
            if task is next(reversed(self._started)) and not child_memory.is_in_use():
                self._end(task)
            return None
        self._running = running
        try:
            answer = running.run_a_slice()
        finally:
            task.cpu_ns, task.blocked_s = running.cpu_ns, running.blocked_s
        if answer is None:
            return None
        self._end(task)
        return None if running.was_killed else self._outcome(running.job.cache_prefix, answer)

    def _start(self, task: Task) -> RunningJob | Outcome | None:
        if refusal := self.refusal_of(task):
            return refusal
        if (prepared := task.job()) is None:
            return FILE_GONE
        if (grant := self._grant_for(task)) is None:
            self._wait_for_memory(task)
            return None
        (job, file), kind = prepared, task.kind
        folder = self._disk.open() if self._disk and file and kind.is_cached else None
        if folder:
            job = job._replace(cache_prefix=entry_prefix(kind.name, kind.version))
        running = None
        try:
            running = self.client.start(job, [each for each in (file, folder) if each], grant)
        finally:
            if not isinstance(running, RunningJob):
                grant.release()
        if isinstance(running, Answer):
            return self._outcome("", running)
        self._started[task] = running
        task.is_started = True
        return running

    def _grant_for(self, task: Task) -> child_memory.Grant | None:
        """None if it is worth waiting for one. Raises NoMemoryError."""
        if task.is_large and len(self._started) >= MAX_STARTED:
            return None
        has_company = bool(self._started) or child_memory.is_in_use()
        least_bytes = MAX_MEMORY_BYTES if task.is_large and has_company else LEAST_MEMORY_BYTES
        try:
            return child_memory.reserve(MAX_MEMORY_BYTES, least_bytes, patience_s=0)
        except child_memory.NoMemoryError:
            if not has_company:
                raise
        if task.is_large or child_memory.is_in_use():
            return None
        return child_memory.reserve(MAX_MEMORY_BYTES, least_bytes, patience_s=_MEMORY_RETRY_S)

    def _wait_for_memory(self, task: Task) -> None:
        until_s = time.monotonic() + _MEMORY_RETRY_S
        self._no_memory_until_s[task if task.is_started else task.is_large] = until_s

    def _end(self, task: Task) -> None:
        if running := self._started.pop(task, None):
            self.client.end(running)
            self._no_memory_until_s.clear()
            task.is_started, task.cpu_ns = False, running.cpu_ns
            if self._running is running:
                self._running = None

    def _outcome(self, cache_prefix: str, answer: Answer) -> Outcome:
        if answer.status == Status.NO_MEMORY:
            raise child_memory.NoMemoryError(child_memory.limit_bytes())
        if answer.status not in (Status.BUILT, Status.CACHED):
            is_final = answer.status == Status.UNUSABLE
            return Outcome(None, answer.problem, is_final, answer.path_index)
        was_cached = answer.status == Status.CACHED
        if cache_prefix and self._disk and (folder := self._disk.open()):
            name = entry_name(cache_prefix, answer.cache_key)
            if was_cached:
                self._disk.note_use(folder, name)
            elif answer.proof:
                self._disk.store(folder, name, answer.proof, answer.content)
        return Outcome(answer.content, "", True, answer.path_index, was_cached, answer.modified_ns)
