"""What is left in Pyroscope and in Parca, with default settings on both sides."""

import contextlib
import os

import pytest

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.labels import Pod
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.export import sender
from fleetprof_agent.export.settings import MAX_POD_LABELS
from fleetprof_agent.targets.pods.names import Identity
from tests.support.backends import Parca, Pyroscope
from tests.support.export_rules import totals
from tests.support.exporting import Bench, stack
from tests.support.receivers import PROTOCOLS, receiver
from tests.support.waiting import wait_for

POD = Pod("shop", "checkout-5d8f-x", "server", "app:1", "Deployment", "checkout", "5d8f")
OFF_CPU = {"kind": ProfileKind.OFF_CPU, "hz": 0, "min_block_ns": 10**6}
every_backend = pytest.mark.parametrize(
    ("backend", "protocol"), [*((Pyroscope, each) for each in PROTOCOLS), (Parca, "otlp-grpc")]
)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_BACKOFF_S", 0.05)
    monkeypatch.setattr(sender, "_LONGEST_BACKOFF_S", 0.2)


@contextlib.contextmanager
def sending(backend, protocol, **settings):
    """On leaving, all has been sent, and nothing given up."""
    with receiver(protocol, backend=backend) as far:
        with Bench(far.destination(), flushTimeout="2m", **settings) as bench:
            yield bench
        assert not bench.metric("given_up_profiles_total"), bench.report().message


def by_names(counts):
    return {tuple(frame.name for frame in each.frames): count for each, count in counts.items()}


@every_backend
def test_a_container_with_more_stacks_than_one_request_takes_is_kept_whole(backend, protocol):
    counts = {stack(f"f{n % 200}", f"g{n // 200}", pod=POD): 1 + n % 3 for n in range(16_001)}
    with sending(backend := backend(), protocol) as bench:
        bench.offer(counts)
    assert totals(backend.compacted) == by_names(counts)


@every_backend
def test_a_container_that_restarted_within_an_interval_keeps_both_lives(backend, protocol):
    counts = {stack("before", pid=7, pod=POD): 2, stack("after", pid=8, pod=POD): 3}
    identities = {7: Identity("uid-1", "c0ffee"), 8: Identity("uid-1", "decade")}
    with sending(backend := backend(), protocol, identities=identities) as bench:
        bench.offer(counts)
    assert totals(backend.compacted) == by_names(counts)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_profile_larger_than_pyroscopes_burst_gets_in(protocol):
    counts = {stack(os.urandom(5000).hex(), pod=POD): 1 for _ in range(270)}
    with sending(backend := Pyroscope(), protocol) as bench:
        bench.offer(counts)
    assert totals(backend.compacted) == by_names(counts)


def test_stacks_that_otlp_says_once_count_as_often_as_pyroscope_spells_them_out():
    deep = [f"f{n}" for n in range(900)]
    shared = stack(*deep, pod=POD)
    counts = {shared.labelled(process=f"job{n}"): 1 for n in range(1400)}
    with sending(backend := Pyroscope(), "otlp-http") as bench:
        bench.offer(counts)
    assert totals(backend.compacted) == {tuple(deep): 1400}


@pytest.mark.parametrize(
    ("protocol", "maps_limits"),
    [("pyroscope", True), *((each, maps) for each in PROTOCOLS[:2] for maps in (True, False))],
)
def test_a_rate_limit_loses_nothing_and_no_series_is_written_twice(protocol, maps_limits):
    counts = {stack(os.urandom(150_000).hex(), process=f"app{n}"): 1 + n for n in range(8)}
    backend = Pyroscope(rate_bytes=0, maps_limits=maps_limits)
    with sending(backend, protocol) as bench:
        bench.offer(counts)
        wait_for(lambda: backend.limited, 60)
        backend.rate_bytes = 4 << 20
    assert totals(backend.written) == by_names(counts)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_processes_of_one_name_are_one_series(protocol):
    with sending(backend := Pyroscope(), protocol) as bench:
        bench.offer({stack("main", pid=pid, pod=POD): 1 for pid in range(100, 150)})
    [series] = backend.written
    assert [value for _, _, value, _ in series.samples] == [50]


@every_backend
def test_off_cpu_is_taken_as_off_cpu(backend, protocol):
    counts = {stack("read", "main", state="sleeping"): 3 * 10**9}
    with sending(backend := backend(), protocol) as bench:
        bench.offer(counts, ledger=Ledger(1, recorded=1), **OFF_CPU)
    [profile] = backend.written
    assert (profile.type, profile.labels.get("__name__", "off_cpu")) == ("off_cpu", "off_cpu")
    assert profile.total == 3 * 10**9


@every_backend
def test_an_interval_that_lost_every_sample_is_taken_and_adds_no_time(backend, protocol):
    with sending(backend := backend(), protocol) as bench:
        bench.offer({}, ledger=Ledger(5, buffer_full=5))
    assert (bench.metric("accepted_profiles_total"), totals(backend.written)) == (1, {})


def test_parca_and_a_reader_by_the_spec_see_the_same_names():
    counts = {stack("leaf", "middle", "main"): 2, stack("other", "main"): 1}
    with receiver("otlp-grpc", backend=Parca()) as far, Bench(far.destination()) as bench:
        bench.offer(counts)
        far.wait(lambda: far.profiles)
    assert totals(far.backend.written) == totals(far.profiles) == by_names(counts)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_pyroscope_takes_the_most_labels_that_can_be_chosen_with_any_punctuation(protocol):
    labels = {f"{'d' * 250}.io/part-of{'k' * 55}{n}": "v" * 63 for n in range(MAX_POD_LABELS)}
    settings = {"podLabels": list(labels), "cluster": "prod"}
    settings["identities"] = {POD.name: Identity("uid-1", "c0ffee", labels)}
    with sending(backend := Pyroscope(), protocol, **settings) as bench:
        counts = {stack("a", pod=POD, state="sleeping"): 15}
        bench.offer(counts, ledger=Ledger(2, recorded=1, map_full=1), **OFF_CPU)
    [series] = backend.written
    assert [*series.labels.values()].count("v" * 63) == MAX_POD_LABELS


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_backend_that_answers_only_once_it_has_written_gets_several_at_a_time(protocol):
    """One after the other, these would take longer than the default timeout and interval."""
    counts = {stack(f"f{n}", process=f"app{n}"): 1 for n in range(60)}
    with sending(backend := Pyroscope(write_s=0.2), protocol) as bench:
        bench.offer(counts)
    assert totals(backend.written) == by_names(counts)
    assert backend.most_at_once > 4
