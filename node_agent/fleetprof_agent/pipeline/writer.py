"""Names stacks and hands the result on, in a thread of its own, so that sampling never waits.

A piece waits a while for its symbols. Meanwhile those of other policies go ahead, so pieces are
written in order only within a policy.
"""

import functools
import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from fleetprof.profiles.model import Interval, Pod, Stack
from fleetprof.profiles.stored import Stored
from fleetprof_agent.collectors.plan import PolicyReading, Timeline
from fleetprof_agent.collectors.stacks import Addresses, RawStack
from fleetprof_agent.pipeline.quality import Judge, Quality
from fleetprof_agent.symbols.awaited import Pending
from fleetprof_agent.symbols.blocked import without_the_hook
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.recent import remember

MAX_WAITING_STACKS = 250_000
MAX_WAITING_PIECES = 1024
_SYMBOL_PATIENCE_S = 15.0

Sink = Callable[[str, Interval], Stored | None]
"""Takes a policy's name and one interval, and returns its file in the window. May raise OSError."""

logger = logging.getLogger(__name__)


@dataclass
class IntervalPart:
    """An interval of one policy's profile, before its stacks have names."""

    uid: str
    policy: str
    interval: Interval
    counts: Counter[RawStack] = field(default_factory=Counter)
    timeline: Timeline = field(default_factory=lambda: defaultdict(list))
    weight: int = 0
    """A measure of the memory that it holds: its stacks, or in Stream mode its samples."""
    exported: Counter[RawStack] = field(default_factory=Counter)
    exported_timeline: Timeline = field(default_factory=lambda: defaultdict(list))
    """The part of the counts and the timeline that is for the destinations."""
    refusals: list[OSError] = field(default_factory=list)
    """Why the sink did not take it. Added before it counts as written."""

    def add(self, reading: PolicyReading) -> None:
        self.counts.update(reading.counts)
        for stack, samples in reading.timeline.items():
            self.timeline[stack] += samples
        self.weight += reading.weight
        for stack in reading.exported:
            self.exported[stack] = self.exported.get(stack, 0) + reading.counts[stack]
            if reading.timeline:
                self.exported_timeline[stack] += reading.timeline[stack]


Export = Callable[[IntervalPart, Mapping[RawStack, Stack], Callable[[], Stored | None]], None]
"""Takes a piece, the names of its stacks, and the call of the sink, which it makes."""


@dataclass
class _Queued:
    piece: IntervalPart
    deadline_s: float
    written: Future[Quality] = field(default_factory=Future)
    fresh: dict[RawStack, Addresses] = field(default_factory=dict)
    """The stacks that have no names yet."""
    pending: Pending | None = None


class Writer:
    def __init__(
        self,
        symbolizer: Symbolizer,
        meter: Meter,
        sink: Sink,
        on_written: Callable[[], None],
        pod_of: Callable[[int], Pod | None] = lambda _cgroup_id: None,
        export: Export | None = None,
        targeted: Callable[[str, int], frozenset[Pod] | None] = lambda _uid, _since_ns: None,
    ) -> None:
        self._targeted = targeted
        self._on_written, self._pod_of, self._export = on_written, pod_of, export
        self._symbolizer, self._meter, self._sink = symbolizer, meter, sink
        self._lock, self._has_news = threading.Lock(), threading.Event()
        self._queues: dict[str, deque[_Queued]] = {}
        """By the policy's name, which a successor shares."""
        self._waiting_stacks = self._waiting_pieces = 0
        self._closing_by_s: float | None = None
        self.problems: tuple[Problem, ...] = ()
        """Of the whole node. They name no workload's file."""
        self.refusals: dict[str, Problem] = {}
        """By UID, for each policy whose last piece the sink refused."""
        self.unwritten = 0
        """Intervals that the sink refused."""
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        symbolizer.call_on_arrival(self._has_news.set)
        self._thread.start()

    @property
    def has_room(self) -> bool:
        return self._waiting_stacks < MAX_WAITING_STACKS and self.takes_empty_pieces

    @property
    def takes_empty_pieces(self) -> bool:
        """A piece with no stacks still carries the ledger that says they were lost."""
        return self._waiting_pieces < MAX_WAITING_PIECES

    def submit(self, piece: IntervalPart) -> Future[Quality]:
        queued = _Queued(piece, time.monotonic() + _SYMBOL_PATIENCE_S)
        queued.written.add_done_callback(lambda _: self._on_written())
        with self._lock:
            self._queues.setdefault(piece.policy, deque()).append(queued)
            self._waiting_pieces += 1
            self._waiting_stacks += piece.weight
        self._has_news.set()
        return queued.written

    def when_written(self, done: Future[None], policy: str | None = None) -> None:
        """Completes it after all that has been submitted under this name, or under any."""
        with self._lock:
            last = [own[-1].written for name, own in self._queues.items() if policy in (name, None)]

        def after_the_rest(_: object = None) -> None:
            if last:
                last.pop().add_done_callback(after_the_rest)
            else:
                done.set_result(None)

        after_the_rest()

    def close(self, patience_s: float) -> None:
        """Writes what is waiting, with the symbols that can be had in `patience_s`."""
        self._closing_by_s = time.monotonic() + patience_s
        self._has_news.set()
        self._thread.join()
        self._symbolizer.close()

    def _run(self) -> None:
        while self._closing_by_s is None or self._queues:
            with self._lock:
                firsts = [own[0] for own in self._queues.values()]
            if not [each for each in firsts if self._advance(each)]:
                due_s = min(map(self._deadline_of, firsts), default=None)
                self._has_news.wait(None if due_s is None else max(due_s - time.monotonic(), 0))
                self._has_news.clear()

    def _deadline_of(self, queued: _Queued) -> float:
        """The policy that holds most stops waiting well before others would find no room."""
        with self._lock:
            if _load(self._waiting_stacks, self._waiting_pieces) > 1 / 2:
                loads = {
                    name: _load(sum(each.piece.weight for each in own), len(own))
                    for name, own in self._queues.items()
                }
                if max(loads, key=loads.__getitem__) == queued.piece.policy:
                    return 0.0
        return queued.deadline_s if self._closing_by_s is None else self._closing_by_s

    def _advance(self, queued: _Queued) -> bool:
        """False if it has to wait."""
        piece, outcome = queued.piece, None
        try:
            with self._meter.working_for([piece.uid]):
                settled = self._has_symbols(queued)
                if not settled and time.monotonic() < self._deadline_of(queued):
                    return False
                outcome = self._write(piece, queued.fresh, settled)
        except Exception as error:
            queued.written.set_exception(error)
        with self._lock:
            self._queues[piece.policy].popleft()
            if not self._queues[piece.policy]:
                del self._queues[piece.policy]
            self._waiting_pieces -= 1
            self._waiting_stacks -= piece.weight
        if outcome is not None:
            queued.written.set_result(outcome)
        return True

    def _has_symbols(self, queued: _Queued) -> bool:
        if queued.pending is None:
            piece = queued.piece
            fresh = queued.fresh = {raw: raw.decode() for raw in piece.counts if raw.named is None}
            if not fresh:
                return True
            queued.pending = self._symbolizer.prepare(
                ((raw.image, each.kernel, each.user) for raw, each in fresh.items()), piece.uid
            )
            self._symbolizer.note_waiting(
                (raw.image, each.user, _samples(raw, piece.counts[raw]))
                for raw, each in fresh.items()
                if raw.image
            )
        return queued.pending.wait(0)

    def _write(
        self, piece: IntervalPart, fresh: Mapping[RawStack, Addresses], settled: bool
    ) -> Quality:
        quality, named = self._name(piece, fresh, settled)
        if piece.interval.ledger.dropped:
            piece.interval.at_risk = self._targeted(piece.uid, piece.interval.start_ns)
        store = functools.partial(self._sink, piece.policy, piece.interval)
        self.problems = tuple(Problem(*each) for each in self._symbolizer.problems())
        try:
            if self._export:
                self._export(piece, named, store)
            else:
                store()
        except OSError as error:
            self._note_refusal(piece, error)
        else:
            self.refusals.pop(piece.uid, None)
        return quality

    def _name(
        self, piece: IntervalPart, fresh: Mapping[RawStack, Addresses], settled: bool
    ) -> tuple[Quality, dict[RawStack, Stack]]:
        """Fills in the piece's interval. The names are returned only if it has some to export."""
        named: dict[RawStack, Stack] = {}
        pods = {each: self._pod_of(each) for each in {raw.cgroup_id for raw in piece.counts}}
        judge = Judge(self._symbolizer, piece.uid)
        counts, timeline = piece.interval.counts, piece.interval.timeline
        for raw, count in piece.counts.items():
            stack = raw.named
            if stack is None:
                each = fresh[raw]
                frames = self._symbolizer.name(
                    raw.image, each.kernel, each.user, each.truncated, each.reached_null
                )
                is_lasting = settled and self._symbolizer.is_lasting(raw.image, frames)
                if each.interpreted and raw.python:
                    is_lasting = is_lasting and raw.python.has_code_of(each.interpreted)
                    frames = raw.python.interleave(raw.image, frames, each.interpreted)
                if raw.state:
                    frames = without_the_hook(frames)
                stack = Stack(each.process, each.pid, frames, None, raw.state)
                raw.named = stack if is_lasting else None
            # More may be known of a pod by now than when the stack was first named.
            if (pod := pods[raw.cgroup_id]) and pod != stack.pod:
                stack = Stack(stack.process, stack.pid, stack.frames, pod, stack.state)
                raw.named = raw.named and stack
            if piece.exported:
                named[raw] = stack
            judge.add(raw, stack, _samples(raw, count))
            # Hashing a stack is dear, and most are new to the interval.
            known = len(counts)
            earlier = counts.setdefault(stack, count)
            if len(counts) == known:
                counts[stack] = earlier + count
            if piece.timeline:
                timeline.setdefault(stack, []).extend(piece.timeline[raw])
        return judge.quality, named

    def _note_refusal(self, piece: IntervalPart, error: OSError) -> None:
        self.unwritten += 1
        piece.refusals.append(error.with_traceback(None))  # Which would hold the piece.
        logger.error("could not write a profile", extra={"policy": piece.policy, "error": error})
        message = f"The last interval's profile is lost: {error.strerror}"
        remember(self.refusals, piece.uid, Problem("ProfileNotWritten", message))


def _samples(raw: RawStack, count: int) -> int:
    """Off-CPU, a count is nanoseconds, and a millisecond weighs as a sample."""
    return max(round(count / 1e6), 1) if raw.state else count


def _load(stacks: int, pieces: int) -> float:
    return max(stacks / MAX_WAITING_STACKS, pieces / MAX_WAITING_PIECES)
