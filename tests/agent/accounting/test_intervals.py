"""Seeded histories of readings, edits and changes of rate: nothing is lost or counted twice."""

from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.accounting.open_interval import SwapPeriod
from fleetprof_agent.accounting.quality import Quality
from fleetprof_agent.accounting.receipt import Written
from fleetprof_agent.system.meter import Meter
from tests.support.writers import InstantWriter, on_cpu, policy_intervals

SECOND_NS = 1_000_000_000


OUTCOMES = st.tuples(*[st.integers(0, 500)] * 4).map(lambda each: Ledger(sum(each), *each))
STEPS = st.tuples(
    st.dictionaries(st.integers(0, 3), OUTCOMES, max_size=4),
    st.sampled_from(["read early", "end", "end", "end", "throttle", "edit"]),
    st.booleans(),
    st.integers(0, SECOND_NS),
)


@settings(derandomize=True, deadline=None)
@given(st.lists(STEPS, max_size=30))
def test_every_tick_is_in_the_accounts_and_in_one_profile_exactly_once(steps):
    writer, counted, rate_hz = InstantWriter(), Ledger(), 1000
    intervals = policy_intervals(writer)
    accounts, whole_since_edit = intervals.accounts, 0
    for ledgers, event, has_room, busy_ns in [*steps, ({}, "end", True, 0)]:
        writer.has_room = has_room
        recorded = sum(ledgers.values(), Ledger()).recorded
        reading = on_cpu(rate_hz, ledgers, counts={object(): recorded})
        intervals.enter(SwapPeriod(0, SECOND_NS, 4, dict.fromkeys(range(4), busy_ns)), *reading)
        counted = sum(ledgers.values(), counted)
        if event != "read early":
            intervals.close(0.0, whole=event == "end")
        if event in ("throttle", "edit"):
            accounts.start_new_window(forget_the_old=event == "edit")
            rate_hz -= 1
        whole_since_edit = 0 if event == "edit" else whole_since_edit + (event == "end")

        assert len(list(accounts.settle(5000))) == (event == "end")
        assert (accounts.window_total is not None) == (whole_since_edit > 0)
        if accounts.window_total:
            assert all(ledger.balanced for ledger in accounts.window_total.ledgers.values())

    life = accounts.lifetime.ledger
    assert all(ledger.balanced for ledger in accounts.lifetime.ledgers.values())
    assert (life.ticks - life.missed, life.filtered) == (counted.ticks, counted.filtered)
    assert life.recorded + life.buffer_full == counted.recorded + counted.buffer_full
    assert sum((part.interval.ledger for part in writer.parts), Ledger()) == life
    assert all(each.counts.total() == each.interval.ledger.recorded for each in writer.parts)


def test_the_window_is_the_last_six_intervals():
    intervals = policy_intervals(InstantWriter())
    accounts = intervals.accounts
    for ticks in range(1, 10):
        intervals.enter(SwapPeriod(0, SECOND_NS, 1, {}), *on_cpu(19, {0: Ledger(ticks, ticks)}))
        intervals.close(0.0, whole=True)
        list(accounts.settle(5000))
    assert accounts.window_total.ledger.ticks == 4 + 5 + 6 + 7 + 8 + 9


def test_work_that_the_writer_does_late_is_not_charged_to_the_settings_that_came_next():
    meter, writer, slow = Meter(lambda: (0, 0)), InstantWriter(), Future()
    meter.track_only(["u"])
    intervals = policy_intervals(writer, meter)
    accounts = intervals.accounts

    def interval(stacks):
        reading = on_cpu(19, {0: Ledger(stacks, 0, stacks)}, counts=dict.fromkeys(range(stacks), 1))
        intervals.enter(SwapPeriod(0, SECOND_NS, 1, {}), *reading)
        intervals.close(0.0, whole=True)
        list(accounts.settle(5000))

    writer.submit = lambda _: slow
    interval(stacks=990)
    del writer.submit
    accounts.start_new_window(forget_the_old=True)
    meter.charge(["u"], 10 * SECOND_NS)
    slow.set_result(Written(Quality()))
    interval(stacks=10)
    assert accounts.window_total.agent.work_ns == pytest.approx(0.1 * SECOND_NS, rel=0.01)
    assert accounts.lifetime.agent.work_ns == pytest.approx(10 * SECOND_NS, rel=0.01)


def test_a_flushed_interval_has_its_missed_ticks_so_far_and_none_is_counted_twice():
    writer = InstantWriter()
    intervals = policy_intervals(writer)
    for end in (intervals.flush, lambda: intervals.close(0.0, whole=True)):
        reading = on_cpu(1000, {0: Ledger(400, 0, 400)}, counts={object(): 400})
        intervals.enter(SwapPeriod(0, SECOND_NS, 1, {0: SECOND_NS}), *reading)
        end()
    assert [each.interval.ledger for each in writer.parts] == [Ledger(1000, 0, 400, missed=600)] * 2
