import contextlib
import http.client
import json
import socket
import subprocess
import sys

import pytest
from prometheus_client import CollectorRegistry, Counter

from fleetprof.daemon.address import parse_address, parse_loopback_address
from fleetprof.daemon.probes import ProbeServer
from fleetprof.errors import BadInputError, FleetprofError


@pytest.mark.parametrize("text", ["127.0.0.1:7443", "127.8.8.8:1", "[::1]:7443", "localhost:0"])
def test_a_loopback_address_is_read_back_as_written(text):
    assert str(parse_loopback_address(text)) == text


@pytest.mark.parametrize("text", [":7443", "[::]:1", "192.0.2.1:1", "127.0.0.1.example:1"])
def test_any_other_is_refused_for_the_control_channel(text):
    with pytest.raises(BadInputError, match="not a loopback address"):
        parse_loopback_address(text)


@pytest.mark.parametrize("text", ["", "7443", "a:", "a:65536", "::1:7443", "[1]:2", "http://a:1"])
def test_a_malformed_address_is_refused(text):
    with pytest.raises(BadInputError):
        parse_address(text)


def logged(format):
    program = f"""
import logging
from fleetprof.daemon.logs import configure_logging
configure_logging("info", {format!r})
logging.debug("hidden")
logging.warning("two\\nlines", extra={{"node": "a b\\n", "count": 3}})
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    [line] = done.stderr.decode().splitlines()
    return line


def test_a_record_is_one_line_with_its_extra_fields():
    record = json.loads(logged("json"))
    assert {"level": "warning", "message": "two\nlines", "count": 3}.items() <= record.items()
    assert logged("text").endswith(r'WARNING two\nlines node="a b\n" count=3')


def get(server, path):
    with contextlib.closing(http.client.HTTPConnection(*server.address)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_probes_answer_beside_an_idle_client_and_free_the_port_on_close():
    registry = CollectorRegistry()
    Counter("ticks", "Ticks.", registry=registry).inc(3)
    server = ProbeServer(
        parse_address("127.0.0.1:0"), registry, lambda: None, lambda: "still starting"
    )
    with contextlib.closing(server), socket.create_connection(server.address):
        assert get(server, "/healthz") == (200, "ok\n")
        assert get(server, "/readyz?verbose") == (503, "still starting\n")
        assert "ticks_total 3.0" in get(server, "/metrics")[1]
        assert get(server, "/other")[0] == 404
        with pytest.raises(FleetprofError, match="Address already in use"):
            ProbeServer(server.address, registry, lambda: None, lambda: None)
    with pytest.raises(ConnectionRefusedError):
        get(server, "/healthz")
