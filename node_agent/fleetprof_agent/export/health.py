"""How one destination has answered lately: what is given up, and what is being tried again."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from fleetprof_agent.export.failures import Failure, Reason

_FORGOTTEN_AFTER_S = 600.0
"""A loss is no longer shown by then, even if there has been nothing more to send."""
_BETWEEN_LOGS_S = 60.0

logger = logging.getLogger(__name__)


class Loss(NamedTuple):
    profiles: int
    """Since the trouble began."""
    failure: Failure
    at_s: float


class Outage(NamedTuple):
    failure: Failure
    """The latest."""
    since_s: float


class Health:
    """Any thread may call, and none waits for the disk or the network."""

    def __init__(self, destination: str) -> None:
        self._destination, self._lock = destination, threading.Lock()
        self._losses: dict[str, Loss] = {}
        self._logged_at_s: dict[tuple[str, Reason], float] = {}
        self._accepted_at_s = -math.inf
        self.outage: Outage | None = None
        self.accepted = self.given_up = self.sent_bytes = 0
        self.accepted_policies: set[str] = set()
        self.failures: Counter[str] = Counter()

    def note_accepted(self, policy: str, sent_bytes: int) -> None:
        with self._lock:
            self.outage, self._accepted_at_s = None, time.monotonic()
            self.accepted += 1
            self.accepted_policies.add(policy)
            self.sent_bytes += sent_bytes

    def note_failure(self, failure: Failure, is_retried: bool) -> None:
        with self._lock:
            self.failures = self.failures + Counter([failure.reason.value])
            since_s = self.outage.since_s if self.outage else time.monotonic()
            self.outage = Outage(failure, since_s) if is_retried else None
        if is_retried:
            self.log(logging.WARNING, "export will be retried", failure)

    def give_up(self, policy: str, profiles: int, failure: Failure) -> None:
        with self._lock:
            earlier = self._losses[policy].profiles if policy in self._losses else 0
            self._losses[policy] = Loss(earlier + profiles, failure, time.monotonic())
            self.given_up += profiles
        self.log(logging.ERROR, "export given up", failure)

    def track_only(self, policies: Collection[str]) -> None:
        """A new loss is kept, since after a restart it can be found before the policy is known."""
        since_s = time.monotonic() - _FORGOTTEN_AFTER_S
        with self._lock:
            self.accepted_policies.intersection_update(policies)
            losses = self._losses.items()
            self._losses = {k: v for k, v in losses if k in policies or v.at_s > since_s}

    def loss_of(self, policy: str, shown_for_s: float, is_waiting: bool) -> Loss | None:
        """A loss stands for `shown_for_s` at least, and until the destination works again."""
        with self._lock:
            if (loss := self._losses.get(policy)) is None:
                return None
            age_s = time.monotonic() - loss.at_s
            is_idle = age_s > _FORGOTTEN_AFTER_S and not is_waiting
            if age_s > shown_for_s and (self._accepted_at_s > loss.at_s or is_idle):
                del self._losses[policy]
            return self._losses.get(policy)

    def log(self, level: int, message: str, failure: Failure) -> None:
        now_s = time.monotonic()
        if now_s - self._logged_at_s.get((message, failure.reason), -math.inf) >= _BETWEEN_LOGS_S:
            self._logged_at_s[message, failure.reason] = now_s
            fields = {"reason": failure.reason.value, "detail": failure.detail}
            logger.log(level, message, extra={"destination": self._destination, **fields})
