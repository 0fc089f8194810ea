"""The thread that works on kept stacks, a short step at a time.

That is work done once, like building the tables that they wait for, so it is charged as
preparation. But it can't be put off, so past the pace of that it is the policies' ordinary work,
which their budgets hold down. The stacks of sleeping threads are the exception: no rate makes them
fewer.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.pacing import Pace

Step = Callable[[], None]


class Payers(NamedTuple):
    uids: tuple[str, ...]
    follows_rate: bool


class Steps:
    """For any thread. A step must not raise. `after_some` is called after each batch."""

    def __init__(self, meter: Meter, pace: Pace, after_some: Callable[[], None]) -> None:
        self._meter, self._pace, self._after_some = meter, pace, after_some
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="late")
        self._lock = threading.Lock()
        self._batches: dict[Future[Any] | None, defaultdict[Payers, list[Step]]] = {}

    def add(self, step: Step, payers: Payers, after: Future[Any] | None = None) -> None:
        with self._lock:
            is_first = after not in self._batches
            self._batches.setdefault(after, defaultdict(list))[payers].append(step)
        if is_first and after:
            after.add_done_callback(self._start)
        elif is_first:
            self._start(None)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._batches.clear()

    def _start(self, after: Future[Any] | None) -> None:
        with contextlib.suppress(RuntimeError):  # It has been closed.
            self._thread.submit(self._run, after)

    def _run(self, after: Future[Any] | None) -> None:
        with self._lock:
            batch = self._batches.pop(after)
        for payers, steps in batch.items():
            with self._charging(payers):
                for step in steps:
                    step()
        self._after_some()

    def _charging(self, payers: Payers) -> contextlib.AbstractContextManager[None]:
        if payers.follows_rate:
            return self._meter.preparing_within(payers.uids, self._pace)
        return self._meter.preparing_for(payers.uids, self._pace)
