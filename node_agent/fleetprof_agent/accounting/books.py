"""One policy's books on this node: the interval that is open, and the window of closed ones.

A closed interval is settled once its profile has been written, since the writing is part of what it
cost, and only the names show which stacks are complete. A slow writer is not waited for long:
what it does later goes to the next interval.

When the agent changes the settings itself, a new window starts, but the old one is reported until
the new has a whole interval. So a loss or a breach that caused the change is always seen.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Interval
from fleetprof.verdict.figures import cpu_tax
from fleetprof_agent.accounting.account import WINDOW_INTERVALS, Account, measurement, total
from fleetprof_agent.accounting.meter import Meter
from fleetprof_agent.accounting.missed import estimate_missed
from fleetprof_agent.export.quality import Quality
from fleetprof_agent.export.writer import Piece, Writer
from fleetprof_agent.sampling.plan import PolicyReading
from fleetprof_agent.sampling.timers import period_ns

_SETTLE_WITHIN_S = 0.8
_MAX_PIECE_WEIGHT = 50_000


@dataclass(frozen=True)
class Stretch:
    """The time between two swaps."""

    wall_start_ns: int
    duration_ns: int
    cpus: int
    busy_ns: Mapping[int, int]


class Settled(NamedTuple):
    interval: Account
    window: Account
    ended_s: float


class _Window:
    def __init__(self, edition: int) -> None:
        self.edition = edition
        self.intervals: deque[Account] = deque(maxlen=WINDOW_INTERVALS)


class _Closed(NamedTuple):
    account: Account
    ended_s: float
    window: _Window
    whole: bool


class Books:
    def __init__(self, uid: str, name: str, meter: Meter, writer: Writer) -> None:
        self._uid, self._name, self._meter, self._writer = uid, name, meter, writer
        self._agent_time = meter.read(uid)
        self._open = Account()
        self._busy_ns: Counter[int] = Counter()
        self._sampled_ns = 0
        self._piece: Piece | None = None
        self._piece_ledgers = Account()
        self._closed: deque[_Closed] = deque()
        self._writing: deque[Future[Quality]] = deque()
        self._window = _Window(0)
        self.lifetime = Account()
        self.at_last_rate = Account()
        """All since the last change of rate that has lasted for a whole interval."""
        self._at_newer_rate = Account()
        self.window_total: Account | None = None
        self.measured_at_s = 0.0
        self._cpu_tax: float | None = None
        """Of the window, while it is of the settings in force."""

    def enter(self, stretch: Stretch, reading: PolicyReading | None, frequency_hz: int) -> None:
        """`reading` is None where the policy had no timer."""
        account = self._open
        account.duration_ns += stretch.duration_ns
        account.capacity_ns += stretch.duration_ns * stretch.cpus
        if reading is None:
            self.write_piece()
            return
        ledger = sum(reading.ledgers.values(), Ledger())
        account.frequency_hz = frequency_hz
        account.interrupts += ledger.ticks
        account.filter_ns += reading.filter_ns
        account.sample_ns += reading.sample_ns
        account.filter_on_targets_ns += reading.filter_on_targets_ns
        account.target_ticks += ledger.ticks - ledger.filtered
        account.target_cpu_ns += (ledger.ticks - ledger.filtered) * period_ns(frequency_hz)
        self._sampled_ns += stretch.duration_ns
        self._busy_ns.update(stretch.busy_ns)

        if self._piece and self._piece.weight > _MAX_PIECE_WEIGHT:
            self.write_piece()
        if self._piece is None:
            interval = Interval(stretch.wall_start_ns, 0, frequency_hz, Ledger())
            self._piece = Piece(self._uid, self._name, interval)
        self._piece.interval.duration_ns += stretch.duration_ns
        self._piece_ledgers.add_ledgers(reading.ledgers)
        with self._meter.working_for([self._uid]):
            self._piece.add(reading)

    def write_piece(self) -> None:
        """Sends what has been counted to the writer, leaving the interval open."""
        piece, account = self._piece, self._piece_ledgers
        if piece is None:
            return
        self._piece, self._piece_ledgers = None, Account()
        if not self._writer.has_room:
            piece = Piece(piece.uid, piece.policy, piece.interval)
            account.ledgers = {cpu: _all_lost(ledger) for cpu, ledger in account.ledgers.items()}
        piece.interval.ledger, piece.interval.cpu_tax = account.ledger, self._cpu_tax
        self._open.add_ledgers(account.ledgers)
        if self._writer.takes_empty_pieces:
            self._writing.append(self._writer.submit(piece))

    def close_interval(self, now_s: float, whole: bool) -> None:
        if self._piece:
            so_far = total([self._open, self._piece_ledgers]).ledgers
            self._piece_ledgers.add_ledgers(
                estimate_missed(so_far, self._busy_ns, self._sampled_ns, self._open.frequency_hz)
            )
        self.write_piece()
        self._closed.append(_Closed(self._open, now_s, self._window, whole))
        self._open, self._busy_ns, self._sampled_ns = Account(), Counter(), 0

    def begin(self) -> None:
        """Call as the first interval opens. Overhead from before then is not its cost."""
        fixed_ns = self._meter.read(self._uid).fixed_ns
        self._agent_time = self._agent_time._replace(fixed_ns=fixed_ns)

    def start_new_window(self, forget_the_old: bool) -> None:
        self._window = _Window(self._window.edition + forget_the_old)
        self._cpu_tax = None
        if forget_the_old:
            self.window_total = None

    @property
    def settle_by_s(self) -> float | None:
        return self._closed[0].ended_s + _SETTLE_WITHIN_S if self._closed else None

    def settle(self, tick_cost_ns: int | None) -> Iterator[Settled]:
        """Yields the whole intervals of this generation that can be settled now."""
        while (settle_by_s := self.settle_by_s) is not None:
            if self._writing and not self._writing[-1].done() and time.monotonic() < settle_by_s:
                return
            account, ended_s, window, whole = self._closed.popleft()
            self._complete(account)
            account.interrupt_ns = account.interrupts * (tick_cost_ns or 0)
            self._add_to_totals(account, whole)
            if window.edition == self._window.edition and (whole or window.intervals):
                window.intervals.append(account)
                self.window_total, self.measured_at_s = total(window.intervals), ended_s
                if window is self._window:
                    self._cpu_tax = cpu_tax(measurement(self.window_total, tick_cost_ns))
                if whole:
                    yield Settled(account, self.window_total, ended_s)

    def _complete(self, account: Account) -> None:
        while self._writing and self._writing[0].done():
            account.quality = account.quality.plus(self._writing.popleft().result())
        agent_time = self._meter.read(self._uid)
        account.agent, self._agent_time = agent_time.since(self._agent_time), agent_time

    def _add_to_totals(self, account: Account, whole: bool) -> None:
        self.lifetime.add(account)
        if account.frequency_hz not in (0, self._at_newer_rate.frequency_hz):
            self._at_newer_rate = Account()
        self._at_newer_rate.add(account)
        if whole or not self.at_last_rate.frequency_hz:
            self.at_last_rate = self._at_newer_rate


def _all_lost(ledger: Ledger) -> Ledger:
    """The writer's queue is a buffer too."""
    return replace(ledger, recorded=0, buffer_full=ledger.buffer_full + ledger.recorded)
