"""Flags that don't fit together, and a kubeconfig's proxy-url and tls-server-name."""

import asyncio
import contextlib
import json
import socket
import threading

import pytest
from click.testing import CliRunner

from fleetprof.errors import BadInputError, FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof_agent.control.trust import TlsOptions, Trust
from fleetprof_cli.commands import agent, operator
from tests.support.faulty_api import write_kubeconfig
from tests.support.relay import Relay

OWN_CA = "--namespace=n --ca-secret=s --ca-configmap=c --tls-name=t"
OUTSIDE_A_POD = dict.fromkeys(("POD_NAMESPACE", "POD_NAME", "POD_IP", "KUBERNETES_SERVICE_HOST"))


@pytest.mark.parametrize(
    ("module", "flags", "words"),
    [
        (operator, OWN_CA, "--ca-secret needs --agent-service-account"),
        (operator, f"{OWN_CA} --tls-dir=/d", "not both"),
        (operator, f"{OWN_CA} --ca-lifetime=3h", "six times"),
        (operator, "--ca-secret=s", "needs --ca-configmap"),
        (operator, "--agent-service-account=a", "needs TLS"),
        (operator, "--lease=l", "needs --namespace"),
        (operator, "--lease=../l --namespace=n", "--lease must be a name"),
        (operator, "--lease=l --advertise-address=here", "must be an IP"),
        (agent, "--token-file=/t", "--token-file needs TLS"),
        (agent, "--operator=operator.invalid:7443", "not a loopback address"),
        (agent, "--ca-configmap=c", "must be NAMESPACE/NAME"),
        (agent, "--ca-configmap=n/c --ca-file=/f", "not both"),
    ],
)
def test_flags_that_do_not_fit_are_refused(module, flags, words):
    error = CliRunner().invoke(module.command, flags.split(), env=OUTSIDE_A_POD).exception
    assert isinstance(error, BadInputError)
    assert words in str(error)


@pytest.mark.parametrize("content", ["", "junk\u00e9"])
def test_an_agent_never_dials_without_a_ca_or_with_a_broken_token(tmp_path, content):
    (tmp_path / "file").write_text(content)
    trust = Trust(TlsOptions("name", None, tmp_path / "file", tmp_path / "file"), None)
    with pytest.raises(FleetprofError, match="holds no PEM certificate"):
        asyncio.run(trust.authorities())
    with pytest.raises(FleetprofError, match="holds no token"):
        trust.token()


class Tunnel(Relay):
    """An HTTP proxy that leads to the API server, whatever it is asked for."""

    def __init__(self, cluster):
        self.silent = False
        self._connect = lambda: socket.create_connection(("127.0.0.1", 6443))
        with cluster.entered():
            self._listener = socket.create_server(("127.0.0.1", 0))
            threading.Thread(target=self._accept, daemon=True).start()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def _carry(self, near):
        near.recv(4096)
        near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        super()._carry(near)


def test_the_kubeconfig_s_proxy_and_server_name_are_used(site, with_kube, tmp_path):
    token, authority = site.token(None, None, "operator"), site.cluster.folder / "pki" / "ca.crt"
    path = write_kubeconfig(tmp_path / "config", "https://127.0.0.2:1", token, authority)

    def version(settings):
        config = json.loads(path.read_text())
        config["clusters"][0]["cluster"] |= settings
        path.write_text(json.dumps(config))
        return with_kube(lambda kube: kube.request("GET", "/version"), path)

    with contextlib.closing(Tunnel(site.cluster)) as tunnel:
        with pytest.raises(ApiError, match="IP address mismatch"):
            version({"proxy-url": tunnel.url})
        assert version({"tls-server-name": "kubernetes.default.svc"})["major"] == "1"
