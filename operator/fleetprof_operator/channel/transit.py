"""When a message was sent, by the operator's clock.

A report gives ages as of its sending, and a partition can hold it back for many seconds. The two
clocks can't be compared, but their difference on arrival is least for a message that did not wait.
So whatever another has more, it has waited.
"""

import math

_MEMORY_S = 60.0
"""Longer than a stream outlives a partition. Clocks drift, and a paused machine's stands still."""


class SendClock:
    """For one stream."""

    __slots__ = ("_earlier_s", "_least_s", "_since_s")

    def __init__(self) -> None:
        self._least_s = self._earlier_s = math.inf
        self._since_s = -math.inf

    def sent_at(self, sent_s: float, now_s: float) -> float:
        """`sent_s` is by the agent's clock, or zero where the message has none."""
        if not sent_s or not math.isfinite(sent_s):
            return now_s
        if now_s > self._since_s + _MEMORY_S:
            self._earlier_s, self._least_s, self._since_s = self._least_s, math.inf, now_s
        difference_s = now_s - sent_s
        self._least_s = min(self._least_s, difference_s)
        return now_s - min(difference_s - min(self._least_s, self._earlier_s), _MEMORY_S)
