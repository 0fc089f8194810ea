"""The throttle and the ceiling against simulated loads, with seeded noise."""

import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from fleetprof.api.policy import parse_spec
from fleetprof_agent.accounting.account import Account, total
from fleetprof_agent.budgets.ceiling import Ceiling, Demand, rates_within
from fleetprof_agent.budgets.enforcer import BudgetEnforcer
from fleetprof_agent.budgets.ladder import LADDER_HZ
from fleetprof_agent.budgets.throttle import Throttle
from fleetprof_agent.collectors.oncpu.settings import OnCpuSettings
from fleetprof_agent.collectors.usage import Load, Usage
from tests.support.sampling import ON_CPU

seeded = settings(derandomize=True, deadline=None)
RATES = st.integers(1, 10_000)
COSTS_PER_HZ = st.floats(1e-6, 1e-4)
BUDGETS = st.floats(0.002, 0.1)
FIXED = 0.0005


def simulate(asked_hz, budget, costs_per_hz):
    """The rate and the tax of each interval, given what a Hz costs in each."""
    throttle, history = Throttle(asked_hz, budget, max_slowdown=1.0), []
    for cost in costs_per_hz:
        rate_hz = throttle.cap.frequency_hz if throttle.cap else asked_hz
        tax = FIXED + rate_hz * cost
        history.append((rate_hz, tax))
        throttle.after_interval(Load(timer_per_hz=cost, fixed=FIXED), was_over=tax > budget)
    return history


def changes(history):
    return sum(a[0] != b[0] for a, b in itertools.pairwise(history))


def test_the_ladder_is_of_primes_in_small_steps():
    assert all(rate % divisor for rate in LADDER_HZ for divisor in range(2, rate))
    # No prime lies between 23 and 29.
    assert all(a < b <= 29 / 23 * a + 1e-9 for a, b in itertools.pairwise(LADDER_HZ) if a >= 17)


@seeded
@given(RATES, BUDGETS, COSTS_PER_HZ)
def test_a_steady_load_settles_in_one_step_between_half_the_budget_and_all(asked_hz, budget, cost):
    history = simulate(asked_hz, budget, [cost] * 300)
    rate_hz, tax = history[1]
    assert set(history[1:]) == {history[1]}
    if history[0][1] <= budget:
        assert rate_hz == asked_hz
    else:
        assert rate_hz in LADDER_HZ
        assert budget / 2 <= tax <= budget


@seeded
@given(BUDGETS, COSTS_PER_HZ, st.integers())
def test_a_noisy_load_does_not_make_it_hunt(budget, cost, seed):
    rng = random.Random(seed)
    history = simulate(9973, budget, [cost * rng.uniform(0.93, 1.07) for _ in range(1000)])
    assert changes(history) <= 2
    assert sum(tax > budget for _, tax in history) <= 1


@seeded
@given(st.integers(1, 60), st.integers(1, 60))
def test_a_load_that_comes_and_goes_is_chased_only_a_few_times(busy, quiet):
    costs = itertools.cycle([2e-5] * busy + [1e-7] * quiet)
    history = simulate(9973, 0.01, itertools.islice(costs, 3000))
    # One step down, then up and down again for each wait that is too short: 4, 8, 16 and 32.
    assert changes(history) <= 1 + 2 * 4


@seeded
@given(RATES, COSTS_PER_HZ)
def test_it_climbs_back_to_the_spec_when_the_load_is_gone(asked_hz, cost):
    history = simulate(asked_hz, 0.002, [cost] * 10 + [1e-8] * 10)
    assert history[-1][0] == asked_hz


def test_the_tighter_budget_is_named_and_so_is_one_that_no_rate_fits():
    throttle = Throttle(9973, max_tax=0.5, max_slowdown=0.01)
    throttle.after_interval(Load(1e-6, 0, FIXED, slowdown_per_hz=1e-5), was_over=True)
    assert (throttle.cap.cause, throttle.cap.frequency_hz) == ("TargetSlowdown", 757)

    throttle = Throttle(9973, max_tax=FIXED / 2, max_slowdown=1)
    for was_tried in (False, True):
        throttle.after_interval(Load(1e-6, 0, FIXED), was_over=True)
        assert (throttle.cap.frequency_hz, throttle.cap.no_rate_fits) == (2, was_tried)


def demand(rate_hz, priority=0, own=0.0):
    return Demand(rate_hz, priority, Load(timer_per_hz=1e-5, own_per_hz=own))


def test_the_lowest_priority_gives_way_first_however_cheap_it_is():
    rates = rates_within({"low": demand(997, -1), "high": demand(3001, 5)}, available=0.034)
    assert rates == {"low": 379, "high": 3001}


def test_among_equals_the_costliest_gives_way():
    rates = rates_within({"cheap": demand(997), "dear": demand(499, own=1e-4)}, available=0.04)
    assert rates == {"cheap": 997, "dear": 257}


def test_a_shared_timer_counts_once_and_moves_whole_at_its_highest_priority():
    demands = {"a": demand(2999, -9), "b": demand(2999, 9), "c": demand(1999)}
    assert rates_within(demands, available=0.05) == {"a": 2999, "b": 2999, "c": 1999}
    assert rates_within(demands, available=0.04) == {"a": 2999, "b": 2999, "c": 997}
    assert rates_within(demands, available=0.02) == {"a": 1949, "b": 1949, "c": 2}


@seeded
@given(st.lists(st.tuples(RATES, st.integers(-2, 2), st.floats(0, 5e-5)), max_size=8))
def test_the_ceiling_holds_after_one_review_stays_put_and_lets_go(policies):
    demands = {str(n): demand(*each) for n, each in enumerate(policies)}
    ceiling = Ceiling(0.05)
    ceiling.review(demands, FIXED, 1)
    caps = dict(ceiling.caps)
    rates = {uid: caps[uid].frequency_hz if uid in caps else demands[uid][0] for uid in demands}
    own = sum(rate * demands[uid].load.own_per_hz for uid, rate in rates.items())
    assert FIXED + own + 1e-5 * sum(set(rates.values())) <= 0.05 + 1e-12
    for _ in range(12):
        ceiling.review(demands, FIXED, 1)
        assert ceiling.caps == caps
    for _ in range(12):
        ceiling.review({uid: each._replace(load=Load()) for uid, each in demands.items()}, FIXED, 1)
    assert not ceiling.caps


def test_a_check_steps_down_when_dearer_ticks_have_put_the_reported_figure_over():
    budget = {"maxCPUTax": "1%", "action": "Throttle"}
    spec = parse_spec({"target": {"all": True}, "sampling": {"frequencyHz": 997}, "budget": budget})
    enforcer = BudgetEnforcer(spec, 1, None, None)
    closed = Account(10**10, 10**10, {ON_CPU: Usage(interrupts=9970)}, {ON_CPU: OnCpuSettings(997)})
    quiet = Account(10**10, 10**10, {ON_CPU: Usage(interrupts=100)}, {ON_CPU: OnCpuSettings(997)})
    enforcer.after_check(quiet, closed, total([closed, quiet]), 0, tick_cost_ns=10_000)
    assert enforcer.throttles[ON_CPU].cap is None
    enforcer.after_check(quiet, closed, total([closed, quiet]), 0, tick_cost_ns=11_000)
    assert enforcer.throttles[ON_CPU].cap.frequency_hz == 757
