"""Which pods each policy has had as targets. A dropped sample has no pod: it is one of theirs."""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from fleetprof.profiles.labels import Pod
from fleetprof_agent.targets.pods.record import PodRecord

_KEPT_S = 600.0
"""Twice the longest interval."""


@dataclass(slots=True)
class _Targets:
    now: dict[str, PodRecord] = field(default_factory=dict)
    """By UID."""
    left: deque[tuple[float, PodRecord]] = field(default_factory=deque)
    """With when each stopped being a target, oldest first."""
    unknown_until_s: float = float("-inf")
    ended_at_s: float | None = None


class Targeted:
    """`note` and `keep_only` are for the engine's thread, and `since` for any other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_policy: dict[str, _Targets] = {}

    def note(self, policy_uid: str, records: Iterable[PodRecord] | None) -> None:
        """None where it may be sampling any pod, or one that has not been identified."""
        pods, now_s = {each.uid: each for each in records or ()}, time.monotonic()
        with self._lock:
            own = self._by_policy.setdefault(policy_uid, _Targets())
            own.left.extend((now_s, own.now[uid]) for uid in own.now.keys() - pods.keys())
            while own.left and own.left[0][0] < now_s - _KEPT_S:
                own.left.popleft()
            own.now = pods
            own.unknown_until_s = (
                float("inf") if records is None else min(own.unknown_until_s, now_s)
            )
            own.ended_at_s = None

    def keep_only(self, policy_uids: Collection[str]) -> None:
        """The others stay until their last intervals have been written."""
        now_s = time.monotonic()
        with self._lock:
            for uid in self._by_policy.keys() - policy_uids:
                own = self._by_policy[uid]
                own.ended_at_s = own.ended_at_s or now_s
                if own.ended_at_s < now_s - _KEPT_S:
                    del self._by_policy[uid]

    def since(self, policy_uid: str, start_ns: int) -> frozenset[Pod] | None:
        """From a time by the wall clock until now. None if they are not known."""
        since_s = time.monotonic() - (time.time_ns() - start_ns) / 1e9
        with self._lock:
            own = self._by_policy.get(policy_uid)
            if own is None or own.unknown_until_s > since_s:
                return None
            left = (record for at_s, record in own.left if at_s >= since_s)
            return frozenset(each.describe("") for each in (*own.now.values(), *left))
