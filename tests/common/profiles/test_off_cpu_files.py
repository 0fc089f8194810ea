import io
from dataclasses import replace

import pytest

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import decode, encode
from tests.support.profiles import MAIN, PRICE, START_NS, blocked, compact, interval, stack

ASLEEP = stack(PRICE, MAIN, state="sleeping")
QUEUED = stack(PRICE, MAIN, state="runnable")


def test_an_off_cpu_profile_reads_back_as_it_was_written():
    streamed = blocked(2, {ASLEEP: 30, QUEUED: 5})
    streamed.timeline = {
        ASLEEP: [(START_NS, 7, 10), (START_NS + 50, 8, 20)],
        QUEUED: [(START_NS + 10, 7, 5)],
    }
    intervals = [
        blocked(0, {ASLEEP: 7 * 10**12, QUEUED: 3}, one_in=4, short=5, thinned=45, filtered=9),
        blocked(1, {ASLEEP: 10**10}, recorded=0),
        streamed,
    ]
    profile = Profile("checkout", "worker-1", intervals)
    assert decode(io.BytesIO(encode(profile)), "file") == profile


def test_an_empty_profile_keeps_its_kind():
    empty = Profile("checkout", "worker-1", kind_if_empty=ProfileKind.OFF_CPU)
    assert decode(io.BytesIO(encode(empty)), "file").kind is ProfileKind.OFF_CPU


def test_kinds_are_neither_joined_nor_written_together():
    mixed = [blocked(0, {ASLEEP: 5}), replace(interval(1, {}), frequency_hz=0)]
    assert compact(mixed) == mixed
    with pytest.raises(ValueError, match="both on-CPU and off-CPU"):
        encode(Profile("checkout", "worker-1", mixed))


def test_intervals_are_joined_only_where_they_were_thinned_alike():
    parts = [blocked(0, {ASLEEP: 5}), blocked(1, {ASLEEP: 6}), blocked(2, {ASLEEP: 8}, one_in=2)]
    assert [(each.counts[ASLEEP], each.one_in) for each in compact(parts)] == [(11, 1), (8, 2)]
