"""A token bucket. It reads no clock."""


class Bucket:
    def __init__(self, rate_per_s: float, burst: float, now_s: float) -> None:
        self._rate_per_s = rate_per_s
        self._burst = self._tokens = burst
        self._counted_s = now_s

    def has(self, now_s: float) -> bool:
        self._refill(now_s)
        return self._tokens >= 1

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
