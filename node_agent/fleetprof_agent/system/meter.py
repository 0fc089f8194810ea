"""Splits the CPU time of the agent and its children three ways, all of which are the node's tax.

Work that a policy caused is timed where it is done and charged to that policy. Work done once is
preparation. Whatever is left of the process's CPU clock is overhead, so no time can go uncounted.
No policy is charged the overhead: it grows with the policy's neighbours, and stays when it goes.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from fleetprof_agent.system.pacing import Pace


class AgentTime(NamedTuple):
    work_ns: int = 0
    """What follows the sampling rate."""
    fixed_ns: int = 0
    preparation_ns: int = 0

    def since(self, earlier: "AgentTime") -> "AgentTime":
        return AgentTime(*(max(now - then, 0) for now, then in zip(self, earlier, strict=True)))

    def plus(self, other: "AgentTime") -> "AgentTime":
        return AgentTime(*map(sum, zip(self, other, strict=True)))


class _Clock:
    """One thread's CPU time that has not been booked. Any thread may read it while that lives."""

    def __init__(self) -> None:
        self._id = time.pthread_getcpuclockid(threading.get_ident())
        self.booked_ns = self.collecting_since_ns = 0

    def unbooked_ns(self) -> int:
        return time.clock_gettime_ns(self._id) - self.booked_ns


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.clock = _Clock()


class Meter:
    """`symbol_time` gives the CPU time spent on symbol tables: in all, and in child processes."""

    def __init__(self, symbol_time: Callable[[], tuple[int, int]]) -> None:
        self._symbol_time = symbol_time
        self._lock = threading.RLock()
        self._thread = _PerThread()
        self._preparing_since: dict[_Clock, int] = {}
        """Work done once can span intervals, and must not pass for overhead until it ends."""
        self._policies: dict[str, AgentTime] = {}
        self._node = AgentTime(preparation_ns=time.process_time_ns())
        self._children_ns = 0

    def on_collection(self, phase: str, _details: object) -> None:
        """For `gc.callbacks`. A collection goes through every policy's objects, in whichever
        thread happens to set it off, so it is overhead."""
        clock = self._thread.clock
        if phase == "start":
            clock.collecting_since_ns = time.thread_time_ns()
        elif clock.collecting_since_ns:
            clock.booked_ns += time.thread_time_ns() - clock.collecting_since_ns

    def track_only(self, uids: Iterable[str]) -> None:
        with self._lock:
            self._policies = {uid: self._policies.get(uid, AgentTime()) for uid in uids}

    def charge(self, uids: Iterable[str], spent_ns: int) -> None:
        """Each of the policies pays in full, as it would alone. The node pays once."""
        self._book(uids, AgentTime(work_ns=spent_ns))

    def working_for(self, uids: Collection[str]) -> contextlib.AbstractContextManager[None]:
        return self._timing(uids, "work_ns")

    def attending_to(
        self, uids: Collection[str], among: int = 1
    ) -> contextlib.AbstractContextManager[None]:
        """For what these policies cause at any rate, such as closing their intervals.

        Where that work grows with the node's policies, `among` is their number, and each of these
        pays only one policy's part.
        """
        return self._timing(uids, "fixed_ns", among) if uids else contextlib.nullcontext()

    def preparing(self) -> contextlib.AbstractContextManager[None]:
        return self._timing((), "preparation_ns")

    @contextlib.contextmanager
    def preparing_for(self, uids: Collection[str], pace: Pace) -> Iterator[None]:
        """For preparation that these policies cause, and that counts against the pace."""
        started_s = time.thread_time()
        try:
            with self.preparing():
                yield
        finally:
            pace.charge(time.thread_time() - started_s, time.monotonic(), uids)

    def preparing_within(
        self, uids: Collection[str], pace: Pace
    ) -> contextlib.AbstractContextManager[None]:
        """For preparation that can't be put off. Past the pace it is work, which budgets hold."""
        if pace.next_start(uids) > time.monotonic():
            return self.working_for(uids)
        return self.preparing_for(uids, pace)

    def add_child_preparation(self, spent_ns: int) -> None:
        with self._lock:
            self._children_ns += spent_ns
            self._node = self._node.plus(AgentTime(preparation_ns=spent_ns))

    def add_child_work(self, uids: Iterable[str], spent_ns: int) -> None:
        with self._lock:
            self._children_ns += spent_ns
            self.charge(uids, spent_ns)
            self._thread.clock.booked_ns -= spent_ns  # It was none of this thread's time.

    def read(self, uid: str | None = None) -> AgentTime:
        """Running totals, for the node or for one policy, whose preparation is in its debt."""
        if uid is not None:
            return self._policies.get(uid, AgentTime())
        symbols_ns, workers_ns = self._symbol_time()
        with self._lock:
            symbols_ns += sum(c.unbooked_ns() - at for c, at in self._preparing_since.items())
            total_ns = time.process_time_ns() + self._children_ns + workers_ns
            unbooked_ns = total_ns - symbols_ns - sum(self._node)
            return self._node.plus(AgentTime(0, unbooked_ns, symbols_ns))

    @contextlib.contextmanager
    def _timing(self, uids: Collection[str], part: str, among: int = 1) -> Iterator[None]:
        """What is booked inside the block, by the same thread, is not booked again."""
        clock = self._thread.clock
        with self._lock:
            started_ns = clock.unbooked_ns()
            is_outermost = part == "preparation_ns" and clock not in self._preparing_since
            if is_outermost:
                self._preparing_since[clock] = started_ns
        try:
            yield
        finally:
            with self._lock:
                if is_outermost:
                    del self._preparing_since[clock]
                self._book(uids, AgentTime(**{part: clock.unbooked_ns() - started_ns}), among)

    def _book(self, uids: Iterable[str], spent: AgentTime, among: int = 1) -> None:
        part = AgentTime(*(ns // among for ns in spent))
        with self._lock:
            self._thread.clock.booked_ns += sum(spent)
            self._node = self._node.plus(spent)
            for uid in uids:
                if uid in self._policies:
                    self._policies[uid] = self._policies[uid].plus(part)
