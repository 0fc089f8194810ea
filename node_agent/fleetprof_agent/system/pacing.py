"""A cap on the CPU time of work that comes in jobs."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(slots=True)
class Pace:
    """A token bucket: `burst_s` of CPU time at once, and `share` of one core in the long run.

    `policies` are the UIDs of those that a job is for. Here they all share the one bucket.
    """

    share: float = 0.05
    burst_s: float = 30.0
    _repaid_at: float = float("-inf")

    def charge(self, cpu_s: float, now: float, policies: Collection[str] = ()) -> None:
        self._repaid_at = max(self._repaid_at, now) + cpu_s / self.share

    def next_start(self, policies: Collection[str] = (), reserve_s: float = 0.0) -> float:
        """The time from which more may be done, with `reserve_s` left for others."""
        return self._repaid_at - self.usable_s(reserve_s) / self.share

    def usable_s(self, reserve_s: float) -> float:
        return self.burst_s - min(reserve_s, self.burst_s / 2)
