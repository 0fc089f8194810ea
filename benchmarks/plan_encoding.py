"""What a profile costs to write, in time and in bytes, on synthetic profiles of a known shape."""

import random
import string
import time
from collections import Counter

from fleetprof.profiles.labels import process_labels
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Frame, FrameKind, Interval, Profile, Stack
from fleetprof.profiles.pprof import encode
from fleetprof_client.planning.model import FUNCTIONS
from fleetprof_client.planning.trials import line

_STACKS, _SHALLOW, _DEEP, _TIMESTAMPS = 3000, 16, 64, 40
_CALLEES, _PROCESSES, _THREADS = 4, 20, 8
_START_NS, _INTERVAL_NS = 1_767_607_200 * 10**9, 10**10


def synthetic(stacks: int, frames: int, timestamps: int = 0) -> Profile:
    """Random walks in a call graph. Real stacks share more, and so compress better."""
    generator = random.Random(1)
    words = ["".join(generator.choices(string.ascii_lowercase, k=7)) for _ in range(300)]
    functions = [
        Frame("_".join(generator.choices(words, k=4)), FrameKind.NATIVE, "/bin/a", "ab" * 20, at)
        for at in generator.sample(range(1 << 24), FUNCTIONS)
    ]
    callees = {function: generator.sample(functions, _CALLEES) for function in functions}
    interval = Interval(_START_NS, _INTERVAL_NS, 19, Ledger(), Counter())
    while len(interval.counts) < stacks:
        path = [generator.choice(functions)]
        while len(path) < frames:
            path.append(generator.choice(callees[path[-1]]))
        pid = 4000 + _THREADS * generator.randrange(_PROCESSES)
        stack = Stack(tuple(reversed(path)), process_labels("server", pid))
        interval.counts[stack] = timestamps or generator.randint(1, 5)
        if timestamps:
            times_ns = sorted(
                generator.sample(range(_START_NS, _START_NS + _INTERVAL_NS), timestamps)
            )
            interval.timeline[stack] = [
                (at, pid + generator.randrange(_THREADS)) for at in times_ns
            ]
    interval.ledger = Ledger(interval.counts.total(), 0, interval.counts.total())
    return Profile("policy", "node", [interval])


def encoding_costs() -> dict[str, float]:
    shapes = (
        (_STACKS, _SHALLOW),
        (2 * _STACKS, _SHALLOW),
        (2 * _STACKS, _DEEP),
        (_STACKS, _SHALLOW, _TIMESTAMPS),
    )
    profiles = [synthetic(*shape) for shape in shapes]
    sizes = _apart(*(len(encode(profile)) for profile in profiles))
    times = _apart(*map(_least_ns, profiles))
    return {f"{part}_bytes": size for part, size in sizes.items()} | {
        f"write_{part}_ns": spent for part, spent in times.items()
    }


def _apart(few: float, many: float, deep: float, timed: float) -> dict[str, float]:
    """Each of the four profiles holds every function."""
    functions, _ = line((_STACKS, few), (2 * _STACKS, many))
    stack, frame = line(
        (_SHALLOW, (many - functions) / (2 * _STACKS)), (_DEEP, (deep - functions) / (2 * _STACKS))
    )
    timestamp = max(timed - few, 0) / (_STACKS * _TIMESTAMPS)
    return {
        "stack": stack,
        "frame": frame,
        "function": functions / FUNCTIONS,
        "timestamp": timestamp,
    }


def _least_ns(profile: Profile) -> int:
    times_ns = []
    for _ in range(7):
        started_ns = time.thread_time_ns()
        encode(profile)
        times_ns.append(time.thread_time_ns() - started_ns)
    return min(times_ns)
