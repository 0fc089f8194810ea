"""Token buckets, for every limit on a rate: of requests, log lines, bytes or CPU seconds.

A bucket starts full, and reads no clock. `take` suits what can be refused. `borrow` suits what
must be waited for, or whose cost is known only afterwards.
"""

import math
from collections.abc import Hashable


class Bucket:
    def __init__(self, rate_per_s: float, burst: float) -> None:
        self._rate_per_s = rate_per_s
        self._burst = self._tokens = burst
        self._counted_s = -math.inf

    def has(self, now_s: float) -> bool:
        self._refill(now_s)
        return self._tokens >= 1

    def is_full(self, now_s: float) -> bool:
        """It is then as good as a new one, and need not be kept."""
        return now_s >= self.holds_at_s(self._burst)

    def holds_at_s(self, amount: float = 0.0) -> float:
        """The time from which it holds this much, which may be in the past."""
        return self._counted_s + (amount - self._tokens) / self._rate_per_s

    def take(self, now_s: float) -> bool:
        """Take one if there is one."""
        if found := self.has(now_s):
            self._tokens -= 1
        return found

    def borrow(self, amount: float, now_s: float) -> float:
        """Take this much whatever is left, and return the seconds until the debt is paid."""
        self._refill(now_s)
        self._tokens -= amount
        return max(0.0, -self._tokens / self._rate_per_s)

    def _refill(self, now_s: float) -> None:
        self._tokens = min(self._burst, self._tokens + (now_s - self._counted_s) * self._rate_per_s)
        self._counted_s = now_s


class Buckets:
    """A bucket for each key. Others choose the keys, so the least recently used is forgotten."""

    def __init__(self, rate_per_s: float, burst: float, max_keys: int = 256) -> None:
        self._rate_per_s, self._burst, self._max_keys = rate_per_s, burst, max_keys
        self._buckets: dict[Hashable, Bucket] = {}

    def __getitem__(self, key: Hashable) -> Bucket:
        bucket = self._buckets.pop(key, None) or Bucket(self._rate_per_s, self._burst)
        if len(self._buckets) >= self._max_keys:
            del self._buckets[next(iter(self._buckets))]
        self._buckets[key] = bucket
        return bucket
