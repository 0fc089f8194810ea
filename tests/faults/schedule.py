"""Which faults happen when, from a seed."""

import random
from typing import NamedTuple

KINDS = (
    "kill_agent",
    "kill_operator",
    "kill_api_server",
    "partition",
    "stall_watches",
    "wrong_clock",
    "fill_disk",
    "fork_storm",
    "edit_storm",
)


class Fault(NamedTuple):
    at_s: float
    kind: str
    lasts_s: float
    """At least: a fault also lasts until it has had its effect."""
    seed: int
    """For its own choices, which then don't depend on how the threads take turns."""

    def __str__(self):
        return f"{self.at_s:5.1f} s: {self.kind} for {self.lasts_s:.1f} s"


def schedule(seed, laps):
    """Every kind once in each lap. Faults last about as long as they are apart, so many overlap."""
    chance, faults, at_s = random.Random(seed), [], 0.0
    for _ in range(laps):
        for kind in chance.sample(KINDS, len(KINDS)):
            at_s += chance.uniform(0.2, 5)
            faults.append(Fault(at_s, kind, chance.uniform(0.5, 6), chance.getrandbits(32)))
    return faults
