"""The format of the agent's store."""

import io
import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings

from benchmarks.varied_stacks import Node
from fleetprof.errors import BadInputError
from fleetprof.profiles import pprof
from fleetprof.profiles.header import NewerVersionError
from fleetprof.profiles.model import Frame, Profile
from fleetprof.profiles.packed import joining, rows, sections
from fleetprof.profiles.packed.reader import PackedFile, decode_packed
from fleetprof.profiles.packed.writer import encode
from fleetprof.profiles.resampling import Resampler
from fleetprof_client.formats.foreign import decode_any
from tests.support.profiles import (
    MAIN,
    PRICE,
    START_NS,
    blocked,
    checkout,
    compact,
    interval,
    stack,
)
from tests.support.random_profiles import profiles
from tests.support.stored_formats import PACKED_1, with_every_field

QUICK = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def read(content, **options):
    return decode_packed(content, "the.file", **options)


def joined(*parts):
    join = joining.Join()
    for each in parts:
        join.add(PackedFile(encode(Profile("p", "n", [each])), "part"))
    return join.content("n")


@pytest.fixture(scope="module")
def busy():
    """Five minutes of two cores."""
    node = Node(2)
    return [interval(number, node.sample(380)) for number in range(30)]


@QUICK
@given(profiles)
def test_a_profile_reads_back_equal(profile):
    assert read(encode(profile)) == profile


@QUICK
@given(profiles.filter(lambda each: each.intervals))
def test_a_join_holds_every_stack_of_its_parts(profile):
    parts = [replace(each, timeline={}) for each in profile.intervals]
    assert read(joined(*parts, *parts)).intervals == compact(parts * 2)


def test_a_version_1_file_still_opens():
    assert read(PACKED_1.read_bytes()) == with_every_field()


def test_blocks_keep_their_timestamps():
    asleep, waiting = stack(PRICE, state="sleeping"), stack(MAIN, state="runnable")
    off_cpu = blocked(0, {asleep: 1 << 50, waiting: 30})
    off_cpu.timeline = {asleep: [(START_NS, 7, 1 << 50)], waiting: [(5, 8, 10), (6, 8, 20)]}
    profile = Profile("p", "n", [off_cpu])
    assert decode_any(io.BytesIO(encode(profile)), "stdin") == profile


def test_frames_are_numbered_through_the_surrogates_and_rows_across_blocks(monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_FRAMES", 5000)
    frames = [Frame("f", offset=offset) for offset in range(0xE100)]
    whole = interval(0, {stack(*frames[at : at + 512], MAIN): 1 for at in range(0, 0xE100, 512)})
    assert read(joined(whole)).intervals == [whole]


def test_merged_stacks_take_under_half_of_what_pprof_takes(busy):
    content = joined(*busy)
    assert read(content).intervals == compact(busy)
    assert 2 * len(content) < len(pprof.encode(Profile("p", "n", compact(busy))))


def test_depth_that_stacks_share_costs_next_to_nothing(busy):
    middleware = tuple(Frame(f"filter{number}") for number in range(400))
    [shallow] = compact(busy[:8])
    deep = shallow.rewritten(lambda each: each.with_frames(each.frames + middleware))
    assert len(joined(deep)) < 1.03 * len(joined(shallow))


@pytest.mark.parametrize("has_summary", [False, True])
def test_stacks_past_the_memory_allowed_are_a_fair_sample(busy, monkeypatch, has_summary):
    if has_summary:
        monkeypatch.setattr(joining, "SUMMARY_FROM_ROWS", 0)
        monkeypatch.setattr(joining, "_SUMMARY_RATIO", 4)
    content, [truth] = joined(*busy), compact(busy)
    thinned = read(content, max_bytes=2 << 20)
    [sample] = thinned.intervals

    def by(key, counts):
        sums = Counter()
        for each, count in counts.items():
            sums.update(dict.fromkeys(key(each), count))
        return sums

    assert len(sample.counts) < len(truth.counts) / 5 and sample.counts.keys() < truth.counts.keys()
    assert "random sample" in thinned.coverage.notes[0] and sample.ledger == truth.ledger
    assert by(lambda each: [each.pod], sample.counts) == by(lambda each: [each.pod], truth.counts)
    ours, true = (by(lambda s: {f.name for f in s.frames}, each.counts) for each in (sample, truth))
    assert max(abs(ours[name] - true[name]) for name in true) < 0.015 * truth.counts.total()
    assert read(content).intervals == [truth]


def test_a_rare_stack_is_drawn_as_often_as_its_share():
    counts, drawn = [1, 2, 50, 3, 1, 4], Counter()
    for seed in range(2000):
        resampler = Resampler(seed)
        resampler.step = 6
        drawn.update(resampler.pick([0, 0, 0, 1, 0, 0], counts))
    assert [drawn[at] / 2000 for at in range(6)] == pytest.approx(counts, abs=0.15)


def test_only_the_wanted_owners_stacks_are_decoded():
    ours, theirs = (stack(PRICE, MAIN).labelled(namespace=name) for name in ("ours", "theirs"))
    file = PackedFile(encode(Profile("p", "n", [interval(0, {ours: 2, theirs: 3})])), "the.file")
    [found] = file.read(True, 1 << 20, Resampler(), lambda s, _: s.pod == ours.pod).intervals
    assert found.counts == {ours: 2, theirs.with_frames(()): 3}


def test_a_newer_version_is_told_from_damage(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sections, "VERSION", 2)
        newer = encode(checkout())
    with pytest.raises(NewerVersionError, match=r"the\.file has format version 2.*Upgrade"):
        read(newer)
    sound = encode(checkout())
    for at in range(len(sound)):
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 2]) + sound[at + 1 :]):
            with pytest.raises(BadInputError, match="is damaged or cut off"):
                read(damaged)


@pytest.mark.parametrize("rounds", [500, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_forged_file_is_refused_or_adds_up(rounds):
    chance = random.Random(1)
    sound = list(map(sections.expanded, sections.split_sections(encode(with_every_field()), "")))
    for _ in range(rounds):
        parts = [bytearray(each) for each in sound]
        part = chance.choice(parts)
        at = chance.randrange(len(part))
        part[at : at + chance.choice((1, 1, 1, 0, 9))] = [chance.choice(b'\0\1\xff019-."[' + part)]
        try:
            profile = read(sections.join_sections(map(sections.compressor(1), parts)))
        except BadInputError:
            continue
        assert all(each.counts.total() == each.ledger.recorded for each in profile.intervals)
