"""Preparation that never runs out, on a simulated clock, through the real accounts and pace."""

import pytest

from fleetprof.profiles.ledger import Ledger
from fleetprof.verdict.figures import cpu_tax
from fleetprof_agent.accounting.account import measurement
from fleetprof_agent.accounting.debt import Debt
from fleetprof_agent.accounting.open_interval import SwapPeriod
from fleetprof_agent.budgets.preparation import PreparationPace
from tests.support.writers import InstantWriter, on_cpu, policy_intervals

CPUS, CEILING, JOB_S, TICK_NS = 2, 0.05, 0.05, 10_000
SAMPLING_TAX = 0.002


def simulate(budget, minutes, work_s=float("inf")):
    """The CPU seconds spent in each second, and the tax that each interval reports."""
    intervals = policy_intervals(InstantWriter(), debt=Debt(CEILING, CPUS))
    accounts = intervals.accounts
    accounts.debt.budget = budget
    pace = PreparationPace(CEILING, CPUS)
    pace.debts = {"u": accounts.debt}
    pace.follow(SAMPLING_TAX, 0, CPUS, 0)
    spent_s, taxes = [0.0] * (60 * minutes), []
    for step in range(round(60 * minutes / JOB_S)):
        now_s = step * JOB_S
        if work_s > JOB_S / 2 and pace.next_start(["u"]) <= now_s:
            pace.charge(JOB_S, now_s, ["u"])
            spent_s[int(now_s)] += JOB_S
            work_s -= JOB_S
        if step % 200 == 199:
            ticks = round(SAMPLING_TAX * CPUS * 1e10 / TICK_NS)
            reading = on_cpu(199, {0: Ledger(ticks, ticks)})
            intervals.enter(SwapPeriod(0, 10**10, CPUS, {}), *reading)
            intervals.close(now_s, whole=True)
            list(accounts.settle(TICK_NS))
            taxes.append(cpu_tax(measurement(accounts.window_total, TICK_NS)))
    return spent_s, taxes


@pytest.mark.parametrize("budget", [0.005, 0.01, 0.05, 1])
def test_endless_new_binaries_break_neither_the_ceiling_nor_the_budget(budget):
    spent_s, taxes = simulate(budget, minutes=10)
    worst_minute_s = max(sum(spent_s[at : at + 60]) for at in range(len(spent_s)))
    assert SAMPLING_TAX + worst_minute_s / 60 / CPUS <= CEILING
    assert max(taxes) <= budget
    assert sum(spent_s[300:]) / 300 / CPUS >= 0.4 * min(budget, CEILING)


@pytest.mark.parametrize("budget", [0.005, 0.01])
def test_by_the_third_minute_the_tax_is_what_is_being_spent(budget):
    spent_s, taxes = simulate(budget, minutes=3)
    assert taxes[-1] == pytest.approx(SAMPLING_TAX + sum(spent_s[120:]) / 60 / CPUS, rel=0.1)


def test_a_burst_at_the_start_is_done_at_once_and_all_of_it_is_charged_in_time():
    spent_s, taxes = simulate(0.005, minutes=120, work_s=4)
    assert sum(spent_s[:5]) == pytest.approx(4)
    assert max(taxes) <= 0.005
    charged_s = sum(tax - SAMPLING_TAX for tax in taxes) * 10 * CPUS
    assert charged_s == pytest.approx(4, rel=0.05)
