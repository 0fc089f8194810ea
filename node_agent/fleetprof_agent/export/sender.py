"""One destination's thread: it sends the backlog, retries, and keeps count of what is given up.

Nothing that holds the lock waits for the network, so a receiver can hold up only this thread.
"""

import logging
import math
import random
import threading
import time
import traceback
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fleetprof_agent.accounting.meter import Meter
from fleetprof_agent.export.answers import Failure, Reason, Transport
from fleetprof_agent.export.backlog import Backlog, Batch
from fleetprof_agent.export.credentials import Credentials, CredentialsError, read_credentials
from fleetprof_agent.export.settings import Destination
from fleetprof_agent.export.tally import Tally

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S, _BACKOFF_AT_STOP_S = 1.0, 30.0, 0.5
_LONGEST_ASKED_WAIT_S = 900.0
_FORGOTTEN_AFTER_S = 600.0
"""A loss is no longer news by then, even if there has been nothing more to send."""
_RETRYING_SHOWN_AFTER_S = 15.0
"""Or each restart of a receiver would have the operator rewrite every node's status twice."""
_BETWEEN_LOGS_S = 60.0
_MAX_DETAIL_LENGTH = 160
_TOO_SLOW = Failure(Reason.QUEUE_FULL, "profiles come faster than it takes them")

logger = logging.getLogger(__name__)


class Loss(NamedTuple):
    profiles: int
    """Since the trouble began."""
    failure: Failure
    at_s: float


class Sender:
    def __init__(self, destination: Destination, transport: Transport, meter: Meter) -> None:
        self.destination, self._transport, self._meter = destination, transport, meter
        self._news = threading.Condition()
        self._backlog = Backlog(destination.max_queue_bytes)
        self._losses: dict[str, Loss] = {}
        self._failing: Failure | None = None
        """Why the oldest batch is being tried again."""
        self._failing_since_s, self._backoff_s = math.inf, _FIRST_BACKOFF_S
        self._retry_at_s = self._allowed_at_s = self._accepted_at_s = -math.inf
        self._stop_at_s = math.inf
        self._accepted = self._given_up = self._sent_bytes = 0
        self._failures: Counter[str] = Counter()
        self._logged_at_s: dict[tuple[str, Reason], float] = {}
        name = f"export-{destination.name}"
        self._thread = threading.Thread(target=self._main, name=name, daemon=True)
        self._thread.start()

    def put(self, batch: Batch) -> None:
        with self._news:
            self._give_up_waiting(self._backlog.put(batch))
            self._news.notify()

    def give_up(self, uid: str, profiles: int, failure: Failure) -> None:
        with self._news:
            earlier = self._losses[uid].profiles if uid in self._losses else 0
            self._losses[uid] = Loss(earlier + profiles, failure, time.monotonic())
            self._given_up += profiles
            self._log(logging.ERROR, "export given up", failure)

    def track_only(self, uids: Collection[str]) -> None:
        with self._news:
            self._losses = {uid: loss for uid, loss in self._losses.items() if uid in uids}

    def loss_of(self, uid: str, shown_for_s: float) -> Loss | None:
        """A loss stands for `shown_for_s` at least, and until the destination works again."""
        with self._news:
            if (loss := self._losses.get(uid)) is None:
                return None
            age_s = time.monotonic() - loss.at_s
            is_idle = age_s > _FORGOTTEN_AFTER_S and uid not in self._backlog.waiting
            if age_s > shown_for_s and (self._accepted_at_s > loss.at_s or is_idle):
                del self._losses[uid]
            return self._losses.get(uid)

    def delay_of(self, uid: str) -> Failure | None:
        with self._news:
            has_lasted = time.monotonic() - self._failing_since_s >= _RETRYING_SHOWN_AFTER_S
            return self._failing if has_lasted and uid in self._backlog.waiting else None

    def tally(self) -> Tally:
        with self._news:
            counts = (self._accepted, self._given_up, self._sent_bytes, dict(self._failures))
            queue = (self._backlog.bytes, self._backlog.max_bytes)
            return Tally(self.destination.name, *counts, *queue)

    def stop_by(self, deadline_s: float) -> None:
        """Until then it hurries, though never past a wait that the receiver has asked for."""
        with self._news:
            self._stop_at_s, self._retry_at_s = deadline_s, -math.inf
            self._news.notify()

    def join(self) -> None:
        self._thread.join(max(self._stop_at_s - time.monotonic(), 0))
        with self._news:
            left = [*self._backlog.take_older_than(math.inf), self._backlog.sending]
            if profiles := sum(batch.profiles for batch in left if batch):
                self._given_up += profiles
                fields = {"destination": self.destination.name, "profiles": profiles}
                logger.error("stopped before all was exported", extra=fields)

    def _main(self) -> None:
        while batch := self._next():
            with self._meter.attending_to([batch.uid]):
                self._settle(batch, self._attempt(batch))
        self._transport.close()

    def _next(self) -> Batch | None:
        with self._news:
            while True:
                now_s, life_s = time.monotonic(), self.destination.retry_for_s
                self._give_up_waiting(self._backlog.take_older_than(now_s - life_s))
                batch, due_s = self._backlog.oldest, max(self._retry_at_s, self._allowed_at_s)
                if max(now_s, due_s if batch else math.inf) >= self._stop_at_s != math.inf:
                    return None
                if batch and now_s >= due_s:
                    self._backlog.begin(batch)
                    return batch
                self._news.wait(min(due_s, batch.made_s + life_s) - now_s if batch else None)

    def _attempt(self, batch: Batch) -> Failure | None:
        timeout_s = min(self.destination.timeout_s, self._stop_at_s - time.monotonic())
        credentials = Credentials()
        try:
            credentials = read_credentials(self.destination)
            failure = self._transport.send(batch.body, credentials, max(timeout_s, 0.01))
        except CredentialsError as error:
            failure = Failure(Reason.CREDENTIALS_UNREADABLE, str(error), may_retry=True)
        except Exception as error:  # This thread must outlive whatever a receiver provokes.
            self._transport.close()
            failure = Failure(Reason.AGENT_FAULT, type(error).__name__)
            trace = credentials.redact(traceback.format_exc())
            self._log(logging.ERROR, "could not send", failure._replace(detail=trace))
        return failure and failure._replace(detail=_brief(credentials.redact(failure.detail)))

    def _settle(self, batch: Batch, failure: Failure | None) -> None:
        with self._news:
            now_s = time.monotonic()
            self._backlog.end(keep=bool(failure and failure.may_retry))
            if failure and failure.rejected == 0:
                self._log(logging.WARNING, "a destination warns", failure)
                failure = None
            if failure:
                self._failures[failure.reason] += 1
            if failure and failure.may_retry:
                self._wait_after(failure, now_s)
                return
            self._failing, self._backoff_s = None, _FIRST_BACKOFF_S
            lost = min(failure.rejected or batch.profiles, batch.profiles) if failure else 0
            self._accepted += batch.profiles - lost
            if failure:
                self.give_up(batch.uid, lost, failure)
            else:
                self._accepted_at_s = now_s
                self._sent_bytes += len(batch.body)

    def _wait_after(self, failure: Failure, now_s: float) -> None:
        if self._failing is None:
            self._failing_since_s = now_s
        self._failing = failure
        self._log(logging.WARNING, "export will be retried", failure)
        # Jittered, or a fleet would come back to a restarted receiver all at once.
        backoff_s = self._backoff_s if self._stop_at_s == math.inf else _BACKOFF_AT_STOP_S
        self._retry_at_s = now_s + backoff_s * random.uniform(0.5, 1)
        self._allowed_at_s = now_s + min(failure.retry_after_s, _LONGEST_ASKED_WAIT_S)
        self._backoff_s = min(2 * self._backoff_s, _LONGEST_BACKOFF_S)

    def _give_up_waiting(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            self.give_up(batch.uid, batch.profiles, self._failing or _TOO_SLOW)

    def _log(self, level: int, message: str, failure: Failure) -> None:
        now_s = time.monotonic()
        if now_s - self._logged_at_s.get((message, failure.reason), -math.inf) >= _BETWEEN_LOGS_S:
            self._logged_at_s[message, failure.reason] = now_s
            fields = {"reason": failure.reason.value, "detail": failure.detail}
            logger.log(level, message, extra={"destination": self.destination.name, **fields})


def _brief(words: str) -> str:
    words = " ".join(words[: 4 * _MAX_DETAIL_LENGTH].split())
    words = "".join(mark if mark.isprintable() else "?" for mark in words)
    return words if len(words) <= _MAX_DETAIL_LENGTH else f"{words[: _MAX_DETAIL_LENGTH - 3]}..."
