"""A cap on the CPU time of work that comes in jobs."""

from collections.abc import Collection

from fleetprof.daemon.bucket import Bucket


class Pace:
    """`burst_s` of CPU time at once, and `share` of one core in the long run.

    `policies` are the UIDs of those that a job is for. Here they all share the one bucket.
    """

    def __init__(self, share: float = 0.05, burst_s: float = 30.0) -> None:
        self.share, self.burst_s, self._bucket = share, burst_s, Bucket(share, burst_s)

    def charge(self, cpu_s: float, now: float, policies: Collection[str] = ()) -> None:
        self._bucket.borrow(cpu_s, now)

    def next_start(self, policies: Collection[str] = (), reserve_s: float = 0.0) -> float:
        """The time from which more may be done, with `reserve_s` left for others."""
        return self._bucket.holds_at_s(self.burst_s - self.usable_s(reserve_s))

    def usable_s(self, reserve_s: float) -> float:
        return self.burst_s - min(reserve_s, self.burst_s / 2)
