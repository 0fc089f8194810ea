"""A frame has one name in what the store answers, and in a report of its folder."""

import pytest

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.model import Frame, FrameKind, Stack
from fleetprof.profiles.pprof import read_profile
from fleetprof_agent.store import reading
from tests.support.cli import fleetprof
from tests.support.store import HOUR, VAULT, at

PRICE = Frame("price", FrameKind.NATIVE, "/app", "c0ffee", 0x1210)
EARLY = Frame("app+0x1210", FrameKind.NATIVE, "/app", "", 0x1210)
SECRET = PRICE._replace(name="secret", build_id="5ec2e7")


def of(frame, *pod):
    return Stack((frame,), at("", *pod).labels)


@pytest.fixture
def bench(bench):
    """Two containers have a file at one path. Their symbols come when both are idle."""
    bench.run(targets=("shop", "vault"))
    bench.sample({of(EARLY.tagged("r-1")): 5, of(EARLY.tagged("r-2"), VAULT): 3})
    idle = bench.interval({})
    idle.late_names = {("r-1", 0x1210): PRICE, ("r-2", 0x1210): SECRET}
    bench.store.add("p", idle)
    bench.sample({of(PRICE): 2})
    return bench


@pytest.mark.parametrize("how", ["as written", "compacted", "with little room"])
def test_an_answer_has_one_name_for_a_frame(bench, how, monkeypatch):
    if how == "compacted":
        bench.wait(HOUR)
        assert bench.merge() and len(bench.files()) == 1
    if how == "with little room":
        monkeypatch.setattr(reading, "_MAX_LATE_NAMES", 0)
        joined = reading.JoinedIntervals()
        for source in bench.store.sources("p", ProfileKind.ON_CPU):
            joined.add(*joined.read(source, 0, False).intervals)
        counts = [(s.frames[0].name, n) for s, n in joined.intervals[0].counts.items()]
        assert counts == [("price", 7), ("secret", 3)]
    assert bench.fetch(since_s=2 * HOUR).counts == {of(PRICE): 7, of(SECRET, VAULT): 3}
    assert bench.fetch(since_s=2 * HOUR, namespace="shop").counts == {of(PRICE): 7}


def test_a_span_that_ends_before_the_symbols_came_has_their_names(bench):
    answer = bench.fetch(since_s=30, to_age_s=21)
    assert answer.counts == {of(PRICE): 5, of(SECRET, VAULT): 3}


def test_a_report_of_the_folder_has_one_name_for_a_frame(bench, tmp_path):
    folded = fleetprof("report", "--format", "folded", bench.folder / "p").stdout
    assert folded == "app;price 7\napp;secret 3\n"
    fleetprof("report", *reversed(bench.files()), "-o", tmp_path / "all.pb.gz")
    stacks = {s for each in read_profile(tmp_path / "all.pb.gz").intervals for s in each.counts}
    assert stacks == {of(PRICE), of(SECRET, VAULT)}
