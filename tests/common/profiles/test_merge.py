import io
from collections import Counter
from copy import deepcopy
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import decode, encode
from fleetprof_client.reporters.totals import Totals
from tests.support.profiles import (
    MAIN,
    PRICE,
    START_NS,
    TEN_SECONDS_NS,
    compact,
    interval,
    stack,
    streamed,
)

ONE = {stack(MAIN): 1}


def test_neighbours_are_joined_and_the_input_is_untouched():
    given = [interval(0, ONE, filtered=5), interval(1, {stack(MAIN): 2, stack(PRICE): 4})]
    before = deepcopy(given)
    (joined,) = compact(given)
    assert (joined.start_ns, joined.duration_ns) == (START_NS, 2 * TEN_SECONDS_NS)
    assert joined.counts == {stack(MAIN): 3, stack(PRICE): 4}
    assert joined.ledger == Ledger(ticks=12, filtered=5, recorded=7)
    assert given == before


def test_a_change_of_rate_a_loss_or_a_gap_keeps_intervals_apart():
    given = [
        interval(0, ONE),
        interval(1, ONE, 97),
        interval(2, ONE, 97, missed=1),
        interval(3, ONE, 97),
        interval(5, ONE, 97),
        interval(5, ONE, 97),
    ]
    assert compact(given) == given


def test_lossy_neighbours_are_joined_and_stay_lossy():
    (joined,) = compact([interval(0, ONE, map_full=2), interval(1, ONE, missed=3)])
    assert (joined.ledger.map_full, joined.ledger.missed) == (2, 3)


def test_clock_jitter_is_no_gap_and_does_not_add_up():
    given = [replace(interval(n, ONE), duration_ns=TEN_SECONDS_NS - 50_000) for n in range(100)]
    assert len(compact(given)) == 1


def test_timestamps_are_joined_and_never_mixed_with_samples_that_have_none():
    first, second = {stack(MAIN): [(1, 7)]}, {stack(MAIN): [(2, 8)], stack(PRICE): [(3, 7)]}
    given = [interval(0, ONE), streamed(1, first), interval(2, {}), streamed(3, second)]
    before = deepcopy(given)
    plain, timed = compact(given)
    assert plain == given[0]
    assert timed.timeline == {stack(MAIN): [(1, 7), (2, 8)], stack(PRICE): [(3, 7)]}
    assert given == before


@st.composite
def histories(draw):
    """Each interval's samples carry its number as their PID, so that they can be traced."""
    history = []
    for number in range(draw(st.integers(0, 12))):
        moments = [(number * 10 + n, number) for n in range(draw(st.integers(0, 3)))]
        cause = draw(st.sampled_from([None, None, None, "map_full", "buffer_full", "missed"]))
        made = streamed(
            number,
            {stack(MAIN, pid=number): moments} if moments else {},
            draw(st.sampled_from([19, 19, 19, 97])),
            **({cause: draw(st.integers(1, 9))} if cause else {}),
        )
        history.append(made if draw(st.integers(0, 3)) else replace(made, timeline={}))
    return history


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(histories(), st.lists(st.integers(0, 12), min_size=1, max_size=4))
def test_a_loss_stays_marked_through_any_merges_and_files(history, cuts):
    merged = history
    for cut in [*cuts, 0]:
        files = [encode(Profile("p", "n", compact(part))) for part in (merged[:cut], merged[cut:])]
        merged = [each for file in files for each in decode(io.BytesIO(file), "f").intervals]
    totals = Totals(skip_lossy=True)
    totals.add(Profile("p", "n", merged))

    lossy = [each for each in history if each.ledger.dropped]
    sound = [each for each in history if not each.ledger.dropped]
    assert set(totals.weights()) == {key for each in sound for key in each.counts}
    assert totals.left_out.ledger == sum((each.ledger for each in lossy), Ledger())
    assert totals.left_out.duration_ns == len(lossy) * TEN_SECONDS_NS
    assert totals.kept.ledger == sum((each.ledger for each in sound), Ledger())
    assert _samples(merged) == _samples(history)


def _samples(intervals):
    return Counter(
        (key, count, each.frequency_hz, tuple(each.timeline.get(key, ())))
        for each in intervals
        for key, count in each.counts.items()
    )
