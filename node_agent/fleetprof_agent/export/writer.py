"""Names stacks and hands the result on, in a thread of its own, so that sampling never waits."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from fleetprof.profiles.model import Interval, Pod, Stack
from fleetprof_agent.accounting.meter import Meter
from fleetprof_agent.export.quality import Judge, Quality
from fleetprof_agent.problems import Problem
from fleetprof_agent.sampling.plan import PolicyReading, Timeline
from fleetprof_agent.sampling.stacks import RawStack
from fleetprof_agent.symbols.blocked import without_the_hook
from fleetprof_agent.symbols.symbolizer import Symbolizer

MAX_WAITING_STACKS = 250_000
MAX_WAITING_PIECES = 1024
_SYMBOL_PATIENCE_S = 15.0

Sink = Callable[[str, Interval], None]
"""Takes a policy's name and one interval of its profile. May raise OSError."""

logger = logging.getLogger(__name__)


@dataclass
class Piece:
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

    def add(self, reading: PolicyReading) -> None:
        self.counts.update(reading.counts)
        for stack, samples in reading.timeline.items():
            self.timeline[stack] += samples
        self.weight += reading.weight
        for stack in reading.exported:
            self.exported[stack] = self.exported.get(stack, 0) + reading.counts[stack]
            if reading.timeline:
                self.exported_timeline[stack] += reading.timeline[stack]


Export = Callable[[Piece, Mapping[RawStack, Stack]], None]
"""Takes a piece, and the names of its stacks."""


class Writer:
    def __init__(
        self,
        symbolizer: Symbolizer,
        meter: Meter,
        sink: Sink,
        on_written: Callable[[], None],
        pod_of: Callable[[int], Pod | None] = lambda _cgroup_id: None,
        export: Export | None = None,
    ) -> None:
        self._on_written, self._pod_of, self._export = on_written, pod_of, export
        self._symbolizer, self._meter, self._sink = symbolizer, meter, sink
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._lock = threading.Lock()
        self._waiting_stacks = self._waiting_pieces = 0
        self._patience_s = _SYMBOL_PATIENCE_S
        self.problems: tuple[Problem, ...] = ()
        self.unwritten = 0
        """Intervals that the sink refused."""

    @property
    def has_room(self) -> bool:
        return self._waiting_stacks < MAX_WAITING_STACKS and self.takes_empty_pieces

    @property
    def takes_empty_pieces(self) -> bool:
        """A piece with no stacks still carries the ledger that says they were lost."""
        return self._waiting_pieces < MAX_WAITING_PIECES

    def submit(self, piece: Piece) -> Future[Quality]:
        self._count_waiting(piece, 1)
        future = self._thread.submit(self._write, piece)
        future.add_done_callback(lambda _: self._on_written())
        return future

    def when_written(self, done: Future[None]) -> None:
        """Completes it after all that has been submitted."""
        self._thread.submit(done.set_result, None)

    def close(self, patience_s: float) -> None:
        """Writes what is waiting, with the symbols that can be had in `patience_s` each."""
        self._patience_s = patience_s
        self._thread.shutdown()
        self._symbolizer.close()

    def _count_waiting(self, piece: Piece, sign: int) -> None:
        with self._lock:
            self._waiting_pieces += sign
            self._waiting_stacks += sign * piece.weight

    def _write(self, piece: Piece) -> Quality:
        try:
            with self._meter.working_for([piece.uid]):
                quality, named = self._name(piece)
                if self._export:
                    self._export(piece, named)
                problems = [Problem(*each) for each in self._symbolizer.problems()]
                try:
                    self._sink(piece.policy, piece.interval)
                except OSError as error:
                    problems.append(self._not_written(piece, error))
                self.problems = tuple(problems)
                return quality
        finally:
            self._count_waiting(piece, -1)

    def _name(self, piece: Piece) -> tuple[Quality, dict[RawStack, Stack]]:
        """Fills in the piece's interval. The names are returned only if it has some to export."""
        named: dict[RawStack, Stack] = {}
        fresh = {raw: raw.decode() for raw in piece.counts if raw.named is None}
        # While others are waiting, one slow binary must not hold them all up in turn.
        patience_s = self._patience_s / self._waiting_pieces
        settled = not fresh or self._symbolizer.prepare(
            ((raw.image, each.kernel, each.user) for raw, each in fresh.items()), patience_s
        )
        pods = {each: self._pod_of(each) for each in {raw.cgroup_id for raw in piece.counts}}
        judge = Judge(self._symbolizer.perf_map_of)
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
            # Off-CPU, a count is nanoseconds, and a millisecond weighs as a sample.
            judge.add(raw, stack, max(round(count / 1e6), 1) if raw.state else count)
            # Hashing a stack is dear, and most are new to the interval.
            known = len(counts)
            earlier = counts.setdefault(stack, count)
            if len(counts) == known:
                counts[stack] = earlier + count
            if piece.timeline:
                timeline.setdefault(stack, []).extend(piece.timeline[raw])
        return judge.quality, named

    def _not_written(self, piece: Piece, error: OSError) -> Problem:
        self.unwritten += 1
        logger.error("could not write a profile", extra={"policy": piece.policy, "error": error})
        return Problem(
            "ProfileNotWritten",
            f"The last interval's profile is lost ({error}). Make room in the agent's --state-dir.",
        )
