"""When to try a higher rate again.

A step down is taken at once, to a rate with headroom. A step up needs more headroom than that, for
several intervals on end. Where a step up is followed by a step down, the load comes and goes, and
the wait doubles until it outlasts the lulls.
"""

from dataclasses import dataclass

HEADROOM_DOWN = 0.85
"""A lower rate is chosen to use this share of the budget: the tax is known to within 15%."""
HEADROOM_UP = 0.80
FIRST_WAIT, LONGEST_WAIT = 4, 128
"""In intervals, of which one counts for no more than CHECK_EVERY_S."""
CHECK_EVERY_S = 10.0


@dataclass
class RaiseDelay:
    wait: int = FIRST_WAIT
    calm: float = 0
    """Intervals since the last step down, or the last look upward."""
    since_climb: float = float("inf")

    def stepped_down(self) -> None:
        if self.since_climb <= LONGEST_WAIT:
            self.wait = min(2 * self.wait, LONGEST_WAIT)
        self.calm, self.since_climb = 0, float("inf")

    def may_look_up(self, intervals: float) -> bool:
        """Call for time that has passed within the budget."""
        if self.since_climb <= LONGEST_WAIT < self.since_climb + intervals:
            self.wait = FIRST_WAIT
        self.calm += intervals
        self.since_climb += intervals
        if self.calm < self.wait:
            return False
        self.calm = 0
        return True

    def climbed(self) -> None:
        self.since_climb = 0
