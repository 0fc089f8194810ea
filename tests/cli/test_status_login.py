"""How `fleetprof status` finds and logs in to the real API server, and what it says if it can't.

It runs in the test's own process, which spares each case the time to import the client.
"""

import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest

from fleetprof_cli.main import main
from fleetprof_client.kube import cluster as client
from tests.support.faulty_api import write_kubeconfig
from tests.support.policies import apply_policy
from tools.localcluster.cluster import API_SERVER_URL

ROOT = Path(__file__).parents[2]
EXEC_API = "client.authentication.k8s.io/v1"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Gives the exit code, and the one line on stderr or else all of stdout."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fleetprof", "status", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, error = capsys.readouterr()
        assert not error or re.fullmatch(r"fleetprof: [ -~]+\n", error), error
        return ending.value.code, error or out

    return run


@pytest.fixture(scope="module")
def token(cluster):
    """Of a user with no more than the role that the manual gives."""
    cluster.reset()
    apply_policy(cluster, "checkout")
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    [role] = re.findall(r"```yaml\n(apiVersion: rbac.*?)```", manual, re.DOTALL)
    cluster.kubectl("apply", "-f", "-", input=role)
    yield token_for(cluster, "viewer", "fleetprof-status")
    cluster.reset()


@pytest.fixture
def inside(cluster, token):
    with cluster.entered():
        yield


def token_for(cluster, account, role=None):
    cluster.kubectl("create", "serviceaccount", account)
    if role:
        binding = (f"--clusterrole={role}", f"--serviceaccount=default:{account}")
        cluster.kubectl("create", "clusterrolebinding", account, *binding)
    return cluster.kubectl("create", "token", account).stdout.strip()


def kubeconfig(cluster, path, **user):
    write_kubeconfig(path, API_SERVER_URL, "", cluster.folder / "pki" / "ca.crt")
    config = json.loads(path.read_text())
    config["users"][0]["user"] = user
    path.write_text(json.dumps(config))
    return path


def plugin(script):
    return {"apiVersion": EXEC_API, "command": "/bin/sh", "args": ["-c", script]}


def credential(token):
    body = {"apiVersion": EXEC_API, "kind": "ExecCredential", "status": {"token": token}}
    return f"echo '{json.dumps(body)}'"


def is_an_unobserved_policy(outcome):
    """No operator runs here, so this is what a login that works leads to."""
    return outcome[0] == 1 and outcome[1].endswith("No verdict: checkout.\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "/.kube/config does not exist"),
        (["deploy/web"], "Write NAME or pp/NAME"),
        (["pp/"], "Write NAME or pp/NAME"),
        (["--wait=10"], "--wait: '10' is not a duration"),
        (["--wait=1s", "--watch"], "choose one"),
        (["--kubeconfig=/"], "not a regular file"),
    ],
)
def test_bad_input_needs_no_cluster(run, arguments, words):
    code, message = run(*arguments)
    assert (code, words in message) == (2, True), message


@pytest.mark.parametrize(
    "text",
    [
        "",
        "just words",
        "users: [{name: u, user: {token: s3cret}",
        "current-context: c\ncontexts: [{name: c, context: {cluster: k, user: u}}]\n"
        "users: [{name: u, token: s3cret}]",
    ],
)
def test_a_broken_kubeconfig_is_named_but_not_quoted(run, tmp_path, text):
    (tmp_path / "config").write_text(text)
    code, message = run("--kubeconfig", tmp_path / "config")
    assert (code, f"cannot use the kubeconfig {tmp_path}/config" in message) == (2, True)
    assert "s3cret" not in message


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "no answer in time")])
def test_an_unreachable_or_silent_server_is_named(run, tmp_path, monkeypatch, listens, cause):
    monkeypatch.setattr(client, "_CONNECT_S", 0.2 if listens else 5)
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        if listens:
            bound.listen()
        server = f"https://127.0.0.1:{bound.getsockname()[1]}"
        code, message = run("--kubeconfig", write_kubeconfig(tmp_path / "config", server, "t"))
    assert code == 1
    assert re.search(f"cannot reach the API server at {server}: .*{cause}", message)


@pytest.mark.usefixtures("inside")
class TestOnTheApiServer:
    @pytest.mark.parametrize("name", ["pp/checkout", "profilingpolicy.fleetprof.dev/checkout"])
    def test_a_client_certificate_logs_in(self, run, cluster, name):
        assert is_an_unobserved_policy(run(name, "--kubeconfig", cluster.kubeconfig))

    def test_a_token_with_the_documented_role_logs_in(self, run, cluster, token, tmp_path):
        (tmp_path / ".kube").mkdir()
        kubeconfig(cluster, tmp_path / ".kube" / "config", token=token)
        assert is_an_unobserved_policy(run())

    def test_a_plugin_runs_again_when_its_token_is_refused(self, run, cluster, token, tmp_path):
        script = f"[ -e ran ] && {credential(token)} || {{ : >ran; {credential('expired')}; }}"
        path = kubeconfig(cluster, tmp_path / "config", exec=plugin(script))
        assert is_an_unobserved_policy(run("--kubeconfig", path))

    def test_a_plugin_that_fails_is_quoted(self, run, cluster, tmp_path):
        path = kubeconfig(cluster, tmp_path / "config", exec=plugin("echo log in >&2; exit 4"))
        code, message = run("--kubeconfig", path)
        assert code == 1
        assert re.search("the credential plugin .* failed: .*4. log in", message)

    def test_the_first_file_s_context_wins_unless_one_is_named(
        self, run, cluster, tmp_path, monkeypatch
    ):
        other = kubeconfig(cluster, tmp_path / "other", token="wrong")
        files = ("/nonexistent", os.devnull, cluster.kubeconfig, other)
        monkeypatch.setenv("KUBECONFIG", ":".join(map(str, files)))
        assert is_an_unobserved_policy(run())
        code, message = run("--context=test")
        assert (code, "does not accept the kubeconfig's credentials" in message) == (1, True)
        code, message = run("--context=tset")
        assert (code, message.endswith("--context takes: local, test\n")) == (2, True)

    def test_a_server_that_the_kubeconfig_does_not_trust_is_refused(self, run, token, tmp_path):
        code, message = run("--kubeconfig", write_kubeconfig(tmp_path / "c", API_SERVER_URL, token))
        assert (code, "certificate verify failed" in message) == (1, True)

    def test_an_unknown_policy_gets_the_nearest_name(self, run, cluster):
        assert run("chekout", "--kubeconfig", cluster.kubeconfig) == (
            2,
            'fleetprof: there is no ProfilingPolicy "chekout". Did you mean checkout?\n',
        )

    def test_a_missing_permission_is_named(self, run, cluster, tmp_path):
        path = kubeconfig(cluster, tmp_path / "config", token=token_for(cluster, "outsider"))
        code, message = run("--kubeconfig", path)
        assert (code, "permission to list profilingpolicies" in message) == (1, True)

        rule = ("--verb=list", "--resource=profilingpolicies,profilingnodes")
        cluster.kubectl("create", "clusterrole", "lister", *rule)
        path = kubeconfig(cluster, path, token=token_for(cluster, "lister", "lister"))
        code, message = run("--kubeconfig", path, "--watch")
        assert (code, "permission to watch profiling" in message) == (1, True)

    def test_a_missing_crd_is_named(self, run, cluster):
        crd = ROOT / "crds" / "profilingnodes.yaml"
        cluster.kubectl("delete", "-f", crd)
        try:
            code, message = run("--kubeconfig", cluster.kubeconfig)
        finally:
            cluster.kubectl("apply", "--server-side", "-f", crd)
            cluster.kubectl("wait", "--for=condition=Established", "-f", crd)
        assert (code, "CRDs are not installed" in message) == (1, True)
