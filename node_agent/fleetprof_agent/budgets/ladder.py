"""The rates that the agent throttles to.

They are primes, so as not to beat with periodic work, and about 15% apart. Policies that are
throttled to the same rung share its timer.
"""

from bisect import bisect_right

from fleetprof_agent.collectors.usage import FULL_RATE_HZ

LADDER_HZ = (
    *(2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 43, 47, 53, 61, 71, 83, 97, 109, 127, 149, 167),
    *(193, 223, 257, 293, 331, 379, 433, 499, 571, 659, 757, 877, 997, 1151, 1301, 1493, 1709),
    *(1949, 2237, 2557, 2917, 3329, 3821, 4373, 4999, 5741, 6599, 7573, 8693, FULL_RATE_HZ),
)
LOWEST_HZ = LADDER_HZ[0]


def rung_at_most(limit_hz: float) -> int:
    """The lowest rung, where even that is above the limit."""
    return LADDER_HZ[max(bisect_right(LADDER_HZ, limit_hz) - 1, 0)]
