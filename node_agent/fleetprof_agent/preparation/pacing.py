"""The node's cap on the CPU time spent preparing tables."""

from dataclasses import dataclass


@dataclass(slots=True)
class Pace:
    """A token bucket: `burst_s` of CPU time at once, and `share` of one core in the long run."""

    share: float = 0.05
    burst_s: float = 30.0
    _repaid_at: float = float("-inf")

    def charge(self, cpu_s: float, now: float) -> None:
        self._repaid_at = max(self._repaid_at, now) + cpu_s / self.share

    def next_start(self) -> float:
        """The time from which another job may start."""
        return self._repaid_at - self.burst_s / self.share
