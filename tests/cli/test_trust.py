"""The command, the operator and the agent reach the API server just where kubectl does.

The certificates lack what Python 3.13 demands by default, so run on that, each case tests it too.
"""

import asyncio
import base64
import contextlib
import json
from types import SimpleNamespace

import pytest

from fleetprof.errors import FleetprofError
from fleetprof_agent.system.api_server import ApiServer
from fleetprof_client.kube.cluster import Cluster
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.kube.client import POLICIES, Kube
from fleetprof_operator.metrics import Metrics
from tests.support.front import Certificate, proxy_to, tls_front
from tests.support.operator import Operator
from tests.support.policies import apply_policy
from tests.support.waiting import wait_for
from tools import host

ROOT = Certificate("root")
INTERMEDIATE = Certificate("intermediate", ROOT)
HERE = ["127.0.0.1"]
PINNED = Certificate("api", INTERMEDIATE, HERE)
NAMED = Certificate("api", INTERMEDIATE, ["api.test"])
BY_NAME = {"tls-server-name": "api.test"}
PASSWORD = b"Basic " + base64.b64encode(b"ada:p@ss")
CLOSED = "127.0.0.1:1"
# The server's certificate, the kubeconfig's CA, its other settings, and whether that will do.
CASES = {
    "root": (Certificate("api", ROOT, HERE), ROOT, {}, True),
    "intermediate": (PINNED, INTERMEDIATE, {}, True),
    "pinned": (PINNED, PINNED, {}, True),
    "another CA": (PINNED, Certificate("intermediate", ROOT), {}, False),
    "another name": (NAMED, INTERMEDIATE, {}, False),
    "server name": (NAMED, INTERMEDIATE, BY_NAME, True),
    "wrong server name": (PINNED, INTERMEDIATE, BY_NAME, False),
    "common name only": (Certificate("api.test", ROOT, []), ROOT, BY_NAME, False),
    "insecure": (NAMED, None, {"insecure-skip-tls-verify": True}, True),
    "proxy": (NAMED, INTERMEDIATE, BY_NAME | {"proxy-url": True}, True),
}


@pytest.fixture(scope="module")
def token(cluster):
    cluster.reset()
    cluster.kubectl("create", "serviceaccount", "trusting")
    binding = ("--clusterrole=cluster-admin", "--serviceaccount=default:trusting")
    cluster.kubectl("create", "clusterrolebinding", "trusting", *binding)
    yield cluster.kubectl("create", "token", "trusting").stdout.strip()
    cluster.kubectl("delete", "clusterrolebinding/trusting", "serviceaccount/trusting")
    cluster.reset()


@pytest.fixture
def site(request, cluster, token, tmp_path, monkeypatch):
    certificate, authority, settings, works = CASES[request.param]
    # kubectl takes neither for a loopback address, and lets neither overrule a proxy-url.
    for name in ("https_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://{CLOSED}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1" if "proxy-url" in settings else "other.test")
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(tls_front(cluster, certificate.server_context(tmp_path / "key")))
        entry = {"server": f"https://127.0.0.1:{port}"} | settings
        if authority:
            (tmp_path / "ca.crt").write_bytes("# Café\r\n".encode() + authority.pem)
            entry["certificate-authority"] = str(tmp_path / "ca.crt")
        if "proxy-url" in settings:
            proxy = stack.enter_context(proxy_to(cluster, port, PASSWORD))
            entry["proxy-url"] = f"http://ada:p%40ss@127.0.0.1:{proxy}"
            entry["server"] = f"https://{CLOSED}"
        config = {
            "clusters": [{"name": "c", "cluster": entry}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "c",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        (tmp_path / "token").write_text(token)
        yield SimpleNamespace(config=str(tmp_path / "config"), port=port, works=works)


def outcome(works):
    refused = pytest.raises(FleetprofError, match=r"(?i)certificate|hostname")
    return contextlib.nullcontext() if works else refused


@pytest.mark.parametrize("site", CASES, indirect=True)
def test_kubectl_agrees_with_the_cases(cluster, site):
    argv = [cluster.binaries.kubectl, f"--kubeconfig={site.config}", "get", "--raw", POLICIES.path]
    run = host.run(cluster.command(argv), check=False)
    assert (run.returncode == 0, "x509" in run.stderr) == (site.works, not site.works), run.stderr


@pytest.mark.parametrize("site", CASES, indirect=True)
def test_the_command(cluster, site):
    with cluster.entered(), outcome(site.works):
        assert next(Cluster(site.config, None).pages("profilingpolicies")).resource_version


@pytest.mark.parametrize("site", CASES, indirect=True)
def test_the_operators_requests(cluster, site):
    async def ask():
        kube = Kube(Credentials(site.config), Metrics())
        try:
            return await kube.request("GET", POLICIES.path)
        finally:
            await kube.close()

    with cluster.entered(), outcome(site.works):
        assert asyncio.run(ask())["kind"] == "ProfilingPolicyList"


@pytest.mark.parametrize("site", ["proxy"], indirect=True)
def test_the_operators_watches(cluster, site):
    """They are kopf's. With no list for five minutes, only they can bring the news."""
    with Operator(cluster, "--resync=5m", kubeconfig=site.config):
        apply_policy(cluster, "watched")
        wait_for(lambda: cluster.get("pp", "watched")["status"]["observedGeneration"] == 1)


@pytest.mark.parametrize("site", [name for name in CASES if not CASES[name][2]], indirect=True)
def test_the_agent(cluster, site, tmp_path):
    with cluster.entered(), outcome(site.works):
        assert ApiServer("127.0.0.1", site.port, tmp_path).get("/api/v1/pods")["kind"] == "PodList"
