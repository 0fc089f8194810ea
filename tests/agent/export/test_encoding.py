"""What arrives, for profiles of known content."""

import io
import random

import pytest

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.labels import Pod, process_labels
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import TRUNCATED, Frame, FrameKind, Stack
from fleetprof.profiles.pprof import decode
from fleetprof_agent.targets.pods.names import Identity
from tests.support.export_rules import totals
from tests.support.exporting import DURATION_NS, START_NS, Bench, stack
from tests.support.receivers import PROTOCOLS, receiver

POD = Pod("shop", "checkout-5d8f-x", "server", "app:1", "Deployment", "checkout", "5d8f")
LABELS = {"app.kubernetes.io/name": "till", "example.com/team": "payments", "private": "x"}
IDENTITIES = {POD.name: Identity("uid-1", "c0ffee", LABELS)}
OFF_CPU = {"kind": ProfileKind.OFF_CPU, "hz": 0, "min_block_ns": 10**6, "one_in": 4}
LOSSY = Ledger(100, filtered=80, recorded=15, map_full=5)


def export(protocol, counts, destination=None, settings=None, **interval):
    with receiver(protocol) as far:
        options = {"identities": IDENTITIES, "flushTimeout": "1m", **(settings or {})}
        with Bench(far.destination(**(destination or {})), **options) as bench:
            bench.offer(counts, **interval)
    far.bench = bench
    return far


def by_service(far):
    return {p.labels.get("service.name") or p.labels["service_name"]: p for p in far.profiles}


def of_a_pod_and_the_host(protocol):
    counts = {stack("a", "main", pod=POD): 12, stack("b", process="kworker/3:1"): 3}
    settings = {"cluster": "prod", "podLabels": ["example.com/team", "absent"]}
    far = export(protocol, counts, settings=settings, ledger=LOSSY, cpu_tax=0.01)
    assert {name: each.total for name, each in by_service(far).items()} == {
        "till": 12,
        "kworker": 3,
    }
    profile = by_service(far)["till"]
    assert (profile.start_ns, profile.duration_ns) == (START_NS, DURATION_NS)
    assert profile.period == 10_309_278
    return profile


@pytest.mark.parametrize("protocol", ["otlp-grpc", "otlp-http"])
def test_otlp_says_whose_samples_they_are_and_carries_the_ledger(protocol):
    profile = of_a_pod_and_the_host(protocol)

    assert profile.labels == {
        "service.name": "till",
        "service.namespace": "shop",
        "k8s.cluster.name": "prod",
        "k8s.node.name": "worker-1",
        "k8s.namespace.name": "shop",
        "k8s.pod.uid": "uid-1",
        "k8s.pod.name": POD.name,
        "k8s.container.name": "server",
        "container.id": "c0ffee",
        "k8s.deployment.name": "checkout",
        "k8s.pod.label.example.com_team": "payments",
        "fleetprof.policy": "web",
        "fleetprof.revision": "5d8f",
        "fleetprof.lossy": "true",
    }
    wanted = {"ledger.ticks": 100, "ledger.filtered": 80, "ledger.recorded": 15, "cpu_tax": 0.01}
    wanted |= {"ledger.map_full": 5, "ledger.dropped": 5, "frequency_hz": 97}
    assert {key: profile.attributes[f"fleetprof.{key}"] for key in wanted} == wanted
    process = {"process.executable.name": "app"}
    assert profile.samples == [(("a", "main"), process, 12, [])]


def test_pyroscope_gets_labels_and_a_file_that_has_the_drops():
    profile = of_a_pod_and_the_host("pyroscope")

    assert profile.labels == {
        "__name__": "process_cpu",
        "service_name": "till",
        "cluster": "prod",
        "policy": "web",
        "node": "worker-1",
        "namespace": "shop",
        "pod": POD.name,
        "container": "server",
        "image": "app:1",
        "workload_kind": "Deployment",
        "workload": "checkout",
        "revision": "5d8f",
        "label_example_com_team": "payments",
        "lossy": "true",
        "frequency_hz": "97",
    }
    ledger = decode(io.BytesIO(profile.pprof), "pushed", True).ledger
    assert ledger == Ledger(100, filtered=83, recorded=12, map_full=5)


@pytest.mark.parametrize("protocol", PROTOCOLS[1:])
def test_a_service_with_no_label_is_named_after_its_workload_or_else_its_pod(protocol):
    pods = POD._replace(name="other"), Pod("shop", "bare")
    far = export(protocol, {stack("a", pod=pod): 1 for pod in pods})
    assert by_service(far).keys() == {"checkout", "bare"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_off_cpu_is_nanoseconds_by_state(protocol):
    counts = {stack("read", state="sleeping"): 3 * 10**9, stack("read", state="runnable"): 10**6}
    [profile] = export(protocol, counts, ledger=Ledger(2, recorded=2), **OFF_CPU).profiles

    key = "state" if protocol == "pyroscope" else "fleetprof.thread.state"
    assert profile.type == "off_cpu"
    assert totals([profile], lambda _, own: own[key]) == {"sleeping": 3 * 10**9, "runnable": 10**6}
    if protocol != "pyroscope":
        assert profile.attributes["fleetprof.one_in"] == 4


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_interval_that_lost_every_sample_is_sent_and_an_idle_one_is_not(protocol):
    [profile] = export(protocol, {}, ledger=Ledger(5, buffer_full=5)).profiles
    assert (totals([profile]), "true" in profile.labels.values()) == ({("[dropped]",): 0}, True)
    assert not export(protocol, {}, ledger=Ledger(5, filtered=5)).attempts


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_odd_names_and_frames_stay_text_and_break_no_rule(protocol):
    frames = (
        Frame("schedule", FrameKind.KERNEL, "[kernel]"),
        Frame("handle", FrameKind.PYTHON, file="/app/\udcff.py", line=3),
        Frame("a;b\n\udcff", binary="/bin/\udcfe", build_id="ab12", offset=1 << 63),
        TRUNCATED,
    )
    counts = {Stack(frames, process_labels("/\udcff", 1)): 2, Stack(()): 1}
    far = export(protocol, counts)

    assert totals(far.profiles) == {("schedule", "handle", "a;b\n\\udcff", "[truncated]"): 2, (): 1}
    assert by_service(far).keys() == {"/\\udcff", "unknown_service"}
    if protocol != "pyroscope":
        kinds = ["kernel", "cpython", "native", None]
        assert [*by_service(far)["/\\udcff"].frame_types.values()] == kinds


def test_a_label_or_kind_of_frame_that_export_does_not_know_goes_by_its_own_name():
    frames = (Frame("Cart#total", FrameKind("ruby")),)
    routed = Stack(frames, process_labels("app", 7))
    far = export("otlp-http", {routed.labelled(route="/cart"): 2, routed: 1})

    [profile] = far.profiles
    assert {labels.get("route"): n for _, labels, n, _ in profile.samples} == {"/cart": 2, None: 1}
    assert profile.frame_types == {"Cart#total": "ruby"}


def test_each_language_has_the_frame_type_of_opentelemetrys_conventions():
    types = {"java": "jvm", "javascript": "v8js", "python": "cpython", "erlang": "beam"}
    types |= {kind: kind for kind in ("ruby", "php", "dotnet")}
    frames = tuple(Frame(kind, FrameKind(kind)) for kind in types)
    [profile] = export("otlp-http", {Stack(frames, process_labels("app", 7)): 1}).profiles
    assert profile.frame_types == types


@pytest.mark.parametrize("protocol", ["otlp-grpc", "pyroscope"])
def test_many_stacks_are_cut_to_the_default_limits_and_none_is_lost(protocol):
    counts = {stack(f"f{n % 200}", f"g{n // 200}"): 1 + n % 3 for n in range(17_000)}
    counts |= {stack(f"{n}{'long' * 2000}", process="b"): 1 for n in range(600)}
    far = export(protocol, counts)

    assert len(far.attempts) >= 3
    assert totals(far.profiles) == {tuple(f.name for f in s.frames): n for s, n in counts.items()}
    assert len({each.id for each in far.profiles}) == len(far.profiles)
    assert {each.start_ns + each.duration_ns for each in far.profiles} == {START_NS + DURATION_NS}
    if protocol != "pyroscope":
        ledgers = [each for each in far.profiles if "fleetprof.ledger.ticks" in each.attributes]
        assert [each.start_ns for each in ledgers] == [START_NS] * 2


@pytest.mark.parametrize("off_cpu", [False, True])
def test_a_stream_keeps_its_times_even_where_one_stack_fills_several_requests(off_cpu):
    times = sorted(random.Random(1).sample(range(START_NS, START_NS + DURATION_NS), 9000))
    busy = stack("spin", state="sleeping" if off_cpu else "")
    events = [(each, 8, 5)[: 2 + off_cpu] for each in (START_NS - 9, *times)]
    counts, more = {busy: len(events) * (5 if off_cpu else 1)}, OFF_CPU if off_cpu else {}
    far = export("otlp-http", counts, {"maxRequestSize": "16Ki"}, timeline={busy: events}, **more)

    assert max(len(attempt.body) for attempt in far.attempts) <= 16 << 10
    assert sorted(t for each in far.profiles for t in each.samples[0][3]) == [START_NS, *times]
    assert totals(far.profiles) == {("spin",): counts[busy]}


def test_a_stack_that_can_never_fit_is_given_up_alone():
    counts = {stack("a"): 1, stack("x" * 20_000): 1, stack("b"): 1}
    far = export("otlp-http", counts, {"maxRequestSize": "16Ki"})

    assert totals(far.profiles) == {("a",): 1, ("b",): 1}
    assert (far.bench.report().reason, far.bench.metric("given_up_profiles_total")) == (
        "TooLarge",
        1,
    )


@pytest.mark.parametrize("compression", ["gzip", "zstd", "none"])
def test_each_compression_is_announced_and_unpacks(compression):
    [attempt] = export("otlp-http", None, {"compression": compression}).attempts
    assert attempt.headers.get("content-encoding", "none") == compression


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_stripped_function_arrives_as_one_and_an_early_frame_without_its_tag(protocol):
    first = Frame("app+0x1200", FrameKind.NATIVE, "/app", "c0ffee", 0x1204, size=64)
    frames = first, first._replace(offset=0x1230), first.tagged("the-tag")
    labels = process_labels("app", 1)
    far = export(protocol, {Stack((each,), labels): 2 for each in frames})
    assert totals(far.profiles) == {("app+0x1200",): 6}
    assert len(far.profiles[0].samples) == 2
