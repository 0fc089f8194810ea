"""Takes requests for jobs on files, and has the worker do them, fairly and at a capped pace.

A job runs a slice at a time. Each slice is charged to the pace and to a namespace, and then the
next job is chosen afresh, so no job waits for the end of a long one, or for its debt to be repaid.
A namespace that has had much lately leaves a reserve in the pace for those that have not.

The thread starts with the first request. Once the queue has been empty for a while it ends the
worker and itself, so an agent that meets no new binary pays nothing here. No result is kept in
memory: whoever asks for one keeps it, within a bound of its own.
"""

import functools
import logging
import threading
import time
from collections.abc import Callable, Hashable
from enum import Enum, auto

from fleetprof_agent.process.binaries import KERNEL, VDSO, Binary, BinaryCache
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.mappings import Owner, ProcessImage
from fleetprof_agent.process.reader import Reader
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.disk import DiskCache
from fleetprof_agent.worker.fair_queue import KERNEL_TURN, Candidate, FairQueue
from fleetprof_agent.worker.jobs import JobKind, Outcome
from fleetprof_agent.worker.pending import Awaited
from fleetprof_agent.worker.runner import Runner
from fleetprof_agent.worker.tasks import BinaryTask, Callback, Search, SearchTask, Task

IDLE_S = 15.0
RETRY_S = 300.0
LIGHT_USE_S, RESERVE_S = 1.0, 1.0
"""In CPU time. Past the first, a namespace leaves the second to others."""
_BLOCKED_WEIGHT = 0.1
"""A job that waits for its filesystem costs no CPU, but keeps the worker from others."""
_LOOK_AGAIN_S = 1.0
_DELAY_TOLD_S = 10.0
_CLOSE_WAIT_S = 10.0

logger = logging.getLogger(__name__)


class Delay(Enum):
    NONE = auto()
    NODE_PACE = auto()
    OWN_BUDGET = auto()


class JobScheduler:
    """For any thread. Callbacks come on its own thread, under no lock, and must be brief."""

    def __init__(
        self, binaries: BinaryCache, pace: Pace | None = None, disk: DiskCache | None = None
    ) -> None:
        self.binaries = binaries
        self.pace, self.disk = pace or Pace(), disk
        self.namespace_of: Callable[[int], str] = lambda _cgroup_id: ""
        """Empty for a cgroup outside pods. It must not wait."""
        self.awaited = Awaited()
        """What those who ask for jobs have yet to get, by keys of their own."""
        self.reader = Reader()
        """For jobs on a process's memory, which the worker may not read."""
        self._runner = Runner(disk)
        self._changed = threading.Condition()
        self._queue = FairQueue()
        self._kinds: set[JobKind] = set()
        self._thread: threading.Thread | None = None
        self._closed = self._has_pods = False
        self._failures: dict[Hashable, Outcome] = {}
        self._retry_at: dict[Hashable, float] = {}
        self._delays: dict[str, tuple[Delay, float]] = {}
        self._problems: dict[str, tuple[Problem, float]] = {}
        self._own_cpu_ns = self._other_threads_ns = 0
        self._own_clocks: set[int] = set()
        """Read as they run, so that a task under way is not taken for the agent's overhead."""

    @property
    def worker_cpu_ns(self) -> int:
        """CPU time of child processes so far, finished and running."""
        return self._runner.client.cpu_ns

    @property
    def cpu_ns(self) -> int:
        """CPU time so far, in workers and in this process, callbacks included."""
        with self._changed:
            own_ns = self._own_cpu_ns + sum(map(time.clock_gettime_ns, self._own_clocks))
        return own_ns + self._other_threads_ns + self.worker_cpu_ns

    @property
    def is_idle(self) -> bool:
        return not self._queue.tasks

    def tenant_of(self, cgroup_id: int) -> Hashable:
        return self.namespace_of(cgroup_id) or cgroup_id

    def charge(self, cpu_ns: int) -> None:
        """Counts as preparation what another thread has spent on it."""
        with self._changed:
            self._other_threads_ns += cpu_ns

    def request(
        self, binary: Binary, kind: JobKind, done: Callback, image: ProcessImage | None = None
    ) -> bool:
        """Never waits. If it says True, `done` is called once, unless this is closed first.

        False means that the file can't be had, or failed lately. `image` is a process that maps
        the file: it is done on that one's turn, and the file is opened again through it if need be.
        """
        if binary.identity is None:
            return False
        with self._changed:
            self._kinds.add(kind)
            new = BinaryTask(self.binaries, binary.identity, kind)
            task = self._enqueue(new, image.owner if image else Owner())
            if not isinstance(task, BinaryTask):
                return False
            task.join(binary, image)
            task.callbacks[done] = None
        task.hold(binary, image)
        return True

    def search(
        self, search: Search, kind: JobKind, done: Callback, owner: Owner | None = None
    ) -> bool:
        """Like `request`, for a file that no process maps."""
        with self._changed:
            task = self._enqueue(SearchTask(search, kind), owner or Owner())
            if task is not None:
                task.callbacks[done] = None
            return task is not None

    def want(self, binary: Binary, image: ProcessImage, samples: int = 0) -> None:
        """Says that this process, with this many more samples, needs what was asked of the file."""
        with self._changed:
            for kind in self._kinds:
                task = self._queue.tasks.get((binary.identity, kind))
                if isinstance(task, BinaryTask):
                    task.join(binary, image)
                    self._add(task, image.owner, samples)

    def want_search(self, search: Search, kind: JobKind, owner: Owner) -> None:
        """The same for a search, if it is still waiting."""
        with self._changed:
            if task := self._queue.tasks.get(SearchTask(search, kind).key):
                self._add(task, owner)

    def is_waiting(self, identity: Identity, kind: JobKind) -> bool:
        return (identity, kind) in self._queue.tasks

    def failure_of(self, identity: Identity, kind: JobKind) -> Outcome | None:
        """Unless the last attempt succeeded."""
        return self._failures.get((identity, kind))

    def delay_of(self, policy: str) -> Delay:
        """What has lately kept tasks of this policy waiting, other than the turns of others."""
        delay, at_s = self._delays.get(policy, (Delay.NONE, 0))
        return delay if time.monotonic() < at_s + _DELAY_TOLD_S else Delay.NONE

    def report(self, reason: str, message: str) -> None:
        """For a problem of the whole node. Every cluster policy is told, so name no workload."""
        with self._changed:
            self._problems[reason] = (Problem(reason, message), time.monotonic() + RETRY_S)

    def problems(self) -> list[Problem]:
        """The latest of each reason, for a few minutes after it last arose."""
        now = time.monotonic()
        with self._changed:
            return [problem for problem, until_s in self._problems.values() if now < until_s]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queue = FairQueue()
            thread = self._thread
            self._changed.notify_all()
        self._runner.client.abort()
        if thread is not None:
            # It may be stuck on the cache's disk, which is no reason to stay.
            thread.join(_CLOSE_WAIT_S)

    def _enqueue(self, task: Task, owner: Owner) -> Task | None:
        """This task, or its equal that was waiting already."""
        if known := self._queue.tasks.get(task.key):
            self._add(known, owner)
            return known
        if self._closed or time.monotonic() < self._retry_at.get(task.key, 0):
            return None
        if refusal := self._runner.refusal_of(task):
            remember(self._failures, task.key, refusal)
            return None
        if not self._add(task, owner):
            return None
        if task.identity:
            self.binaries.pin(task.identity)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="preparation", daemon=True)
            self._thread.start()
        return task

    def _add(self, task: Task, owner: Owner, samples: int = 0) -> bool:
        namespace = KERNEL_TURN
        if task.identity not in (KERNEL, VDSO):
            namespace = self.namespace_of(owner.cgroup_id)
            self._has_pods |= bool(namespace)
            task.policies |= owner.policies
        if not samples:  # Those change only the order, and come by the hundred.
            self._changed.notify_all()
        return self._queue.add(task, namespace, time.monotonic(), samples)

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
        """Policies pay for their own slices. What lies between, such as choosing, is the node's."""
        charged_ns = self.cpu_ns
        while chosen := self._next():
            task, namespace, _ = chosen
            before_s, before_ns = _used_s(task), self.worker_cpu_ns + time.thread_time_ns()
            if outcome := self._runner.run_a_slice(task):
                self._finish(task, outcome._replace(cpu_ns=task.cpu_ns))
            slice_ns = self.worker_cpu_ns + time.thread_time_ns() - before_ns
            spent_ns, now_s = self.cpu_ns, time.monotonic()
            self.pace.charge(slice_ns / 1e9, now_s, task.policies)
            self.pace.charge((spent_ns - charged_ns - slice_ns) / 1e9, now_s)
            with self._changed:
                self._queue.charge(namespace, max(_used_s(task) - before_s, 0), now_s)
            charged_ns = spent_ns
            del chosen, task, outcome

    def _next(self) -> Candidate | None:
        with self._changed:
            while self._changed.wait_for(lambda: self._closed or self._queue.tasks, IDLE_S):
                if self._closed:
                    break
                chosen, wait_s = self._choose(time.monotonic())
                if chosen:
                    return chosen
                self._runner.pause()
                self._changed.wait(wait_s)
            self._runner.stop()
            self._thread = None
            return None

    def _choose(self, now_s: float) -> tuple[Candidate | None, float]:
        """The first task that the pace allows, or how long to wait."""
        next_start = functools.cache(self.pace.next_start)
        chosen, wait_s = None, _LOOK_AGAIN_S
        held: dict[str, Delay] = {}
        for candidate in self._queue.in_order(now_s):
            task, namespace, used_s = candidate
            is_heavy = self._has_pods and used_s > LIGHT_USE_S and namespace != KERNEL_TURN
            reserve_s = RESERVE_S * is_heavy
            if (start_s := next_start(task.policies, reserve_s)) > now_s:
                is_nodes = next_start((), reserve_s) > now_s
                delay = Delay.NODE_PACE if is_nodes else Delay.OWN_BUDGET
                held |= dict.fromkeys(task.policies or ("",), delay)
                wait_s = min(wait_s, start_s - now_s)
            elif self._runner.may_run(task, now_s):
                chosen = candidate
                break
        for policy, delay in held.items():
            remember(self._delays, policy, (delay, now_s))
        return chosen, wait_s

    def _finish(self, task: Task, outcome: Outcome) -> None:
        with self._changed:
            if self._closed:
                return
            self._failures.pop(task.key, None)
            if outcome.content is None and task.identity:
                remember(self._failures, task.key, outcome)
            if outcome.was_tried and not outcome.is_final:
                remember(self._retry_at, task.key, time.monotonic() + RETRY_S)
            self._queue.remove(task)
        if task.identity:
            self.binaries.unpin(task.identity)
        for done in task.callbacks:
            try:
                done(outcome)
            except Exception:
                logger.exception("could not use a job's result", extra={"kind": task.kind.name})


def _used_s(task: Task) -> float:
    return task.cpu_ns / 1e9 + _BLOCKED_WEIGHT * task.blocked_s
