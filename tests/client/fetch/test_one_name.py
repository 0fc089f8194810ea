"""Only some nodes, or some files, have a binary's symbols."""

import json

import pytest

from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import write_profile
from fleetprof.profiles.renaming import named_once
from fleetprof_client.fetch.merging import Merger
from tests.client.fetch.test_gathering import report
from tests.support.profiles import PRICE, START_NS, interval, streamed
from tests.support.replies import content_of, gathered, in_pod

STRIPPED = [PRICE._replace(name="shop+0x11f0", offset=at, size=0x80) for at in (0x11F4, 0x1240)]


def names_in(intervals):
    return {stack.frames[0].name for each in intervals for stack in each.counts}


def test_a_fetch_gives_all_nodes_the_name_that_one_had():
    other_build = STRIPPED[0]._replace(build_id="0b501e7e")
    frames = {"a": STRIPPED[0], "b": PRICE, "c": STRIPPED[1], "d": other_build}
    answers = {node: content_of(interval(0, {in_pod(node, at): 5})) for node, at in frames.items()}
    names = [names_in([each]) for each in gathered(answers).intervals]
    assert names == [{"price"}, {"price"}, {"price"}, {"shop+0x11f0"}]


def test_so_does_one_that_is_too_large_to_keep_its_offsets():
    merger = Merger(is_narrowed=False, max_bytes=3000)
    counts = {in_pod("a", PRICE._replace(offset=0x1200 + at)): 1 for at in range(50)}
    merger.add("a", Profile("p", "", [interval(0, counts)]))
    merger.add("b", Profile("p", "", [interval(0, {in_pod("b", STRIPPED[0]): 1})]))
    assert not merger.exact_offsets
    assert names_in(named_once(merger.intervals)) == {"price"}


@pytest.fixture
def files(tmp_path):
    paths = []
    for number, frames in enumerate((STRIPPED, [PRICE])):
        timeline = {in_pod("a", each): [(START_NS + each.offset, 7)] for each in frames}
        paths.append(str(tmp_path / f"{number}.pb.gz"))
        write_profile(Profile("p", "n", [streamed(number, timeline)]), paths[-1])
    return paths


def test_a_stripped_function_is_one_row(files):
    [row] = json.loads(report(files[0], "--json"))["functions"]
    assert (row["name"], row["self"]) == ("shop+0x11f0", 2)


@pytest.mark.parametrize("layout", ["top", "folded", "flamegraph", "svg", "speedscope"])
def test_every_view_of_several_files_has_one_name(files, layout):
    shown = report(*files, "--format", layout)
    assert "price" in shown and "shop+0x" not in shown


def test_a_function_that_has_only_gained_its_name_is_no_change(files):
    assert report(files[1], "--diff", files[0], "--format=folded") == "shop;price 1 1\n"
