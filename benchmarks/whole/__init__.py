"""Whether every stack is whole: the first, those of short-lived processes, and of hung threads.

`running` and `sleeping` hold the programs, `captures` profiles them, and `judge` finds which stacks
are whole from the binaries and the programs' known shapes. `keeping` measures what it costs.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence

from benchmarks.bench import Row
from benchmarks.solo import Ground
from benchmarks.whole import keeping, running, sleeping
from fleetprof.errors import FleetprofError

_SLEEPING: dict[str, Callable[[Ground], Iterator[Row]]] = {
    "deadlock": sleeping.deadlock,
    "beside": functools.partial(sleeping.deadlock, is_alone=False),
    "edit": sleeping.edit,
}
ROWS = (*running.CASES, *_SLEEPING, "keeping")


def run(names: Sequence[str] = ROWS, shows_faults: bool = False) -> Iterator[Row]:
    with Ground() as ground:
        for name in names:
            try:
                if name in running.CASES:
                    with _busy(ground):
                        yield from running.measure(running.CASES[name], ground, shows_faults)
                elif name in _SLEEPING:
                    with _busy(ground):
                        yield from _SLEEPING[name](ground)
                else:
                    yield from keeping.run(ground)
            except FleetprofError as error:
                yield Row(name, str(error), "runs", met=False)


@contextlib.contextmanager
def _busy(ground: Ground) -> Iterator[None]:
    spin = ["sh", "-c", "while :; do :; done"]
    with contextlib.ExitStack() as spinners:
        for cpu in os.sched_getaffinity(0):
            spinners.enter_context(ground.running(spin, "bystander", cpu))
        yield
