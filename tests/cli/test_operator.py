"""`fleetprof operator`: how it refuses to start, and how it stops."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.faulty_api import write_kubeconfig
from tests.support.waiting import wait_for
from tools.localcluster.cluster import API_SERVER_URL

ANY_PORTS = ["--listen=127.0.0.1:0", "--metrics-address=127.0.0.1:0"]
OPERATOR = [sys.executable, "-m", "fleetprof_cli", "operator", *ANY_PORTS]


def refusal(argv, code, kubeconfig="/nonexistent/kubeconfig"):
    environment = os.environ | {"KUBECONFIG": str(kubeconfig)}
    done = subprocess.run(
        argv, capture_output=True, text=True, env=environment, timeout=120, check=False
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (code, 1), done.stderr
    return done.stderr


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--listen=0.0.0.0:7443", "not a loopback address"),
        ("--metrics-address=9440", "HOST:PORT"),
        ("--grace=120", "--grace: '120' is not a duration"),
        ("--heartbeat=1h", "--heartbeat must be from 1s to 5m"),
        ("--log-level=info", "/nonexistent/kubeconfig does not exist"),
    ],
)
def test_bad_input_gets_one_line(flag, words):
    assert words in refusal([*OPERATOR, flag], 2)


def test_an_unreachable_api_server_gets_one_line(tmp_path, closed_port):
    kubeconfig = write_kubeconfig(tmp_path / "config", f"https://127.0.0.1:{closed_port}", "t")
    assert f"cannot reach the API server at https://127.0.0.1:{closed_port}" in refusal(
        OPERATOR, 1, kubeconfig
    )


def test_a_port_in_use_gets_one_line(tmp_path, closed_port):
    kubeconfig = write_kubeconfig(tmp_path / "config", f"https://127.0.0.1:{closed_port}", "t")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        message = refusal([*OPERATOR, f"--listen={address}"], 1, kubeconfig)
    assert f"cannot listen on {address} for agents: Address already in use" in message


def test_a_missing_permission_gets_one_line(cluster, tmp_path):
    cluster.kubectl("create", "serviceaccount", "powerless")
    token = cluster.kubectl("create", "token", "powerless").stdout.strip()
    authority = cluster.folder / "pki" / "ca.crt"
    kubeconfig = write_kubeconfig(tmp_path / "config", API_SERVER_URL, token, authority)
    message = refusal(cluster.command(OPERATOR), 1, kubeconfig)
    assert "lacks a permission" in message
    assert 'cannot list resource "profilingnodes"' in message


def test_a_missing_crd_gets_one_line(cluster, pytestconfig):
    crd = pytestconfig.rootpath / "crds" / "profilingnodes.yaml"
    cluster.kubectl("delete", "-f", crd)
    try:
        message = refusal(cluster.command(OPERATOR), 1, cluster.kubeconfig)
    finally:
        cluster.kubectl("apply", "--server-side", "-f", crd)
        cluster.kubectl("wait", "--for=condition=Established", "-f", crd)
    assert "CRDs are not installed" in message


def test_sigterm_ends_it_with_code_0_and_only_json_in_the_log(cluster, tmp_path):
    log = tmp_path / "log"
    argv = cluster.command([*OPERATOR, "--kubeconfig", cluster.kubeconfig, "--log-level=debug"])
    with log.open("w") as stderr, subprocess.Popen(argv, stderr=stderr) as process:
        try:
            wait_for(lambda: log.read_text().count("Starting the watch-stream") == 4, timeout_s=60)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [record for record in records if record["level"] in ("warning", "error")] == []
    assert records[-1]["message"] == "stopped"
