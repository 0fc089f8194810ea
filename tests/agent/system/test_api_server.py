"""What a real API server cannot be made to do, from a scripted one on loopback."""

import contextlib
import socket
import ssl
import threading

import pytest

from fleetprof.errors import BadInputError
from fleetprof.kube.errors import ApiError
from fleetprof_agent.system import api_server
from fleetprof_agent.system.api_server import ApiServer
from tools.localcluster.pki import Authority

OK = b"HTTP/1.1 200 OK\r\n\r\n"
EVENT = b'{"type": "ADDED", "object": {}}\n'


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    folder = tmp_path_factory.mktemp("account")
    Authority(folder / "pki").issue("server", "/CN=server", ["IP:127.0.0.1", "IP:::1"])
    (folder / "pki" / "token").write_text("secret\n")
    return folder / "pki"


@contextlib.contextmanager
def answering(account, answer, host="127.0.0.1", then_hang=False):
    """Gives a client, and the list that the request is put in."""
    tls, requests = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(account / "server.crt", account / "server.key")

    def serve():
        with contextlib.suppress(OSError), tls.wrap_socket(listener.accept()[0], True) as link:
            requests.append(link.recv(1 << 16))
            link.sendall(answer)
            if then_hang:
                link.recv(1)

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield ApiServer(host, listener.getsockname()[1], account), requests


def test_an_ipv6_address_works(account):
    with answering(account, OK + b'{"a": 1}', "::1") as (api, requests):
        assert api.get("/x", {"b": "c=d"}) == {"a": 1}
    assert requests[0].startswith(b"GET /x?b=c%3Dd HTTP/1.1\r\nHost: [::1]:")
    assert b"Authorization: Bearer secret\r\n" in requests[0]


def test_a_server_that_the_certificate_does_not_name_gets_no_token(account):
    with (
        answering(account, OK + b"{}", "127.0.0.2") as (api, requests),
        pytest.raises(ApiError, match="certificate"),
    ):
        api.get("/x")
    assert not requests


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (OK + b"[]", "not a JSON object"),
        (OK + b"<html>", "Expecting value"),
        (OK + b"[" * 50_000, "recursion"),
        (OK + b" " * 200_000, "over 100000 bytes"),
        (b"HTTP/1.1 502 Bad Gateway\r\n\r\nno upstream", "answered 502: no upstream"),
        (b"not HTTP\r\n", "no usable answer"),
    ],
    ids=range(6),
)
def test_a_bad_answer_is_an_error_that_says_why(account, monkeypatch, answer, cause):
    monkeypatch.setattr(api_server, "MAX_REPLY_BYTES", 100_000)
    with answering(account, answer) as (api, _), pytest.raises(ApiError, match=cause):
        api.get("/x")


def test_a_watch_drops_half_an_event_and_refuses_an_endless_one(account, monkeypatch):
    monkeypatch.setattr(api_server, "MAX_EVENT_BYTES", 1000)
    with answering(account, OK + EVENT + EVENT[:-5]) as (api, _), api.watch("/x", {}, 60) as events:
        assert len(list(events)) == 1
    with (
        answering(account, OK + b" " * 2000, then_hang=True) as (api, _),
        pytest.raises(ApiError, match="an event is over"),
        api.watch("/x", {}, 60) as events,
    ):
        next(events)


def test_a_missing_token_and_a_bad_port_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with pytest.raises(ApiError, match=f"cannot read {tmp_path}/token"):
        ApiServer.in_cluster(tmp_path).get("/x")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "https")
    with pytest.raises(BadInputError, match="KUBERNETES_SERVICE_PORT"):
        ApiServer.in_cluster(tmp_path)
