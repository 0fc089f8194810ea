"""The thread that samples. It sleeps until something is due or has happened, and never polls."""

import contextlib
import gc
import os
import select
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

from fleetprof.daemon.descriptors import allow_many_descriptors
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.engine.components import Components
from fleetprof_agent.engine.options import Options
from fleetprof_agent.engine.profiler import Profiler
from fleetprof_agent.engine.snapshot import Snapshot, take_snapshot
from fleetprof_agent.pipeline.writer import Sink
from fleetprof_agent.system.hotplug import HotplugWatch

MAX_SLEEP_S = 25.0
"""The machine is looked at, and a report made, at least this often."""
_LONGEST_HELD_REPORT_S = 0.5
_BETWEEN_SURVEYS_S = 0.05
"""A burst of changes to pods and cgroups is looked at together."""
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""Stacks make no cycles, and at Python's default, collecting garbage took a tenth of their cost."""


class Engine:
    """Its methods may be called from any thread. Its own calls `publish` and `on_turn`."""

    def __init__(
        self,
        options: Options,
        sink: Sink,
        publish: Callable[[Snapshot], None],
        on_turn: Callable[[Profiler], None] = lambda _: None,
    ) -> None:
        allow_many_descriptors()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        self._publish = publish
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll = select.epoll()
        self._node = Components(options, sink, self._wake, self._listen_to_buffer)
        self._profiler = Profiler(self._node, on_turn)
        self._hotplug = HotplugWatch()
        for fd in (self._wakeup, self._hotplug.fd, *self._node.tracker.fds):
            if fd is not None:
                self._epoll.register(fd, select.EPOLLIN)
        self._report_due_since_s: float | None = None
        self._published_at_s = time.monotonic()
        self._feed = options.pod_feed
        self._targets_are_stale, self._may_survey_at_s = threading.Event(), 0.0
        self._lock = threading.Lock()
        self._policies: Sequence[AssignedPolicy] | None = None
        self._flushes: list[tuple[str, Future[None]]] = []
        self._stop_within_s: float | None = None
        self.finished: Future[Snapshot] = Future()
        """The last snapshot, over each policy's whole life; or what the engine died of."""

    def start(self, policies: Sequence[AssignedPolicy]) -> None:
        self.assign(policies)
        if self._feed:
            self._feed.start(self._on_pods_changed)
        threading.Thread(target=self._main, name="engine", daemon=True).start()

    def assign(self, policies: Sequence[AssignedPolicy]) -> None:
        with self._lock:
            self._policies = policies
        self._wake()

    def preparing(self) -> contextlib.AbstractContextManager[None]:
        """For the caller's own share of work that is done once."""
        return self._node.meter.preparing()

    def charge_child(self, uids: Collection[str], spent_ns: int) -> None:
        """A child process's CPU time: work for these policies, or with none, work done once."""
        if uids:
            self._node.meter.add_child_work(uids, spent_ns)
        else:
            self._node.meter.add_child_preparation(spent_ns)

    def flush(self, policy: str) -> Future[None]:
        """Done once the sink has had all that this policy has sampled so far.

        Its interval stays open in the accounts, so no verdict rests on a shorter one.
        """
        flushed: Future[None] = Future()
        with self._lock:
            self._flushes.append((policy, flushed))
        self._wake()
        return flushed

    def stop(self, symbol_wait_s: float) -> None:
        self._stop_within_s = symbol_wait_s
        self._wake()

    def _on_pods_changed(self) -> None:
        self._targets_are_stale.set()
        self._wake()

    def _wake(self) -> None:
        os.eventfd_write(self._wakeup, 1)

    def _listen_to_buffer(self, fd: int) -> None:
        # Edge-triggered: records that did not ask to wake us can wait for the next turn.
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLET)

    def _main(self) -> None:
        gc.callbacks.append(self._node.meter.on_collection)
        try:
            try:
                while self._stop_within_s is None:
                    self._step()
            finally:
                gc.callbacks.remove(self._node.meter.on_collection)
                if self._feed:
                    self._feed.stop()
                self._profiler.close(self._stop_within_s or 0.0)
                self._hotplug.close()
                self._epoll.close()
            self.finished.set_result(take_snapshot(self._profiler, whole_run=True))
        except Exception as error:
            self.finished.set_exception(error)

    def _step(self) -> None:
        profiler, tracker, meter = self._profiler, self._node.tracker, self._node.meter
        survey_s = [self._may_survey_at_s] if self._targets_are_stale.is_set() else []
        checks_s = [run.check_due_s for run in profiler.runs.values()]
        wake_s = min([self._next_report_s(), *survey_s, *checks_s, *self._settling().values()])
        ready = {fd for fd, _ in self._epoll.poll(max(wake_s - time.monotonic(), 0))}
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)
        sampler = profiler.kernel.sampler
        if sampler and ready - {self._wakeup, self._hotplug.fd, *tracker.fds}:
            sampler.drain()
            sampler.attend()
        if sampler:
            sampler.release_tables()
        with self._lock:
            policies, self._policies = self._policies, None
            flushes, self._flushes = self._flushes, []
        if policies is not None:
            profiler.assign(policies)
        cpus_changed = self._hotplug.fd in ready and self._hotplug.changed()
        if ready & tracker.fds and tracker.cgroups_changed():
            self._targets_are_stale.set()
        targets_changed = self._targets_changed()

        now_s = time.monotonic()
        filling = sampler.filling if sampler else set()
        runs = profiler.runs
        due = {u for u, run in runs.items() if now_s >= min(run.next_event_s(), run.check_due_s)}
        must_report = (
            policies is not None
            or any((cpus_changed, targets_changed, filling, sampler and sampler.memory_is_short))
            or now_s >= self._next_report_s()
        )
        if due and not filling:
            profiler.kernel.recalibrate()
        # An edit is work done once. Any other turn is paid for by the policies that called for it.
        if policies is not None:
            charging = meter.preparing()
        else:
            callers = runs.keys() & {*filling, *due, *self._settling()}
            charging = meter.attending_to([u for u in callers if runs[u].is_sampling], len(runs))
        with charging:
            decisions = [run.decision for run in runs.values()]
            if must_report or due:
                profiler.turn(cpus_changed)
            settling = self._settling()
            profiler.settle()
            has_changed = decisions != [run.decision for run in runs.values()]
            if must_report or has_changed or settling != self._settling():
                self._report_due_since_s = self._report_due_since_s or time.monotonic()
            self._publish_if_ready(urgent=policies is not None)
        if flushes:
            self._flush(flushes)

    def _flush(self, flushes: list[tuple[str, Future[None]]]) -> None:
        profiler, names = self._profiler, {policy for policy, _ in flushes}
        with self._node.meter.preparing():
            if runs := [run for run in profiler.runs.values() if run.policy.full_name in names]:
                profiler.turn()
                self._report_due_since_s = self._report_due_since_s or time.monotonic()
            for run in runs:
                run.intervals.flush()
            for policy, flushed in flushes:
                self._node.writer.when_written(flushed, policy)
            self._publish_if_ready(urgent=False)

    def _targets_changed(self) -> bool:
        if not self._targets_are_stale.is_set() or time.monotonic() < self._may_survey_at_s:
            return False
        self._targets_are_stale.clear()
        changed = self._node.tracker.finds_a_change()
        self._may_survey_at_s = time.monotonic() + _BETWEEN_SURVEYS_S
        return changed

    def _publish_if_ready(self, urgent: bool) -> None:
        """One report will do for all the intervals that have just ended, once they are settled."""
        if self._report_due_since_s and (
            urgent
            or not self._settling()
            or time.monotonic() - self._report_due_since_s > _LONGEST_HELD_REPORT_S
        ):
            self._report_due_since_s, self._published_at_s = None, time.monotonic()
            self._publish(take_snapshot(self._profiler))

    def _next_report_s(self) -> float:
        events_s = (run.next_event_s() for run in self._profiler.runs.values())
        return min([(self._report_due_since_s or self._published_at_s) + MAX_SLEEP_S, *events_s])

    def _settling(self) -> dict[str, float]:
        """The policies with an interval to settle, and by when."""
        runs = self._profiler.runs
        return {uid: by_s for uid, run in runs.items() if (by_s := run.accounts.settle_by_s)}
