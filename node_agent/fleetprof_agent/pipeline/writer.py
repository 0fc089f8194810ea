"""Names stacks and hands the result on, in a thread of its own, so that sampling never waits.

A part waits for the stacks that are unwound late, and then a while for its symbols. Meanwhile those
of other policies go ahead, so parts are written in order only within a policy. Whatever goes wrong
with one costs that part alone: it is counted as unwritten, and sampling goes on.
"""

import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from fleetprof.api.reasons import NoticeReason
from fleetprof.coverage.stored import Stored
from fleetprof.profiles.labels import Pod
from fleetprof.profiles.model import Interval
from fleetprof_agent.accounting.quality import Quality
from fleetprof_agent.accounting.receipt import Written
from fleetprof_agent.pipeline.export_labels import label_exported
from fleetprof_agent.pipeline.naming import Naming
from fleetprof_agent.pipeline.parts import IntervalPart
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.recent import remember
from fleetprof_agent.unwind.late.finisher import MAX_WAIT_S

MAX_WAITING_STACKS = 250_000
MAX_WAITING_PARTS = 1024
_STACK_WAIT_S, _SYMBOL_WAIT_S = MAX_WAIT_S, 15.0
_WAIT_WHEN_WANTED_S = 25.0
"""A query waits for 30 s."""

Sink = Callable[[str, Interval], Stored | None]
"""Takes a policy's name and one interval, and returns its file in the store. May raise OSError."""

logger = logging.getLogger(__name__)


class Export(Protocol):
    def label_of(self, pod: Pod | None, cgroup_id: int) -> str: ...

    def add(self, uid: str, policy: str, interval: Interval, sink: Sink) -> None:
        """It calls the sink itself, so that it knows which file holds what it sends."""


@dataclass
class _Queued:
    part: IntervalPart
    submitted_s: float = field(default_factory=time.monotonic)
    deadline_s: float = 0.0
    written: Future[Written] = field(default_factory=Future)
    naming: Naming | None = None
    wanted_by_s: float = math.inf
    has_waited: bool = False
    has_asked_for_symbols: bool = False


class Writer:
    def __init__(
        self,
        symbolizer: Symbolizer,
        meter: Meter,
        sink: Sink,
        on_written: Callable[[], None],
        pod_of: Callable[[int], Pod | None],
        export: Export | None,
        targeted: Callable[[str, int], frozenset[Pod] | None],
    ) -> None:
        self._targeted = targeted
        self._on_written, self._pod_of, self._export = on_written, pod_of, export
        self._symbolizer, self._meter, self._sink = symbolizer, meter, sink
        self._lock, self._has_work = threading.Lock(), threading.Event()
        self._queues: dict[str, deque[_Queued]] = {}
        """By the policy's name, which a successor shares."""
        self._waiting_stacks = self._waiting_parts = 0
        self._closing_by_s: float | None = None
        self.problems: tuple[Problem, ...] = ()
        """Of the whole node. They name no workload's file."""
        self.refusals: dict[str, Problem] = {}
        """By UID, for each policy whose last part the sink refused."""
        self.unwritten = 0
        """Intervals that the sink refused."""
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        symbolizer.scheduler.awaited.on_arrival = self._has_work.set
        self._thread.start()

    @property
    def has_room(self) -> bool:
        return self._waiting_stacks < MAX_WAITING_STACKS and self.takes_empty_parts

    @property
    def takes_empty_parts(self) -> bool:
        """A part with no stacks still carries the ledger that says they were lost."""
        return self._waiting_parts < MAX_WAITING_PARTS

    def submit(self, part: IntervalPart) -> Future[Written]:
        queued = _Queued(part)
        queued.written.add_done_callback(lambda _: self._on_written())
        with self._lock:
            self._queues.setdefault(part.policy, deque()).append(queued)
            self._waiting_parts += 1
            self._waiting_stacks += part.weight
        self._has_work.set()
        return queued.written

    def when_written(self, done: Future[None], policy: str | None = None) -> None:
        """Completes it after all that has been submitted under this name, or under any."""
        with self._lock:
            queues = [own for name, own in self._queues.items() if policy in (name, None)]
            last = [own[-1].written for own in queues]
            for each in itertools.chain(*queues):
                each.wanted_by_s = min(each.wanted_by_s, time.monotonic() + _WAIT_WHEN_WANTED_S)
        self._has_work.set()

        def after_the_rest(_: object = None) -> None:
            if last:
                last.pop().add_done_callback(after_the_rest)
            else:
                done.set_result(None)

        after_the_rest()

    def close(self, wait_s: float) -> None:
        """Writes what is waiting, with the symbols that can be had in `wait_s`."""
        self._closing_by_s = time.monotonic() + wait_s
        self._has_work.set()
        self._thread.join()
        self._symbolizer.close()

    def _run(self) -> None:
        while self._closing_by_s is None or self._queues:
            with self._lock:
                firsts = [own[0] for own in self._queues.values()]
            if not [each for each in firsts if self._advance(each)]:
                due_s = min(map(self._deadline_of, firsts), default=None)
                self._has_work.wait(None if due_s is None else max(due_s - time.monotonic(), 0))
                self._has_work.clear()

    def _deadline_of(self, queued: _Queued) -> float:
        """The policy that holds most stops waiting well before others would find no room."""
        with self._lock:
            if _load(self._waiting_stacks, self._waiting_parts) > 1 / 2:
                loads = {
                    name: _load(sum(each.part.weight for each in own), len(own))
                    for name, own in self._queues.items()
                }
                if max(loads, key=loads.__getitem__) == queued.part.policy:
                    return 0.0
        return self._closing_by_s or min(queued.deadline_s, queued.wanted_by_s)

    def _advance(self, queued: _Queued) -> bool:
        """False if it has to wait."""
        part = queued.part
        try:
            with self._meter.working_for([part.uid]):
                naming = queued.naming = queued.naming or Naming(self._symbolizer, part)
                if not self._is_ready(queued, naming):
                    return False
                outcome = self._write(part, naming)
        except Exception as error:
            logger.exception("could not write a profile", extra={"policy": part.policy})
            self._note_loss(part, f"the agent failed on it ({type(error).__name__}); see its log")
            outcome = Written(Quality(), is_stored=False)
        with self._lock:
            self._queues[part.policy].popleft()
            if not self._queues[part.policy]:
                del self._queues[part.policy]
            self._waiting_parts -= 1
            self._waiting_stacks -= part.weight
        queued.written.set_result(outcome)
        return True

    def _is_ready(self, queued: _Queued, naming: Naming) -> bool:
        if not queued.has_asked_for_symbols:
            if not naming.has_stacks():
                queued.deadline_s = queued.submitted_s + _STACK_WAIT_S
                if time.monotonic() < self._deadline_of(queued):
                    queued.has_waited = True
                    return False
            from_s = time.monotonic() if queued.has_waited else queued.submitted_s
            queued.deadline_s, queued.has_asked_for_symbols = from_s + _SYMBOL_WAIT_S, True
            queued.part.merge_late_stacks()
            naming.request_symbols()
        return naming.has_symbols() or time.monotonic() >= self._deadline_of(queued)

    def _write(self, part: IntervalPart, naming: Naming) -> Written:
        quality, named = naming.finish(self._pod_of)
        if part.interval.ledger.dropped:
            part.interval.at_risk = self._targeted(part.uid, part.interval.start_ns)
        self.problems = tuple(self._symbolizer.problems())
        try:
            if self._export:
                label_exported(part, named, self._export.label_of)
                self._export.add(part.uid, part.policy, part.interval, self._sink)
            else:
                self._sink(part.policy, part.interval)
        except OSError as error:
            logger.error("could not write a profile", extra={"policy": part.policy, "error": error})
            self._note_loss(part, str(error.strerror))
            return Written(quality, is_stored=False)
        self.refusals.pop(part.uid, None)
        return Written(quality)

    def _note_loss(self, part: IntervalPart, why: str) -> None:
        self.unwritten += 1
        message = f"The last interval's profile is lost: {why}"
        remember(self.refusals, part.uid, Problem(NoticeReason.PROFILE_NOT_WRITTEN, message))


def _load(stacks: int, parts: int) -> float:
    return max(stacks / MAX_WAITING_STACKS, parts / MAX_WAITING_PARTS)
