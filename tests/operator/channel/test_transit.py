import math

import pytest

from fleetprof_operator.channel.transit import SendClock


def test_reports_that_a_partition_held_back_are_dated_by_their_sending():
    transit = SendClock()
    assert transit.sent_at(5000, now_s=100) == 100
    assert [transit.sent_at(5000 + n, now_s=120) for n in (1, 11, 20)] == [101, 111, 120]


def test_a_partition_is_noticed_whenever_it_comes():
    for began_s in range(1, 200):
        transit = SendClock()
        for second in range(began_s):
            transit.sent_at(7 + second, now_s=second)
        assert transit.sent_at(7 + began_s, now_s=began_s + 25) == began_s


def test_a_clock_that_stood_still_is_forgiven_within_minutes():
    transit = SendClock()
    transit.sent_at(1, now_s=0)
    waits_s = [now_s - transit.sent_at(now_s - 19, now_s) for now_s in range(30, 180, 10)]
    assert (waits_s[0], waits_s[-1]) == (20, 0)


@pytest.mark.parametrize("sent_s", [0, math.nan, math.inf, -math.inf, -1e300, 1e300])
def test_no_time_or_a_senseless_one_never_dates_a_report_far_off(sent_s):
    transit = SendClock()
    transit.sent_at(50, now_s=1000)
    assert 941 <= transit.sent_at(sent_s, now_s=1001) <= 1001
