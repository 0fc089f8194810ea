"""One policy's accounts on this node: the interval that is open, and the window of closed ones.

A policy is charged what it would cost alone, so no other policy can put it over its budget.

A closed interval is settled once its profile has been written, since the writing is part of what it
cost, and only the names show which stacks are complete. A slow writer is not waited for long:
what it does later is added to the interval then, and never flags a later one.

When the agent changes the settings itself, a new window starts, but the old one is reported until
the new has a whole interval. So a loss or a breach that caused the change is always seen.

Budgets don't wait for an interval's end: a check takes what has been counted since the last. Those
stacks are not written yet, so the agent's work on them is foretold from what earlier ones took.
"""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from fleetprof.profiles.ledger import Ledger
from fleetprof.verdict.figures import cpu_tax
from fleetprof_agent.accounting.account import (
    WINDOW_INTERVALS,
    Account,
    measurement,
    peak_ratio,
    total,
)
from fleetprof_agent.accounting.debt import Debt
from fleetprof_agent.accounting.open_interval import OpenInterval
from fleetprof_agent.accounting.receipt import Receipt, Written
from fleetprof_agent.collectors.usage import Usage
from fleetprof_agent.system.meter import AgentTime, Meter

_SETTLE_WITHIN_S = 0.8
_LEAST_STACK_COST_NS = 20_000
"""Until it is measured. It errs low, so that no policy is restrained on a guess."""
_STACKS_TO_MEASURE_BY = 200
_DEAR_STACK_NS, _MOST_WARM_UP_NS = 100_000, 100_000_000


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


class _Writing(NamedTuple):
    account: Account
    receipt: Receipt
    written: Future[Written]


class PolicyAccounts:
    def __init__(self, uid: str, meter: Meter, debt: Debt | None = None) -> None:
        self.uid, self._meter = uid, meter
        self._agent_time = meter.read(uid)
        self._stack_cost_ns = _LEAST_STACK_COST_NS
        self._has_warmed_up = False
        self.debt = debt or Debt()
        self._closed: deque[_Closed] = deque()
        self._writing: deque[_Writing] = deque()
        self.open = OpenInterval()
        self.cpu_tax: float | None = None
        """Of the window, while that is of the settings in force."""
        self._window = _Window(0)
        self.lifetime = Account()
        self.at_last_rate = Account()
        """All since the last change of rate that has lasted for a whole interval."""
        self._at_newer_rate = Account()
        self.window_total: Account | None = None
        self.measured_at_s = 0.0

    def check(self) -> Account:
        """What was sampled since the last check, or the start of the interval."""
        return self._with_foretold_work(self.open.take_unchecked())

    def windows(self) -> tuple[Account, Account]:
        """Of the settings in force: the closed intervals, and those with the open one."""
        closed = total(self._window.intervals)
        return closed, total([closed, self._with_foretold_work(self.open.account)])

    def _with_foretold_work(self, account: Account) -> Account:
        return replace(account, agent=AgentTime(work_ns=account.stacks * self._stack_cost_ns))

    def enter_receipt(self, receipt: Receipt) -> None:
        """For a part of the open interval."""
        self.open.account.add_usage(receipt.kind, Usage(receipt.overflow))
        if receipt.written:
            self._writing.append(_Writing(self.open.account, receipt, receipt.written))

    def close_interval(self, now_s: float, whole: bool) -> None:
        self._closed.append(_Closed(self.open.account, now_s, self._window, whole))
        self.open = OpenInterval()

    def start_new_window(self, forget_the_old: bool) -> None:
        self._window = _Window(self._window.edition + forget_the_old)
        self.cpu_tax = None
        if forget_the_old:
            self.window_total = None

    @property
    def settle_by_s(self) -> float | None:
        return self._closed[0].ended_s + _SETTLE_WITHIN_S if self._closed else None

    def settle(self, tick_cost_ns: int | None) -> Iterator[Settled]:
        """Yields the whole intervals of this generation that can be settled now."""
        while (settle_by_s := self.settle_by_s) is not None:
            is_writing = self._writing and not self._writing[-1].written.done()
            if is_writing and time.monotonic() < settle_by_s:
                return
            account, ended_s, window, whole = self._closed.popleft()
            late_work = self._complete(account)
            with_it = total([*window.intervals, account][-WINDOW_INTERVALS:])
            paid_ns = self.debt.pay(account, with_it, tick_cost_ns or 0, ended_s)
            account.agent = account.agent._replace(preparation_ns=paid_ns)
            account.interrupt_ns = account.interrupts * (tick_cost_ns or 0)
            self._add_to_totals(replace(account, agent=account.agent.plus(late_work)), whole)
            if window.edition == self._window.edition and (whole or window.intervals):
                window.intervals.append(account)
                self.window_total, self.measured_at_s = total(window.intervals), ended_s
                self.window_total.peak_ratio = peak_ratio(window.intervals)
                if window is self._window:
                    self.cpu_tax = cpu_tax(measurement(self.window_total, tick_cost_ns))
                if whole:
                    yield Settled(account, self.window_total, ended_s)

    def _complete(self, account: Account) -> AgentTime:
        """Returns the work that went to intervals which were settled before they were written."""
        unsettled = {
            id(account),
            id(self.open.account),
            *(id(each.account) for each in self._closed),
        }
        late = []
        while self._writing and self._writing[0].written.done():
            part = self._writing.popleft()
            quality, is_stored = part.written.result()
            if part.receipt.is_judged:
                account.quality = account.quality.plus(quality)
            if not is_stored:
                self._count_unwritten(part, is_late=id(part.account) not in unsettled)
            if id(part.account) not in unsettled:
                late.append(part)
        agent_time = self._meter.read(self.uid)
        spent, self._agent_time = agent_time.since(self._agent_time), agent_time
        stacks = account.stacks + sum(each.receipt.weight for each in late)
        if stacks and not self._has_warmed_up:
            spent = self._without_warm_up(spent, stacks)
        stack_cost_ns = spent.work_ns // (stacks or 1)
        for part in late:
            work = AgentTime(part.receipt.weight * stack_cost_ns)
            part.account.agent = part.account.agent.plus(work)
        late_work = AgentTime((stacks - account.stacks) * stack_cost_ns)
        account.agent = spent.since(late_work)
        if stacks >= _STACKS_TO_MEASURE_BY:
            self._stack_cost_ns = stack_cost_ns
        return late_work

    def _count_unwritten(self, writing: _Writing, is_late: bool) -> None:
        """Counters can't fall, so in the lifetime those that were settled as recorded stay so."""
        lost = {cpu: each.recorded for cpu, each in writing.receipt.ledgers.items()}
        moved = {cpu: Ledger(recorded=-n, unwritten=n) for cpu, n in lost.items()}
        writing.account.add_usage(writing.receipt.kind, Usage(moved))
        if is_late:
            again = {cpu: Ledger(n, unwritten=n) for cpu, n in lost.items()}
            self.lifetime.add_usage(writing.receipt.kind, Usage(again))

    def _without_warm_up(self, spent: AgentTime, stacks: int) -> AgentTime:
        """What the first stacks take beyond any later ones, such as meeting their processes, is
        work done once."""
        warm_up_ns = min(max(spent.work_ns - stacks * _DEAR_STACK_NS, 0), _MOST_WARM_UP_NS)
        self.debt.add(warm_up_ns / 1e9)
        self._has_warmed_up = True
        return spent.since(AgentTime(warm_up_ns))

    def _add_to_totals(self, account: Account, whole: bool) -> None:
        self.lifetime.add(account)
        if account.settings and account.rates_hz != self._at_newer_rate.rates_hz:
            self._at_newer_rate = Account()
        self._at_newer_rate.add(account)
        if whole or not self.at_last_rate.settings:
            self.at_last_rate = self._at_newer_rate
