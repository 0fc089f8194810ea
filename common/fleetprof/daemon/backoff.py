"""How long to wait after a failure: twice as long each time, up to a limit. It reads no clock.

With jitter each wait is cut by up to half at random, or a fleet would come back to a restarted
server all at once.
"""

import math
import random


class Backoff:
    def __init__(self, first_s: float, longest_s: float, *, jitter: bool = True) -> None:
        self._first_s, self._longest_s, self._jitter = first_s, longest_s, jitter
        self.reset()

    def reset(self) -> None:
        self.failures = 0
        self.next_s = self._first_s
        """The wait that the next failure brings, before jitter."""
        self.until_s = -math.inf
        """When the last wait ends."""

    def fail(self, now_s: float = 0.0) -> float:
        """Returns the seconds to wait. A caller that sleeps for them need not give the time."""
        wait_s = self.next_s * (random.uniform(0.5, 1.0) if self._jitter else 1.0)
        self.failures += 1
        self.next_s, self.until_s = min(2 * self.next_s, self._longest_s), now_s + wait_s
        return wait_s

    def is_waiting(self, now_s: float) -> bool:
        return now_s < self.until_s
