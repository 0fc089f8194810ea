"""A kind with two values, one of them a snapshot, needs only its descriptor."""

import io
import json
import zlib

import pytest

from fleetprof.profiles import pprof, pprof_pb2
from fleetprof.profiles.kinds import ProfileKind, ProfileType, Value
from fleetprof.profiles.model import Profile
from fleetprof.profiles.packed import writer
from fleetprof.profiles.packed.joining import Join
from fleetprof.profiles.packed.reader import PackedFile, decode_packed
from fleetprof_client.fetch.merging import Merger
from fleetprof_client.reporters import wording
from fleetprof_client.reporters.folded import folded_lines
from fleetprof_client.reporters.top import top_json
from fleetprof_client.reporters.totals import Totals
from tests.support.profiles import MAIN, PRICE, blocked, compact, stack

MEMORY = ProfileType(
    title="memory",
    values=(Value("inuse_space", "bytes", is_snapshot=True), Value("alloc_space", "bytes")),
    events="allocations",
    series_name="memory",
    json_key="memory",
    remedies={},
    why_none="nothing was allocated.",
    rate_fields=("one_in",),
)
KEPT, FREED = stack(PRICE, MAIN), stack(MAIN)
ALLOCATED = KEPT.labelled(value="alloc_space")
COUNTS = [{KEPT: 100, FREED: 7, ALLOCATED: 100}, {KEPT: 300, ALLOCATED: 200}]
JOINED = {KEPT: 300, ALLOCATED: 300}


@pytest.fixture(autouse=True)
def memory_in_place_of_off_cpu(monkeypatch):
    monkeypatch.setattr(ProfileKind.OFF_CPU, "type", MEMORY)


def profile(*numbers, node="worker-1"):
    return Profile("shop", node, [blocked(number, COUNTS[number]) for number in numbers])


def test_each_value_has_its_own_column_in_pprof():
    content = pprof.encode(profile(1))
    message = pprof_pb2.Profile.FromString(zlib.decompress(content, 31))
    types = [message.strings[each.type] for each in message.sample_types]
    assert types == [b"inuse_space", b"alloc_space"]
    assert [list(each.values) for each in message.samples] == [[300, 0], [0, 200]]
    assert pprof.decode(io.BytesIO(content), "it").intervals[0].counts == COUNTS[1]


def test_a_later_interval_replaces_a_snapshot_and_adds_to_the_other_value():
    [joined] = compact(profile(0, 1).intervals)
    assert joined.counts == JOINED


@pytest.mark.parametrize("files", [[(0,), (1,)], [(0, 1)]])
def test_so_it_does_when_stored_files_are_joined(files):
    join = Join()
    for numbers in files:
        join.add(PackedFile(writer.encode(profile(*numbers)), "it"))
    [joined] = decode_packed(join.content("worker-1"), "it").intervals
    assert joined.counts == JOINED


@pytest.mark.parametrize("max_bytes", [1 << 20, 2000])
def test_a_fetch_adds_up_the_latest_snapshot_of_each_node(max_bytes):
    merger, totals = Merger(is_narrowed=False, max_bytes=max_bytes), Totals()
    for node in ("a", "b"):
        merger.add(node, profile(0, 1, node=node))
    assert bool(merger.note) == (max_bytes == 2000)
    totals.add(Profile("shop", "", merger.intervals))
    assert list(folded_lines(totals)) == ["shop;main;price 600"]


@pytest.mark.parametrize("files", [[(0,), (1,)], [(1,), (0,)], [(0, 1)]])
def test_a_report_shows_the_latest_snapshot_in_the_values_unit(files):
    totals = Totals()
    for numbers in files:
        totals.add(profile(*numbers))
    assert list(folded_lines(totals)) == ["shop;main;price 300"]
    header = dict(wording.header(totals))
    assert header["Memory"].startswith("300 bytes")
    assert (header["Allocations"], header["Rate"]) == ("20 recorded", "every allocation")
    assert json.loads(top_json(totals, None))["memory"]["bytes"] == 300
