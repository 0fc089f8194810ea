"""Sends one destination's backlog, retries, and moves its cursors on.

One thread does it. More join in only while the receiver is slow to say yes, as one is that answers
once it has written to an object store. Nothing that holds the lock waits for the network or the
disk, so neither can hold up the engine, which reads the figures.
"""

import logging
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable

from fleetprof.daemon.backoff import Backoff
from fleetprof_agent.export.backlog import Backlog, Provenance, Queued
from fleetprof_agent.export.credentials import Credentials, CredentialsError, read_credentials
from fleetprof_agent.export.cursors import Cursors
from fleetprof_agent.export.failures import MISCONFIGURED, Failure, Reason, Transport
from fleetprof_agent.export.health import Health
from fleetprof_agent.export.settings import Destination
from fleetprof_agent.system.meter import Meter

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S, _BACKOFF_AT_STOP_S = 1.0, 30.0, 0.5
_LONGEST_ASKED_WAIT_S = 900.0
_MAX_THREADS, _SLOW_ANSWER_S, _SPARE_THREAD_ENDS_S = 16, 0.02, 60.0
_REFUSALS_BEFORE_OTHERS = 3
"""Then it may be the request's fault, and those behind it get their turn."""
_LONG_OUTAGE_S = 60.0
_MAX_DETAIL_LENGTH = 160
_TOO_SLOW = Failure(Reason.QUEUE_FULL, "profiles come faster than it takes them")
_ONE_HUGE_STACK = Failure(Reason.TOO_LARGE, "one stack alone is larger than maxRequestSize")

logger = logging.getLogger(__name__)


class Sender:
    def __init__(
        self,
        destination: Destination,
        new_transport: Callable[[], Transport],
        cursors: Cursors,
        meter: Meter,
        on_drained: Callable[[], None],
    ) -> None:
        """`on_drained` is called when it may be time to read more from the store."""
        self.destination, self.cursors, self.health = destination, cursors, Health(destination.name)
        self._new_transport, self._meter, self._on_drained = new_transport, meter, on_drained
        self._changed = threading.Condition()
        self.backlog = Backlog(destination.max_queue_bytes)
        self._backoff = Backoff(_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S)
        self._retry_at_s = self._allowed_at_s = self._failed_at_s = -math.inf
        self._stop_at_s = math.inf
        self._answers_s = deque([0.0], maxlen=3)
        self._threads = 0
        self.too_old: Failure | None = None
        """The last refusal of a profile for its age."""
        self.read_back_ns = 0
        """CPU time spent on sending what was read from the store."""
        self._add_thread(new_transport())

    @property
    def wants_more(self) -> bool:
        """In an outage only if there is nothing to try with, and no new request is pushed out."""
        backlog = self.backlog
        most_bytes = 0 if self.health.outage else backlog.max_bytes // 4
        return not backlog.provenances[Provenance.READ_BACK] and backlog.bytes <= most_bytes

    def put(self, requests: Iterable[Queued]) -> None:
        for queued in requests:
            if queued.request.body is None:
                self._finish(queued, _ONE_HUGE_STACK)
                continue
            with self._changed:
                evicted = list(self.backlog.put(queued))
                self._changed.notify()
            self._release(evicted)

    def stop_by(self, deadline_s: float) -> None:
        """Until then it hurries, though never past a wait that the receiver has asked for.

        It does not wait for a receiver that has long been away, if the next agent can send it all.
        """
        with self._changed:
            now_s, outage = time.monotonic(), self.health.outage
            is_futile = outage and now_s - outage.since_s > _LONG_OUTAGE_S
            if is_futile and not self.backlog.provenances[Provenance.UNSTORED]:
                deadline_s = now_s
            self._stop_at_s, self._retry_at_s = deadline_s, -math.inf
            self._backoff = Backoff(_BACKOFF_AT_STOP_S, _BACKOFF_AT_STOP_S)
            put_off = list(self.backlog.take_older_than(math.inf, Provenance.READ_BACK))
            self._changed.notify_all()
        self._release(put_off)

    def join(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._threads, self._stop_at_s - time.monotonic())
            left = list(self.backlog.take_older_than(math.inf))
            left += [each for each in self.backlog.sending if each.claim is None]
        self._release(left)
        if self.cursors.oldest_ns() is not None:
            fields = {"destination": self.destination.name}
            logger.warning("stopped with profiles left in the store to export", extra=fields)

    def _add_thread(self, transport: Transport | None = None) -> None:
        self._threads += 1
        name = f"export-{self.destination.name}"
        threading.Thread(target=self._main, args=[transport], name=name, daemon=True).start()

    def _main(self, transport: Transport | None) -> None:
        idle_s = math.inf if transport else _SPARE_THREAD_ENDS_S
        transport = transport or self._new_transport()
        try:
            while queued := self._next(time.monotonic() + idle_s):
                began_s, began_ns = time.monotonic(), time.thread_time_ns()
                meter = self._meter
                with meter.attending_to([queued.uid]) if queued.uid else meter.preparing():
                    self._settle(queued, self._attempt(transport, queued), began_s)
                if not queued.uid:
                    self.read_back_ns += time.thread_time_ns() - began_ns
            transport.close()
        finally:
            with self._changed:
                self._threads -= 1
                self._changed.notify_all()

    def _next(self, until_s: float) -> Queued | None:
        backlog, life_s = self.backlog, self.destination.retry_for_s
        while True:
            with self._changed:
                now_s = time.monotonic()
                if not (expired := list(backlog.take_older_than(now_s - life_s))):
                    queued, due_s = backlog.next, max(self._retry_at_s, self._allowed_at_s)
                    if max(now_s, due_s if queued else math.inf) >= self._stop_at_s != math.inf:
                        return None
                    is_slow = min(self._answers_s) > _SLOW_ANSWER_S and not self.health.outage
                    if queued is None or (backlog.sending and not is_slow):
                        due_s = math.inf
                    elif now_s >= due_s:
                        backlog.begin(queued)
                        if is_slow and backlog.next:
                            self._call_for_help()
                        return queued
                    if now_s >= until_s:
                        self._changed.notify()  # It may have been the one woken for a request.
                        return None
                    wake_s = min(due_s, backlog.oldest_s + life_s, until_s, self._stop_at_s)
                    self._changed.wait(None if wake_s == math.inf else wake_s - now_s)
            self._release(expired)

    def _call_for_help(self) -> None:
        if self._threads > len(self.backlog.sending):
            self._changed.notify()
        elif self._threads < _MAX_THREADS:
            self._add_thread()

    def _attempt(self, transport: Transport, queued: Queued) -> Failure | None:
        if self.too_old and queued.request.start_ns < self.too_old.oldest_ns:
            return self.too_old
        timeout_s = max(min(self.destination.timeout_s, self._stop_at_s - time.monotonic()), 0.01)
        credentials = Credentials()
        try:
            credentials = read_credentials(self.destination)
            failure = transport.send(queued.request.body or b"", credentials, timeout_s)
        except CredentialsError as error:
            failure = Failure(Reason.CREDENTIALS_UNREADABLE, str(error), may_retry=True)
        except Exception as error:  # This thread must outlive whatever a receiver provokes.
            transport.close()
            failure = Failure(Reason.AGENT_FAULT, type(error).__name__)
            trace = credentials.redact(traceback.format_exc())
            self.health.log(logging.ERROR, "could not send", failure._replace(detail=trace))
        return failure and failure._replace(detail=_brief(credentials.redact(failure.detail)))

    def _settle(self, queued: Queued, failure: Failure | None, began_s: float) -> None:
        if failure and failure.is_warning:
            self.health.log(logging.WARNING, "a destination warns", failure)
            failure = None
        if failure and (failure.may_retry or failure.reason in MISCONFIGURED):
            self.health.note_failure(failure, is_retried=True)
            self._retry(queued, failure, began_s)
            return
        if failure and failure is not self.too_old:
            self.health.note_failure(failure, is_retried=False)
            self.too_old = failure if failure.oldest_ns else self.too_old
        answer_s = time.monotonic() - began_s
        self._finish(queued, failure)
        with self._changed:
            self.backlog.end(queued)
            self._backoff.reset()
            self._answers_s.append(answer_s)
        is_drained = not (queued.uid and self.backlog.bytes)
        if is_drained and self.wants_more and self.cursors.oldest_ns() is not None:
            self._on_drained()

    def _retry(self, queued: Queued, failure: Failure, began_s: float) -> None:
        with self._changed:
            now_s = time.monotonic()
            queued.refusals += failure.reason is Reason.UNAVAILABLE
            if behind_others := queued.refusals >= _REFUSALS_BEFORE_OTHERS:
                queued.refusals = 0
            self.backlog.keep(queued, behind_others)
            asked_s = now_s + min(failure.retry_after_s, _LONGEST_ASKED_WAIT_S)
            self._allowed_at_s = max(self._allowed_at_s, asked_s)
            if began_s < self._failed_at_s:
                return  # Those that were on their way together count as one.
            self._failed_at_s, self._retry_at_s = now_s, now_s + self._backoff.fail()

    def _finish(self, queued: Queued, failure: Failure | None) -> None:
        if queued.claim:
            self.cursors.settle(queued.claim, queued.request)
        if failure:
            self.health.give_up(queued.policy, 1, failure)
        else:
            self.health.note_accepted(queued.policy, len(queued.request.body or b""))

    def _release(self, requests: list[Queued]) -> None:
        """They leave memory, and are lost only if the store lacks them."""
        for queued in requests:
            if queued.claim:
                self.cursors.put_back(queued.claim)
            else:
                outage = self.health.outage
                self.health.give_up(queued.policy, 1, outage.failure if outage else _TOO_SLOW)
        if requests and self.wants_more:
            self._on_drained()


def _brief(words: str) -> str:
    words = " ".join(words[: 4 * _MAX_DETAIL_LENGTH].split())
    words = "".join(mark if mark.isprintable() else "?" for mark in words)
    return words if len(words) <= _MAX_DETAIL_LENGTH else f"{words[: _MAX_DETAIL_LENGTH - 3]}..."
