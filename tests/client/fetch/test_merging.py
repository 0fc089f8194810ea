import gzip
import io
import tracemalloc
from collections import Counter

import pytest

from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Frame, Profile
from fleetprof.profiles.pprof import decode, encode
from fleetprof_client.fetch.merging import Merger
from fleetprof_client.reporters.totals import Totals
from tests.support.profiles import MAIN, PRICE, blocked, compact, interval, stack
from tests.support.replies import content_of, gathered, in_pod

STACKS = 60


def node_profile(number):
    """Stacks whose callers no other node has. Odd nodes are throttled, and every fifth drops."""
    callers = ([Frame(f"f{number}_{n}_{depth}") for depth in range(6)] for n in range(STACKS))
    counts = {in_pod(f"pod-{number}", PRICE, *frames, MAIN): 2 for frames in callers}
    rate_hz, drops = 19 if number % 2 else 97, 0 if number % 5 else number + 1
    return Profile("checkout", "", [interval(0, counts, rate_hz, map_full=drops)])


def merged(nodes, max_bytes):
    merger = Merger(is_narrowed=False, max_bytes=max_bytes)
    for number in range(nodes):
        merger.add(f"node-{number}", node_profile(number))
    return merger


def totals_of(profile):
    totals = Totals()
    totals.add(decode(io.BytesIO(encode(profile)), "merged"))
    return totals


@pytest.mark.parametrize("max_bytes", [64 << 20, 300_000, 30_000])
def test_at_any_bound_each_node_keeps_its_ledger_rate_and_samples(max_bytes):
    merger = merged(20, max_bytes)
    content = encode(Profile("checkout", "", merger.intervals))
    assert len(gzip.decompress(content)) <= 2 * max_bytes
    profile = decode(io.BytesIO(content), "merged")

    found = {
        p.node: (each.frequency_hz, p.ledger) for each in profile.intervals for p in each.parts
    }
    given = {f"node-{number}": node_profile(number).intervals[0] for number in range(20)}
    assert found == {node: (each.frequency_hz, each.ledger) for node, each in given.items()}
    leaves = Counter()
    for each in profile.intervals:
        assert {bool(part.ledger.dropped) for part in each.parts} == {bool(each.ledger.dropped)}
        for key, count in each.counts.items():
            leaves[key.frames[0].name] += count
    assert leaves == {"price": 20 * STACKS * 2}

    totals = totals_of(profile)
    assert (len(totals.nodes), totals.kept.duration_ns) == (20, 200 * 10**9)
    assert totals.cores_per_replica == pytest.approx((120 / 19 + 120 / 97) / 2 / 10)
    kept = [key for each in profile.intervals for key in each.counts]
    assert {key.frames[-1].name for key in kept} == {"main"}
    has_all = len(kept) == 20 * STACKS
    assert has_all == ("random sample" not in (merger.note or "")) == (max_bytes > 1 << 20)


def test_past_the_bound_a_caller_at_the_root_end_keeps_its_share():
    merger = Merger(is_narrowed=False, max_bytes=200_000)
    for number in range(40):
        caller = Frame("early" if number < 10 else "late")
        paths = (
            [Frame(f"f{n >> bit & 1}") for bit in range(100)]
            for n in range(number << 8, number + 1 << 8)
        )
        counts = {in_pod("web", *frames, caller, MAIN): 1 for frames in paths}
        merger.add(f"node-{number}", Profile("checkout", "", [interval(0, counts)]))
    [pooled] = merger.intervals
    early = sum(n for key, n in pooled.counts.items() if key.frames[-2].name == "early")
    assert len(pooled.counts) < 500 and pooled.counts.total() == 40 * 256
    assert early / pooled.counts.total() == pytest.approx(0.25, abs=0.02)


def test_replicas_of_one_program_share_their_stacks_before_any_is_resampled():
    merger = Merger(is_narrowed=False, max_bytes=60_000)
    for number in range(40):
        counts = {in_pod(f"pod-{number}", Frame(f"f{n}"), MAIN): 1 for n in range(STACKS)}
        merger.add(f"node-{number}", Profile("checkout", "", [interval(0, counts)]))
    [pooled] = merger.intervals
    assert pooled.counts == {
        in_pod("", Frame(f"f{n}"), MAIN).labelled(pid=0): 40 for n in range(STACKS)
    }
    assert "don't say their node" in merger.note and "random" not in merger.note


def test_memory_follows_the_bound_and_not_the_fleet():
    def peak(nodes):
        tracemalloc.start()
        try:
            merged(nodes, 100_000)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) < 2 * peak(10)


def test_off_cpu_time_keeps_its_states_and_never_overflows_a_file():
    asleep, waiting = stack(MAIN, state="sleeping"), stack(MAIN, state="runnable")
    merger = Merger(is_narrowed=False, max_bytes=3000)
    for number in range(6):
        merger.add(f"n{number}", Profile("p", "", [blocked(0, {asleep: 1 << 61, waiting: 5})]))
    profile = decode(io.BytesIO(encode(Profile("p", "", merger.intervals))), "merged")
    by_state = Counter()
    for each in profile.intervals:
        by_state.update({key.state: ns for key, ns in each.counts.items()})
    assert merger.note and by_state == {"sleeping": 6 << 61, "runnable": 30}
    assert profile.ledger == Ledger(60, recorded=60)


def test_a_revision_costs_the_same_however_long_and_widely_it_ran():
    """Each pod uses half a core: 500 samples in ten seconds at 100 Hz."""

    def answer(*stretches):
        intervals = (
            interval(number, {in_pod(pod): 500 for pod in pods}, 100)
            for number, pods in enumerate(stretches)
        )
        [joined] = compact(intervals)
        return content_of(joined)

    rolled_out = {"a": answer(["old"], [], [], []), "idle": answer([], [], [], [])}
    rolled_in = {"a": answer([], ["x"], ["x", "y"], ["y"]), "b": answer([], [], ["z"], ["z"])}
    for answers in (rolled_out, rolled_in):
        assert totals_of(gathered(answers, revision="a")).cores_per_replica == 0.5


def test_a_filtered_interval_does_not_name_the_pods_that_it_lost():
    [joined] = compact([interval(0, {in_pod("ours"): 1}), interval(1, {in_pod("theirs"): 1})])
    del joined.counts[in_pod("theirs")]
    content = gzip.decompress(content_of(joined))
    assert b"shop/ours" in content and b"theirs" not in content
