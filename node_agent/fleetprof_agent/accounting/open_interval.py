"""A policy's interval while it is being sampled: what was counted, and its pieces for the writer.

An interval is usually written as one piece for each kind of profile. It takes more where it grows
large, or where a query asks for what it has so far.
"""

from collections import Counter, deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Interval, ProfileKind
from fleetprof_agent.accounting.account import (
    Account,
    BlockAccount,
    total,
)
from fleetprof_agent.accounting.missed import estimate_missed
from fleetprof_agent.collectors.oncpu.timers import period_ns
from fleetprof_agent.collectors.plan import BlockSettings, PolicyReading
from fleetprof_agent.pipeline.quality import Quality
from fleetprof_agent.pipeline.writer import IntervalPart, Writer
from fleetprof_agent.system.meter import Meter

_MAX_PIECE_WEIGHT = 50_000


@dataclass(frozen=True)
class SwapPeriod:
    """The time between two swaps."""

    wall_start_ns: int
    duration_ns: int
    cpus: int
    busy_ns: Mapping[int, int]
    node_tax: float | None = None
    """Of the minute up to its end."""


class Submitted(NamedTuple):
    """A piece that the writer has been given."""

    written: Future[Quality]
    is_judged: bool
    weight: int
    account: Account
    ledgers: Mapping[int, Ledger]
    is_blocks: bool
    refusals: list[OSError]
    """The piece's own list. The piece itself would keep its stacks in memory."""


class OpenInterval:
    """Each piece that it gives to the writer is added to `submitted`."""

    def __init__(
        self, uid: str, name: str, meter: Meter, writer: Writer, submitted: deque[Submitted]
    ) -> None:
        self._uid, self._name, self._meter, self._writer = uid, name, meter, writer
        self._submitted = submitted
        self.account, self._unchecked = Account(), Account()
        self._busy_ns: Counter[int] = Counter()
        self._throttled_ns: Counter[int] = Counter()
        self._estimated: Counter[int] = Counter()
        """By CPU: the missed ticks that it has been given already."""
        self._sampled_ns = 0
        self._piece: IntervalPart | None = None
        self._piece_ledgers = Account()
        self._block_piece: IntervalPart | None = None
        self._piece_blocks = BlockAccount()
        self._node_tax: float | None = None
        self.cpu_tax: float | None = None
        """For its profile: that of the policy's window, while it is of the settings in force."""

    def enter(
        self,
        stretch: SwapPeriod,
        reading: PolicyReading | None,
        frequency_hz: int,
        blocks: BlockSettings | None = None,
    ) -> None:
        """`reading` is None where the policy was not in the kernel."""
        account = Account(stretch.duration_ns, stretch.duration_ns * stretch.cpus)
        self._node_tax = stretch.node_tax
        if reading is None:
            self.write_piece()
            self.account.add(account)
            self._unchecked = Account()
            return
        counted_blocks = BlockAccount()
        if blocks and reading.off_cpu:
            counted_blocks = self._enter_blocks(stretch, reading.off_cpu, blocks)
        if frequency_hz:
            self._enter_ticks(account, stretch, reading, frequency_hz)
        account.stacks = sum(each.weight for each in reading.of_each_kind)
        # Ledgers reach the open account through the writer's queue, which may drop samples.
        self.account.add(account)
        self._unchecked.add(replace(account, ledgers=reading.ledgers, blocks=counted_blocks))

    def take_unchecked(self) -> Account:
        account, self._unchecked = self._unchecked, Account()
        return account

    def so_far(self) -> Account:
        """With what the writer has not been given yet."""
        return total([self.account, replace(self._piece_ledgers, blocks=self._piece_blocks)])

    def _enter_blocks(
        self, stretch: SwapPeriod, reading: PolicyReading, settings: BlockSettings
    ) -> BlockAccount:
        if self._block_piece and self._block_piece.weight > _MAX_PIECE_WEIGHT:
            self.write_piece()
        if self._block_piece is None:
            interval = Interval(stretch.wall_start_ns, 0, 0, Ledger(), kind=ProfileKind.OFF_CPU)
            interval.min_block_ns, interval.one_in = settings.min_block_ns, settings.one_in
            self._block_piece = IntervalPart(self._uid, self._name, interval)
        self._block_piece.interval.duration_ns += stretch.duration_ns
        with self._meter.working_for([self._uid]):
            self._block_piece.add(reading)
            counted = BlockAccount(
                reading.ledgers,
                reading.filter_ns,
                reading.sample_ns,
                reading.filter_on_targets_ns,
                reading.ran_ns,
                sum(reading.counts.values()),
                settings.one_in,
            )
        self._piece_blocks = self._piece_blocks.plus(counted)
        return counted

    def _enter_ticks(
        self, account: Account, stretch: SwapPeriod, reading: PolicyReading, frequency_hz: int
    ) -> None:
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
        self._throttled_ns.update(reading.throttled_ns)

        if self._piece and self._piece.weight > _MAX_PIECE_WEIGHT:
            self.write_piece()
        if self._piece is None:
            interval = Interval(stretch.wall_start_ns, 0, frequency_hz, Ledger())
            self._piece = IntervalPart(self._uid, self._name, interval)
        self._piece.interval.duration_ns += stretch.duration_ns
        self._piece_ledgers.add_ledgers(reading.ledgers)
        with self._meter.working_for([self._uid]):
            self._piece.add(reading)

    def write_piece(self) -> None:
        """Sends what has been counted to the writer, leaving the interval open."""
        has_ticks = self._piece is not None
        if self._piece:
            ledgers = self._submit(self._piece, self._piece_ledgers.ledgers, is_judged=True)
            self.account.add_ledgers(ledgers)
        if self._block_piece:
            blocks = self._piece_blocks
            # The figures for quality are in samples, where there are any.
            ledgers = self._submit(self._block_piece, blocks.ledgers, is_judged=not has_ticks)
            self.account.blocks = self.account.blocks.plus(replace(blocks, ledgers=ledgers))
        self._piece, self._piece_ledgers = None, Account()
        self._block_piece, self._piece_blocks = None, BlockAccount()

    def _submit(
        self, piece: IntervalPart, ledgers: Mapping[int, Ledger], is_judged: bool
    ) -> Mapping[int, Ledger]:
        """Returns the ledgers as they are after that."""
        if not self._writer.has_room:
            ledgers = {cpu: _all_lost(ledger) for cpu, ledger in ledgers.items()}
            if any(piece.counts.values()) and not any(each.dropped for each in ledgers.values()):
                # It held only more of blocks that were recorded before.
                ledgers[0] = ledgers.get(0, Ledger()) + Ledger(1, buffer_full=1)
            piece = IntervalPart(piece.uid, piece.policy, piece.interval)
        piece.interval.ledger = sum(ledgers.values(), Ledger())
        piece.interval.cpu_tax, piece.interval.node_tax = self.cpu_tax, self._node_tax
        if self._writer.takes_empty_pieces:
            written = self._writer.submit(piece)
            refusals, is_blocks = piece.refusals, piece.interval.kind is ProfileKind.OFF_CPU
            counted = (self.account, ledgers, is_blocks, refusals)
            self._submitted.append(Submitted(written, is_judged, piece.weight, *counted))
        return ledgers

    def flush(self) -> None:
        """As `write_piece`, with the ticks that the interval is known to have missed so far."""
        if self._piece:
            negated = {cpu: Ledger(-n, missed=-n) for cpu, n in self._estimated.items()}
            so_far = total([self.account, self._piece_ledgers, Account(ledgers=negated)]).ledgers
            rate = (self._sampled_ns, self.account.frequency_hz)
            missed = estimate_missed(so_far, self._busy_ns, *rate, self._throttled_ns)
            more = Counter({cpu: each.missed for cpu, each in missed.items()}) - self._estimated
            self._piece_ledgers.add_ledgers({cpu: Ledger(n, missed=n) for cpu, n in more.items()})
            self._estimated += more
        self.write_piece()


def _all_lost(ledger: Ledger) -> Ledger:
    """The writer's queue is a buffer too."""
    return replace(ledger, recorded=0, buffer_full=ledger.buffer_full + ledger.recorded)
