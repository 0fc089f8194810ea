import asyncio
import contextlib
import gzip
import io
import os
from concurrent.futures import Future

import pytest

from fleetprof.api import agent_pb2
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.labels import process_labels
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Frame, FrameKind, Stack
from fleetprof.profiles.pprof import decode
from fleetprof_agent.store import query_job, query_limits, reading
from fleetprof_agent.store.filtering import QueryFilter
from fleetprof_agent.store.jobs import Query
from fleetprof_agent.store.selection import select
from tests.support.cli import fleetprof
from tests.support.profiles import blocked, interval, streamed
from tests.support.store import HOUR, VAULT, WEB, ask, at, fetch_of, flushed_at_once

SIDECAR = WEB._replace(container="proxy")
NEWER = WEB._replace(name="web-2", revision="ccc")
IN_KERNEL = Frame("vfs_read", FrameKind.KERNEL, "[kernel]", "34dadc", 0xFFFF8000DEAD)
MIXED = {
    at("serve"): 1,
    at("relay", SIDECAR): 2,
    at("serve", NEWER): 4,
    at("unseal", VAULT, "vaultd", 31337): 8,
    at("login", None, "sshd", 31338): 16,
}


def answer_here(bench, **fields):
    """Without the child process, so that its limits can be lowered."""
    span = (0, bench.wall_ns)
    with contextlib.ExitStack() as holds:
        query = Query("p", ProfileKind.ON_CPU, span, **fields)
        found = query_job.answer(select(bench.store, query, True, holds).job)
    return decode(io.BytesIO(found.content), "answer"), [reason for reason, _ in found.notices]


@pytest.mark.parametrize(
    ("filters", "samples"),
    [
        ({}, 31),
        ({"namespace": "shop"}, 7),
        ({"workload": "web"}, 7),
        ({"workload": "statefulset/vault"}, 8),
        ({"workload": "Deployment/vault"}, 0),
        ({"workload": "Deployment/"}, 0),
        ({"revision": "ccc"}, 4),
        ({"pod": "web-1"}, 3),
        ({"pod": "web-1", "container": "proxy"}, 2),
        ({"confined_to": "shop", "pod": "vault-0"}, 0),
    ],
)
def test_filters_keep_what_matches_and_a_ledger_that_balances(filters, samples):
    query = Query("p", ProfileKind.ON_CPU, (0, 1), **filters)
    part = QueryFilter(query, 0).apply(interval(0, MIXED, filtered=50, map_full=3))
    assert part.counts.total() == part.ledger.recorded == samples
    assert part.ledger.balanced
    assert part.ledger.dropped == (0 if query.confined_to else 3)


def test_a_confined_answer_tells_nothing_of_anyone_else(bench):
    inside = Stack((IN_KERNEL, *at("serve").frames), process_labels("app", 7, WEB))
    first = bench.interval({**MIXED, inside: 32, at("x", VAULT): 700}, filtered=5555, missed=100)
    first.cpu_tax = 0.0123
    bench.store.add("p", first)
    bench.sample({at("unseal", VAULT): 9}, policy="vault/p")
    bench.sample({at("serve"): 9}, policy="shop/own", filtered=9, map_full=4)

    answer = bench.fetch(confined_to="shop")
    assert answer.counts == {at("serve"): 33, at("relay", SIDECAR): 2, at("serve", NEWER): 4}
    assert answer.profile.ledger == Ledger(45, 0, 39, missed=6)
    everything = gzip.decompress(answer.content) + answer.end.SerializeToString()
    unconfined = gzip.decompress(bench.fetch().content)
    for word in (b"vault", b"unseal", b"sshd", b"login", b"kernel", b"vfs_", b"5555", b"0.0123"):
        assert word not in everything
        assert word in unconfined
    assert answer.end.policies == ["shop/own"]
    assert bench.fetch("shop/own", confined_to="shop").profile.ledger == Ledger(13, 0, 9, 4)


def test_a_namespace_with_no_pods_learns_nothing_not_even_of_loss(bench):
    bench.sample(MIXED)
    absent = bench.fetch("absent", confined_to="other")
    assert bench.fetch(confined_to="other") == absent
    bench.sample(MIXED, buffer_full=500)
    assert bench.fetch(confined_to="other").content == b""


def test_policies_of_one_name_are_never_confused(bench):
    for policy in ("x", "a/x", "b/x"):
        bench.sample({at(policy): 1}, policy=policy)
    for policy in ("x", "a/x", "b/x"):
        answer = bench.fetch(policy)
        assert (answer.counts, answer.end.policies[0]) == ({at(policy): 1}, policy)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"policy": "a_x"}, "BadQuery"),
        ({"policy": "../x"}, "BadQuery"),
        ({"policy": "/x"}, "BadQuery"),
        ({"policy": "a/b/x"}, "BadQuery"),
        ({"policy": ""}, "BadQuery"),
        ({"kind": "Heap"}, "BadQuery"),
        ({"since_s": float("nan")}, "BadQuery"),
        ({"since_s": float("inf")}, "BadQuery"),
        ({"since_s": 5, "to_age_s": 6}, "BadQuery"),
        ({"policy": "a/x", "confined_to": "b"}, "Forbidden"),
        ({"policy": "x", "namespace": "a", "confined_to": "b"}, "Forbidden"),
    ],
)
def test_a_bad_query_is_refused_with_its_cause(bench, fields, reason):
    bench.sample({at("f"): 1}, policy="a/x")
    answer = bench.fetch(**fields)
    assert (answer.end.failure.reason, answer.content) == (reason, b"")


def test_a_field_from_a_later_release_is_refused_not_ignored(bench):
    later = agent_pb2.Fetch.FromString(fetch_of().SerializeToString() + b"\xf8\x07\x01")
    assert "Upgrade the agent" in asyncio.run(ask(bench.queries(), later)).end.failure.message


def test_off_cpu_is_kept_merged_and_narrowed_apart(bench):
    asleep, other = (at("wait", pod).labelled(state="sleeping") for pod in (WEB, VAULT))
    for number in range(3):
        bench.sample({at("f"): 1})
        # A long block is counted in every interval, and in the ledger of one.
        bench.store.add("p", blocked(number, {asleep: 10**9, other: 3 * 10**9}, 0 if number else 8))
    bench.wait(HOUR)
    bench.merge()
    assert len(bench.files()) == 2
    answer = bench.fetch(since_s=2 * HOUR, kind="OffCPU", confined_to="shop")
    assert (answer.counts, answer.profile.ledger.recorded) == ({asleep: 3 * 10**9}, 2)
    assert b"vault" not in gzip.decompress(answer.content)
    assert "only the on-CPU" in fleetprof("report", bench.folder / "p").stderr


def test_timestamps_come_when_asked_for_until_they_are_merged_or_too_many(bench, monkeypatch):
    for number in range(3):
        moments = [(bench.wall_ns + 5, 1), (bench.wall_ns + 6, 2)]
        bench.wait(10)
        bench.store.add("p", streamed(number, {at("f"): moments, at("g", VAULT): moments}))
    bench.wall_ns += 10**9
    [timed] = bench.fetch(timestamps=True, pod="web-1").profile.intervals
    assert list(timed.timeline) == [at("f")]
    assert timed.timeline[at("f")][0] == (timed.start_ns + 5, 1)

    monkeypatch.setattr(query_job, "MAX_TIMESTAMPS", 5)
    profile, notices = answer_here(bench, timestamps=True)
    assert (profile.ledger.recorded, notices) == (12, ["NoTimestamps"])
    assert not any(each.timeline for each in profile.intervals)
    bench.wait(HOUR)
    bench.merge()
    assert answer_here(bench, timestamps=True)[1] == ["NoTimestamps"]


def test_too_many_stacks_fold_the_rarest_and_keep_every_total(bench, monkeypatch):
    monkeypatch.setattr(reading, "MAX_WEIGHT", 300_000)
    for number in range(12):
        rare = {at(f"f{number}.{n}", VAULT if n % 4 else WEB): 1 for n in range(100)}
        bench.sample({at("hot"): 50, **rare})
    profile, notices = answer_here(bench)
    [counts] = [each.counts for each in profile.intervals]
    assert notices == ["StacksFolded"]
    assert len(counts) < 300
    assert counts[at("hot")] == 600
    assert sum(count for stack, count in counts.items() if stack.pod == VAULT) == 900


def test_the_open_interval_is_asked_for_only_when_the_span_reaches_it(bench):
    bench.sample({at("f"): 1})
    opened = [bench.interval({at("open"): 1}, seconds=3)]
    bench.flush = lambda policy: bench.store.add(policy, opened.pop()) or flushed_at_once(policy)
    assert set(bench.fetch(to_age_s=4).counts) == {at("f")}
    assert opened
    answer = bench.fetch(since_s=13)
    assert (answer.counts[at("open")], answer.gaps) == (1, [])


def test_what_the_engine_does_not_hand_over_in_time_is_shown_as_pending(bench, monkeypatch):
    monkeypatch.setattr("fleetprof_agent.store.queries._LONGEST_FLUSH_S", 0.01)
    bench.run()
    bench.sample({at("f"): 1})
    bench.wait(4)
    bench.flush = lambda _: Future()
    answer = bench.fetch(since_s=14)
    assert (answer.counts.total(), answer.losses) == (1, [(4, 0, "Pending")])


def test_flushes_are_shared_and_rationed(monkeypatch):
    monkeypatch.setattr(query_limits, "_FLUSHES_PER_S", 1e-6)
    asked = []

    async def crowd():
        flushes = query_limits.Flushes(
            lambda policy: asked.append(policy) or flushed_at_once(policy)
        )
        assert all(await asyncio.gather(*(flushes.done_within("p", 60) for _ in range(9))))
        assert asked == ["p"]
        assert all([await flushes.done_within("p", 60) for _ in range(4)])
        assert not await flushes.done_within("p", 0.05)
        assert await flushes.done_within("q", 60)

    asyncio.run(crowd())


def test_stuck_tenants_time_out_and_hold_up_nobody_with_the_whole_node(bench):
    """Injected fault: a FIFO in a profile's place."""
    bench.sample({at("f"): 1}, policy="shop/stuck")
    bench.sample({at("f"): 1})
    [path] = bench.files("shop_stuck")
    path.unlink()
    os.mkfifo(path)

    async def crowd():
        queries, fetch = bench.queries(), fetch_of("shop/stuck", confined_to="shop", to_age_s=11)
        stuck = [asyncio.create_task(ask(queries, fetch)) for _ in range(3)]
        await asyncio.sleep(0)
        assert (await ask(queries, fetch)).end.failure.reason == "Busy"
        assert (await ask(queries, fetch_of())).counts.total() == 1
        assert not any(each.done() for each in stuck)
        for each in stuck:
            each.cancel()
        await asyncio.wait(stuck)
        fetch.timeout_s = 0.2
        assert (await ask(queries, fetch)).end.failure.reason == "TimedOut"
        return queries.outcomes

    assert asyncio.run(crowd()) == {"Busy": 1, "Answered": 1, "Cancelled": 3, "TimedOut": 1}


def test_a_namespace_that_has_used_its_cpu_waits_and_others_do_not(bench, monkeypatch):
    monkeypatch.setattr(query_limits, "_NAMESPACE_CPU", (1e-6, 1e-3))
    bench.sample(MIXED)

    async def reasons():
        queries = bench.queries()
        fetches = [fetch_of(confined_to=each) for each in ("shop", "shop", "vault")]
        return [(await ask(queries, each)).end.failure.reason for each in fetches]

    assert asyncio.run(reasons()) == ["", "Busy", ""]
