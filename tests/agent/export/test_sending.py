"""Receivers that refuse, stall, restart and ask for credentials."""

import base64
import email.utils
import logging
import os
import shutil
import time

import pytest

from fleetprof_agent.export import catch_up, sender, status
from tests.support.export_rules import totals
from tests.support.exporting import Bench, stack
from tests.support.receivers import BUSY, PROTOCOLS, STALL, TRICKLE, Partial, Refusal, receiver
from tests.support.waiting import wait_for
from tools.localcluster.pki import Authority

HTTP_CODES = dict.fromkeys((429, 502, 503, 504, 401, 403, 404))
HTTP_CODES |= {400: "Rejected", 413: "TooLarge", 500: "Rejected"}
GRPC_CODES = dict.fromkeys(("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE"))
GRPC_CODES |= dict.fromkeys(("UNAVAILABLE", "DATA_LOSS", "UNIMPLEMENTED"))
GRPC_CODES |= dict.fromkeys(("UNAUTHENTICATED", "PERMISSION_DENIED"))
GRPC_CODES |= dict.fromkeys(("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "INTERNAL"), "Rejected")
# For each refusal, the reason that it is given up with, or None if it must be retried.
REFUSALS = {
    "otlp-http": {Refusal(code): reason for code, reason in HTTP_CODES.items()},
    "pyroscope": {Refusal(code): reason for code, reason in (HTTP_CODES | {500: None}).items()},
    "otlp-grpc": {Refusal(0, code): reason for code, reason in GRPC_CODES.items()},
}


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_BACKOFF_S", 0.01)
    monkeypatch.setattr(sender, "_LONGEST_BACKOFF_S", 0.05)
    monkeypatch.setattr(catch_up, "_SHARE_OF_NODE", 1)
    monkeypatch.setattr(status, "_RETRYING_SHOWN_AFTER_S", 0)


@pytest.fixture(params=PROTOCOLS)
def far(request):
    with receiver(request.param) as running:
        yield running


@pytest.fixture
def http():
    with receiver("otlp-http") as running:
        yield running


def deliver(bench, *arguments, **options):
    """Waits until the profile is either accepted or given up."""
    bench.offer(*arguments, **options)
    bench.wait_until_sent()


def wait_for_failure(bench, reason):
    wait_for(lambda: bench.metric("failures_total", reason=reason), 60, reason)


def mount_secret(folder, version, **files):
    """As the kubelet writes one, and replaces it."""
    (folder / f"..{version}").mkdir(parents=True)
    for name, content in files.items():
        (folder / f"..{version}" / name).write_text(content)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..data_tmp").symlink_to(f"..{version}")
    (folder / "..data_tmp").rename(folder / "..data")


def test_a_request_is_given_up_only_where_the_fault_is_its_own(far):
    with Bench(far.destination()) as bench:
        for refusal, reason in REFUSALS[far.protocol].items():
            far.script.append(refusal._replace(words="the cause"))
            far.attempts.clear()
            deliver(bench)
            assert len(far.attempts) == (1 if reason else 2), refusal
            assert far.attempts[0].body == far.attempts[-1].body
            if reason:
                assert (bench.report().failed, bench.report().reason) == (True, reason)
                assert "the cause" in bench.report().message
        lost = sum(map(bool, REFUSALS[far.protocol].values()))
        assert bench.metric("given_up_profiles_total") == lost
        assert bench.metric("accepted_profiles_total") == len(far.profiles)


def test_a_wait_that_is_asked_for_is_kept_even_while_stopping(far):
    far.script.append(Refusal(429, "RESOURCE_EXHAUSTED", wait_s=1))
    with Bench(far.destination(), flushTimeout="1m") as bench:
        bench.offer()

    first, second = far.attempts
    assert second.at_s - first.at_s >= 1
    assert len(far.profiles) == 1


def test_a_wait_can_be_a_date_and_one_beyond_the_flush_holds_nothing_up(http):
    date = email.utils.formatdate(time.time() + 600, usegmt=True)
    http.script.append(Refusal(503, headers=[("Retry-After", date)]))
    with Bench(http.destination(), flushTimeout="2m") as bench:
        bench.offer()

    assert (len(http.attempts), bench.metric("given_up_profiles_total")) == (1, 0)


@pytest.mark.parametrize("far", PROTOCOLS[:2], indirect=True)
def test_a_partial_success_is_counted_and_not_sent_again(far):
    far.script += [Partial(0, "only a warning"), Partial(1, "b is too old")]
    with Bench(far.destination()) as bench:
        deliver(bench)
        assert not bench.report().failed
        deliver(bench, {stack("f", process=name): 1 for name in "bcd"})

        assert "gave up 1 profile for" in bench.report().message
        assert "b is too old" in bench.report().message
        assert (len(far.attempts), bench.metric("accepted_profiles_total")) == (4, 3)


def test_nothing_is_lost_or_doubled_across_a_receivers_restart(far):
    with Bench(far.destination()) as bench:
        deliver(bench, {stack("0"): 1})
        far.stop()
        for name in "123":
            bench.offer({stack(name): 1})
        wait_for_failure(bench, "Unreachable")
        assert (bench.report().failed, bench.report().reason) == (False, "Retrying")
        far.start()
        deliver(bench, {stack("4"): 1})

        in_order = sorted(far.profiles, key=lambda each: each.start_ns)
        assert [each.samples[0][0] for each in in_order] == [(name,) for name in "01234"]
        assert bench.report().reason == "Exporting"


def test_an_outage_that_outlasts_retry_for_is_a_failure_until_it_ends_and_loses_nothing(http):
    http.stop()
    with Bench(http.destination(retryFor="1s")) as bench:
        bench.offer()
        wait_for(lambda: bench.report().failed, 60)
        assert bench.report().reason == "Unreachable"
        assert "Check its endpoint" in bench.report().message
        http.start()
        bench.wait_until_sent()
        assert (bench.report().reason, len(http.profiles)) == ("Exporting", 1)


def test_an_expired_token_is_a_failure_at_once_and_loses_nothing(far):
    far.fault = Refusal(401, "UNAUTHENTICATED", "token expired")
    with Bench(far.destination()) as bench:
        bench.offer()
        wait_for(lambda: bench.report().failed, 60)
        assert bench.report().reason == "Unauthorized"
        assert "token expired" in bench.report().message
        far.fault = None
        bench.wait_until_sent()
        assert (bench.report().reason, len(far.profiles)) == ("Exporting", 1)


def test_a_loss_shows_until_the_destination_works_again(http):
    http.script.append(Refusal(400))
    with Bench(http.destination()) as bench:
        deliver(bench)
        assert bench.report(interval_s=0).reason == "Rejected"
        deliver(bench)
        assert bench.report(interval_s=100).failed
        assert not bench.report(interval_s=0).failed


def test_a_request_that_is_always_put_off_holds_up_no_other():
    class Choosy:
        def take(self, _protocol, _body, profiles):
            return BUSY if ("bad",) in totals(profiles) else None

    with receiver("otlp-http", backend=Choosy()) as far, Bench(far.destination()) as bench:
        bench.offer({stack("bad"): 1})
        bench.offer({stack("good"): 1})
        far.wait(lambda: far.profiles)
        far.backend = None
        bench.wait_until_sent()
    assert totals(far.profiles) == {("good",): 1, ("bad",): 1}


def test_a_stalled_destination_fills_only_its_own_bounded_queue_and_gets_all_in_the_end(far):
    far.fault = STALL
    limits = {"maxQueueSize": "64Ki", "maxRequestSize": "32Ki", "timeout": "2m"}
    names = [os.urandom(4000).hex() for _ in range(40)]
    with (
        receiver("otlp-http") as other,
        Bench(far.destination("stalled", **limits), other.destination()) as bench,
    ):
        for name in names:
            bench.offer({stack(name): 1})
            far.wait(lambda: far.attempts)
            assert bench.metric("queue_bytes", destination="stalled") <= 64 << 10
        other.wait(lambda: len(other.profiles) == len(names))
        assert len(far.attempts) == 1
        far.stop()
        far.fault = None
        far.start()
        bench.wait_until_sent()

    assert totals(far.profiles) == {(name,): 1 for name in names}


@pytest.mark.parametrize(
    ("far", "fault"), [("otlp-grpc", STALL), ("otlp-http", TRICKLE)], indirect=["far"]
)
def test_an_answer_that_never_ends_times_out(far, fault):
    far.script.append(fault)
    with Bench(far.destination(timeout="1s")) as bench:
        deliver(bench)
        assert bench.metric("failures_total", reason="TimedOut") >= 1
        assert len({each.id for each in far.profiles}) == 1


def test_stopping_leaves_to_the_next_agent_what_a_receiver_stalls_on(http, tmp_path):
    http.fault = STALL
    with Bench(http.destination(timeout="2m"), folder=tmp_path) as bench:
        bench.offer()
        bench.offer()
        http.wait(lambda: http.attempts)
    assert bench.metric("given_up_profiles_total") == 0
    with receiver("otlp-http") as far, Bench(far.destination(), folder=tmp_path) as bench:
        bench.wait_until_sent()
    assert len(far.profiles) == 2


def test_with_no_store_a_tenant_displaces_no_cluster_policy_and_hears_no_receivers_words(http):
    http.fault = BUSY._replace(words="pod vault-0 is over its quota")
    limits = {"maxQueueSize": "64Ki", "maxRequestSize": "32Ki"}
    with Bench(http.destination(**limits), tenants=True) as bench:
        (bench.folder / "profiles").write_text("in the way")
        with pytest.raises(OSError, match="Not a directory"):
            bench.offer({stack("first"): 1})
        wait_for_failure(bench, "Unavailable")
        for _ in range(30):
            with pytest.raises(OSError, match="Not a directory"):
                bench.offer({stack(os.urandom(4000).hex()): 1}, "shop/own")
        assert "vault-0" in bench.report().message
        assert (bench.report().failed, bench.report("shop/own").failed) == (False, True)
        assert "vault-0" not in bench.report("shop/own").message
        http.fault = None
        bench.wait_until_sent()
        assert ("first",) in totals(http.profiles)
        assert len(http.profiles) + bench.metric("given_up_profiles_total") == 31


def test_headers_follow_their_secret_and_are_never_repeated(far, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    basic = f"Basic {base64.b64encode(b'me:hunter2').decode()}"
    options = {"headersDir": str(tmp_path), "headers": {"X-Scope-OrgID": "shop"}}
    said = []
    with Bench(far.destination(**options)) as bench:
        bench.offer()
        wait_for_failure(bench, "CredentialsUnreadable")
        mount_secret(tmp_path, 1, Authorization="Bearer s3cret\nInjected: yes")
        wait_for(lambda: "one line" in bench.report().message)
        said.append(bench.report().message)
        assert not far.attempts
        mount_secret(tmp_path, 2, Authorization="Bearer s3cret\n")
        far.wait(lambda: not bench.metric("queue_bytes"))
        mount_secret(tmp_path, 3, Authorization=basic)
        far.fault = Refusal(401, "UNAUTHENTICATED", f"{basic[6:]} has the password hunter2")
        bench.offer()
        wait_for_failure(bench, "Unauthorized")
        said.append(bench.report().message)

    assert [each.headers["authorization"] for each in far.attempts[:2]] == ["Bearer s3cret", basic]
    assert far.attempts[0].headers["x-scope-orgid"] == "shop"
    assert "[redacted] has the password [redacted]" in said[-1]
    everything = repr([said, [vars(record) for record in caplog.records]])
    assert "Unauthorized" in everything
    assert not any(each in everything for each in ("s3cret", "hunter2", basic[6:]))


@pytest.mark.parametrize("status", [302, 307])
def test_neither_a_redirect_nor_a_proxy_setting_takes_a_request_elsewhere(
    http, status, monkeypatch
):
    with receiver("otlp-http") as elsewhere:
        url = elsewhere.destination()["endpoint"]
        monkeypatch.setenv("http_proxy", url)
        monkeypatch.setenv("no_proxy", "")
        http.fault = Refusal(status, headers=[("Location", f"{url}/v1development/profiles")])
        with Bench(http.destination()) as bench:
            bench.offer()
            wait_for_failure(bench, "Redirected")
    assert (bench.report().reason, elsewhere.attempts) == ("Redirected", [])


@pytest.mark.parametrize("protocol", PROTOCOLS[:2])
def test_tls_checks_both_ends_and_follows_rotated_files(protocol, tmp_path):
    ours, foreign = Authority(tmp_path / "ours"), Authority(tmp_path / "foreign")
    server = ours.issue("server", "/CN=server", ["DNS:collector.test"])
    files = {key: str(tmp_path / key) for key in ("caFile", "certFile", "keyFile")}

    def install(trusted, signer):
        client = signer.issue("client", "/CN=agent")
        sources = (trusted.root.certificate, client.certificate, client.key)
        for source, path in zip(sources, files.values(), strict=True):
            os.replace(shutil.copy(source, tmp_path / "new"), path)

    def fails_thrice_more():
        goal = bench.metric("failures_total") + 3
        wait_for(lambda: bench.metric("failures_total") >= goal, 60)

    with receiver(protocol, (ours.root.certificate, server.key, server.certificate)) as far:
        install(foreign, ours)
        with Bench(far.destination(tls=files | {"serverName": "collector.test"})) as bench:
            bench.offer()
            wait_for_failure(bench, "TLSFailed")
            install(foreign, foreign)
            install(ours, foreign)
            fails_thrice_more()
            assert not far.attempts
            install(ours, ours)
            far.wait(lambda: far.profiles)
        with Bench(far.destination(tls=files)) as bench:
            bench.offer()
            wait_for_failure(bench, "TLSFailed")
        assert len(far.attempts) == 1
