import io
import threading

import pytest

from fleetprof.errors import BadInputError
from fleetprof.symbols import debuginfod
from fleetprof.symbols.debuginfod import Debuginfod, DebuginfodError, Limits, checked_url
from tests.support.debug_files import bucket


@pytest.fixture
def server(tmp_path):
    for folder, content in (("", b"right"), ("wrong/", b"a wrong file")):
        path = tmp_path / f"{folder}buildid/abcd/debuginfo"
        path.parent.mkdir(parents=True)
        path.write_bytes(content)
    with bucket(tmp_path) as server:
        yield server


def fetch(client, build_id="abcd"):
    file = io.BytesIO()
    return client.fetch(build_id, file, lambda: file.read() == b"right")


def reply(raw):
    return lambda handler: handler.wfile.write(raw)


def test_servers_are_tried_until_one_has_the_right_file(server):
    assert fetch(Debuginfod([f"{server.url}/{each}" for each in ("empty", "wrong", "", "unasked")]))
    assert [path.split("/")[1] for path in server.requests] == ["empty", "wrong", "buildid"]


@pytest.mark.parametrize("status", [403, 404])
def test_a_miss_is_remembered_for_a_while(server, status, monkeypatch):
    server.fault = lambda handler: handler.send_error(status)
    client = Debuginfod([server.url])
    assert [fetch(client), fetch(client), len(server.requests)] == [False, False, 1]
    monkeypatch.setattr(debuginfod, "MISS_RETRY_S", 0)
    assert [fetch(client, "1234"), fetch(client, "1234"), len(server.requests)] == [False, False, 3]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (reply(b"HTTP/1.0 503 Busy\r\n\r\n"), "answered 503"),
        (reply(b"nonsense\r\n"), "not sound HTTP"),
        (reply(b"HTTP/1.0 200 OK\r\nContent-Length: 9\r\n\r\nright"), "cut off"),
        (reply(b"HTTP/1.0 302 Found\r\nLocation: ftp://127.0.0.1:0/\r\n\r\n"), "another protocol"),
    ],
    ids=["busy", "nonsense", "cut off", "redirect"],
)
def test_a_server_that_fails_is_rested(server, fault, words):
    server.fault, client = fault, Debuginfod([server.url])
    for build_id in ("abcd", "1234"):
        with pytest.raises(DebuginfodError, match=words):
            fetch(client, build_id)
    assert len(server.requests) == 1


def test_a_silent_server_times_out(server):
    done = threading.Event()
    server.fault = lambda _: done.wait(120)
    with pytest.raises(DebuginfodError, match="timed out"):
        fetch(Debuginfod([server.url], Limits(silence_s=0.05)))
    done.set()


@pytest.mark.parametrize(
    ("header", "limits", "words"),
    [
        (b"Content-Length: 9999999999\r\n", Limits(), "larger than 512 MB"),
        (b"", Limits(max_bytes=1 << 20), "larger than 1 MB"),
        (b"", Limits(total_s=0), "takes more than"),
    ],
)
def test_an_endless_reply_is_cut_short(server, header, limits, words):
    def endless(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n" + header + b"\r\n")
        while True:
            handler.wfile.write(bytes(1 << 16))

    server.fault = endless
    with pytest.raises(DebuginfodError, match=words):
        fetch(Debuginfod([server.url], limits))


def test_a_redirect_is_followed(server, tmp_path):
    with bucket(tmp_path / "nothing") as front:
        location = f"{server.url}/buildid/abcd/debuginfo".encode()
        front.fault = reply(b"HTTP/1.0 302 Found\r\nLocation: %s\r\n\r\n" % location)
        assert fetch(Debuginfod([front.url]))


@pytest.mark.parametrize("build_id", ["", "../../secret", "abc", "ABCD"])
def test_only_a_build_id_is_ever_asked_for(server, build_id):
    assert (fetch(Debuginfod([server.url]), build_id), server.requests) == (False, [])


@pytest.mark.parametrize(
    "url",
    ["host", "file:///x", "http://", "http://h:x", "http://h?a", "http://u:p@h", "http://a b"],
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(BadInputError, match="--debuginfod"):
        checked_url(url)
