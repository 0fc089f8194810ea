"""Restarts and outages, with a real store. A copy of the state folder stands in for a kill."""

import contextlib
import json
import os
import random
import resource
import shutil
import time

import pytest

from fleetprof.coverage.stored import Stored
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.labels import Pod
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Interval, Profile
from fleetprof.profiles.pprof import write_profile
from fleetprof_agent.export import catch_up, sender
from fleetprof_agent.export.encoding import Format, requests
from fleetprof_agent.store import reading
from fleetprof_agent.store.compaction import commit, plan_merges
from fleetprof_agent.store.merge_job import merged
from fleetprof_agent.targets.pods.names import Identity
from tests.support.backends import Pyroscope
from tests.support.export_rules import read_otlp, totals
from tests.support.exporting import DURATION_NS, START_NS, Bench, stack
from tests.support.receivers import BUSY, PROTOCOLS, receiver
from tests.support.waiting import wait_for

POD = Pod("shop", "checkout-5d8f-x", "server", "app:1", "Deployment", "checkout", "5d8f")
HOUR_NS = 3600 * 10**9
ON_CPU = ProfileKind.ON_CPU


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_BACKOFF_S", 0.01)
    monkeypatch.setattr(sender, "_LONGEST_BACKOFF_S", 0.05)
    monkeypatch.setattr(catch_up, "_LOOK_EVERY_S", 0.2)
    monkeypatch.setattr(catch_up, "_SHARE_OF_NODE", 1)


@pytest.fixture
def far():
    with receiver("otlp-http") as running:
        yield running


def hours_ago(hours):
    """At the start of a block that is merged as one."""
    return (time.time_ns() // HOUR_NS - hours) * HOUR_NS + 10**9


def offer_each(bench, names, start_ns=None):
    for name in names:
        bench.offer({stack(str(name)): 1}, start_ns=start_ns)
        start_ns = None


def once(names):
    return {(str(name),): 1 for name in names}


def killed(bench, tmp_path):
    """The state as a kill would leave it now."""
    return shutil.copytree(bench.folder, tmp_path / f"killed-{os.urandom(4).hex()}")


@contextlib.contextmanager
def restarted(folder, protocol="otlp-http", backend=None, **more):
    with (
        receiver(protocol, backend=backend) as far,
        Bench(far.destination(), folder=folder, **more) as bench,
    ):
        bench.wait_until_sent()
        yield far, bench


def after_a_restart(folder, protocol="otlp-http", **more):
    with restarted(folder, protocol, **more) as (far, _):
        return far.profiles


@pytest.mark.parametrize("protocol", PROTOCOLS[1:])
def test_what_is_read_back_is_what_would_have_been_sent(protocol, tmp_path):
    """The next agent knows nothing of the pod, nor of the policy that some were ceded to."""
    shared, ceded = stack("shared", pod=POD), stack("ceded", process="other")
    counts = {shared: 5, stack("own", pid=8, pod=POD): 2, ceded: 4, stack("a", process="k/1"): 1}
    moments = iter(range(START_NS, START_NS + DURATION_NS, 10**6))
    timeline = {each: [(next(moments), 7) for _ in range(n)] for each, n in counts.items()}
    labels = {"app.kubernetes.io/name": "till", "team": "payments", "private": "x"}
    settings = {
        "identities": {POD.name: Identity("uid-1", "c0ffee", labels)},
        "podLabels": ["team"],
    }
    with receiver(protocol) as far:
        far.fault = BUSY
        with Bench(far.destination(), **settings) as bench:
            bench.offer(counts, timeline=timeline, ceded={shared: 2, ceded: 4})
            bench.offer({}, ledger=Ledger(5, buffer_full=5))
            blocked = {stack("read", state="sleeping"): 10**9}
            bench.offer(blocked, ledger=Ledger(1, recorded=1), hz=0, kind=ProfileKind.OFF_CPU)
            state = killed(bench, tmp_path)
            far.fault = None
            bench.wait_until_sent()

    def gist(profiles):
        return {
            each.id: (each.labels, each.attributes, each.start_ns, sorted(each.samples, key=repr))
            for each in profiles
        }

    wanted = {("shared",): 3, ("own",): 2, ("a",): 1, ("read",): 10**9, ("[dropped]",): 0}
    assert dict(totals(far.profiles)) == wanted
    assert gist(after_a_restart(state, protocol)) == gist(far.profiles)


@pytest.mark.parametrize("protocol", PROTOCOLS[1:])
def test_a_file_that_was_sent_in_part_goes_on_from_there_even_with_other_limits(protocol, tmp_path):
    rng = random.Random(1)
    counts = {stack(f"f{rng.random()}", process=f"app{n % 3}"): 1 + n for n in range(1000)}
    with receiver(protocol) as far:
        far.script += [None] * 6
        far.fault = BUSY
        with Bench(far.destination(maxRequestSamples=100)) as bench:
            bench.offer(counts)
            wait_for(lambda: bench.metric("accepted_profiles_total") == 6, 60)
            state = killed(bench, tmp_path)

    both = far.profiles + after_a_restart(state, protocol)
    assert totals(both) == {(each.frames[0].name,): count for each, count in counts.items()}
    assert len({(repr(each.labels), each.start_ns // 10**6) for each in both}) == len(both)


def test_a_kill_right_after_the_store_wrote_loses_nothing(far, tmp_path):
    with Bench(far.destination()) as bench:
        add, states = bench.store.add, []

        def add_and_die(*arguments):
            stored = add(*arguments)
            states.append(killed(bench, tmp_path))
            return stored

        bench.store.add = add_and_die
        for name in "ab":
            offer_each(bench, name)
            bench.wait_until_sent()

    assert [totals(after_a_restart(each)) for each in states] == [once("a"), once("b")]


def store_as_the_last_release_did(folder, start_ns):
    interval = Interval(start_ns, DURATION_NS, 97, Ledger(2, recorded=1, map_full=1))
    interval.counts[stack("sent by the last release")] = 1
    name = Stored(ON_CPU, start_ns, start_ns + DURATION_NS, 0, 0, 0, ".pb.gz").name
    (folder / "profiles/web").mkdir(parents=True, exist_ok=True)
    write_profile(Profile("web", "worker-1", [interval]), folder / "profiles/web" / name)


def test_an_upgrade_after_a_rollback_goes_on_where_it_was(far, tmp_path):
    far.stop()
    with Bench(far.destination(), folder=tmp_path) as bench:
        offer_each(bench, "a")
    store_as_the_last_release_did(tmp_path, START_NS + DURATION_NS)
    with restarted(tmp_path) as (again, bench):
        assert (len(again.profiles), totals(again.profiles)) == (1, once("a"))
        assert not bench.metric("given_up_profiles_total")


def test_neither_an_upgrade_nor_a_new_destination_sends_the_past(far, tmp_path):
    store_as_the_last_release_did(tmp_path, START_NS - DURATION_NS)
    with Bench(far.destination("first"), folder=tmp_path) as bench:
        offer_each(bench, "a")
        bench.wait_until_sent()
    with (
        receiver("otlp-http") as new,
        Bench(far.destination("first"), new.destination("new"), folder=tmp_path) as bench,
    ):
        offer_each(bench, "b", START_NS + DURATION_NS)
        bench.wait_until_sent()

    assert (len(far.profiles), totals(far.profiles)) == (2, once("ab"))
    assert (len(new.profiles), totals(new.profiles)) == (1, once("b"))


def test_merges_go_on_in_an_outage_and_never_join_the_sent_with_the_unsent(far, tmp_path):
    with (
        receiver("otlp-http") as other,
        Bench(far.destination(), other.destination("other"), folder=tmp_path) as bench,
    ):
        offer_each(bench, range(10), hours_ago(5))
        bench.wait_until_sent()
        far.stop()
        offer_each(bench, range(10, 20))
        wait_for(lambda: not bench.metric("queue_bytes", destination="other"), 60)
        bench.merge()
        assert len(bench.store.sources("web", ON_CPU)) == 11, "those in memory stay as they are"
    bench.merge()
    assert len(bench.store.sources("web", ON_CPU)) == 2

    with restarted(tmp_path) as (again, bench):
        assert not bench.metric("given_up_profiles_total")
    assert totals(far.profiles + again.profiles) == totals(other.profiles) == once(range(20))
    assert [each.duration_ns for each in again.profiles] == [10 * DURATION_NS]
    assert not after_a_restart(tmp_path)


def test_a_merged_file_that_is_read_in_portions_has_no_two_parts_at_one_time(
    far, tmp_path, monkeypatch
):
    far.stop()
    with Bench(far.destination(), folder=tmp_path) as bench:
        for n in range(3):
            counts = {stack(f"f{n}.{k}"): 1 for k in range(400)}
            bench.offer(counts, start_ns=hours_ago(5) if n == 0 else None)
    bench.merge()
    [source] = bench.store.sources("web", ON_CPU)
    monkeypatch.setattr(reading, "_PART_WEIGHT", 150_000)
    portions = list(reading.in_parts(source, 0, lambda owner: bool(owner.get("export"))))
    made = requests(Format("otlp", "none", 1 << 20, 100, "", "worker-1"), "web", portions, {}, [])
    profiles = [profile for each in made for profile in read_otlp(each.body)]

    assert len(profiles) > len(portions) > 2
    assert totals(profiles) == once(f"f{n}.{k}" for n in range(3) for k in range(400))
    assert len({each.start_ns // 10**6 for each in profiles}) == len(profiles)
    assert sum("fleetprof.ledger.ticks" in each.attributes for each in profiles) == 1


def test_a_merge_does_not_take_effect_if_some_of_its_files_were_sent_meanwhile(far, tmp_path):
    far.stop()
    with Bench(far.destination(), folder=tmp_path) as bench:
        offer_each(bench, range(4), hours_ago(5))
    [job] = plan_merges(bench.store, only_if_pressed=False)
    [merge] = merged(job)
    far.script += [None, None]
    far.fault = BUSY
    far.start()
    with Bench(far.destination(), folder=tmp_path) as bench:
        wait_for(lambda: bench.metric("accepted_profiles_total") == 2, 60)
    assert not commit(bench.store, merge)
    assert totals(far.profiles + after_a_restart(tmp_path)) == once(range(4))


def test_what_is_new_goes_before_what_an_outage_left(far, tmp_path):
    far.stop()
    with Bench(far.destination(), folder=tmp_path) as bench:
        offer_each(bench, range(40))
    far.fault = BUSY
    far.start()
    with Bench(far.destination(), folder=tmp_path) as bench:
        wait_for(lambda: bench.metric("queue_bytes") > 40 * 512, 60)
        offer_each(bench, ["new"], START_NS + 40 * DURATION_NS)
        far.fault = None
        bench.wait_until_sent()
    assert totals(far.profiles) == once([*range(40), "new"])
    assert ("new",) in totals(far.profiles[:20])


def test_what_leaves_the_store_unsent_is_counted_and_said(far, caplog):
    far.stop()
    with Bench(far.destination(retryFor="1s"), max_bytes=64 << 10) as bench:
        offer_each(bench, range(30))
        kept = len(bench.store.sources("web", ON_CPU))
        wait_for(lambda: bench.metric("given_up_profiles_total") == 30 - kept > 0, 60)
        report = bench.report()
        far.start()
        bench.wait_until_sent()

    assert totals(far.profiles) == once(range(30 - kept, 30))
    assert bench.metric("given_up_profiles_total") == 30 - kept
    assert (report.failed, report.reason) == (True, "Unreachable")
    assert f"gave up {30 - kept} profiles" in report.message
    since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(START_NS // 10**9))
    assert any(since in getattr(each, "detail", "") for each in caplog.records)


@pytest.mark.parametrize(
    "damage", ["emptied", "deleted", "corrupt", "corrupt and merged", "cursor"]
)
def test_damage_while_no_agent_ran_is_counted(far, tmp_path, damage):
    far.stop()
    with Bench(far.destination(), folder=tmp_path) as bench:
        offer_each(bench, "abc", hours_ago(5))
    if damage == "emptied":
        shutil.rmtree(tmp_path / "profiles")
    elif damage == "deleted":
        os.unlink(bench.store.sources("web", ON_CPU)[1].path)
        bench.store.tidy()
    elif damage == "cursor":
        [path] = tmp_path.glob("export/*/*.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    else:
        with open(bench.store.sources("web", ON_CPU)[1].path, "r+b") as file:
            file.truncate(20)
        if "merged" in damage:
            bench.merge()

    wanted = {"emptied": ("", 3), "cursor": ("", 1)}.get(damage, ("ac", 1))
    with restarted(tmp_path) as (again, bench):
        wait_for(lambda: bench.metric("given_up_profiles_total"), 60)
        assert bench.report().failed or damage == "cursor"
        offer_each(bench, "d")
        bench.wait_until_sent()
    assert totals(again.profiles) == once(wanted[0] + "d")
    assert bench.metric("given_up_profiles_total") == wanted[1]


def test_a_time_with_nothing_stored_is_no_loss(far, tmp_path):
    far.stop()
    with Bench(far.destination(), folder=tmp_path) as bench:
        for name, hours in zip("abc", (4, 3, 2), strict=True):
            offer_each(bench, name, hours_ago(hours))
            bench.offer({stack("ceded"): 1}, ceded={stack("ceded"): 1})
            bench.offer({})
    far.script.append(None)
    far.fault = BUSY
    far.start()
    with Bench(far.destination(), folder=tmp_path) as bench:
        wait_for(lambda: bench.metric("accepted_profiles_total"), 60)
    with restarted(tmp_path) as (again, bench):
        assert not bench.metric("given_up_profiles_total")
    assert totals(far.profiles + again.profiles) == once("abc")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_is_too_old_for_pyroscope_is_counted_after_one_refusal(protocol, tmp_path):
    with receiver(protocol) as far:
        far.stop()
        with Bench(far.destination(), folder=tmp_path) as bench:
            offer_each(bench, range(20), hours_ago(3))
            offer_each(bench, "ab", START_NS)

    with restarted(tmp_path, protocol, Pyroscope()) as (again, bench):
        assert (totals(again.backend.written), len(again.attempts)) == (once("ab"), 3)
        assert (bench.report().reason, bench.metric("given_up_profiles_total")) == ("TooOld", 20)


def test_a_store_that_cannot_be_written_costs_the_destination_nothing(far, tmp_path):
    for name in ("profiles", "export"):
        (tmp_path / name).write_text("in the way")
    far.script.append(BUSY)
    with Bench(far.destination(), folder=tmp_path) as bench:
        for name in "ab":
            with pytest.raises(OSError, match="Not a directory"):
                offer_each(bench, name)
        bench.wait_until_sent()
    assert totals(far.profiles) == once("ab")


def test_tenants_profiles_stay_on_the_node_once_their_export_is_turned_off(far, tmp_path):
    far.stop()
    with Bench(far.destination(), folder=tmp_path, tenants=True) as bench:
        bench.offer({stack("tenant's"): 1}, "shop/own")
        offer_each(bench, "a")
        state = killed(bench, tmp_path.parent)
    assert totals(after_a_restart(tmp_path)) == once("a")
    assert totals(after_a_restart(state, tenants=True)) == once(["a", "tenant's"])


def test_catching_up_keeps_its_pace_within_one_file_and_is_no_policys_cost(
    far, tmp_path, monkeypatch
):
    far.stop()
    with Bench(far.destination(), folder=tmp_path) as bench:
        bench.offer({stack(*(f"f{n}.{k}" for k in range(4))): 1 for n in range(2000)})
    share = 0.1
    monkeypatch.setattr(catch_up, "_SHARE_OF_NODE", share / os.cpu_count())
    monkeypatch.setattr(catch_up, "_BURST_S", 0)
    monkeypatch.setattr(catch_up, "_SLICE_S", 0.05)
    charged_ns = time.process_time_ns()
    began_s, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    with restarted(tmp_path) as (again, bench):
        took_s, after = time.monotonic() - began_s, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    assert sum(totals(again.profiles).values()) == 2000
    assert bench.meter.read("web") == (0, 0, 0)
    assert bench.meter.read().preparation_ns - charged_ns >= 0.9e9 * cpu_s
    assert 0 < (cpu_s - 2 * catch_up._SLICE_S) / took_s <= share
