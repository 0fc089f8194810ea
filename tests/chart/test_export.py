"""The chart's export values, as the real command reads them."""

import copy
import json
from pathlib import PurePath

import pytest

from fleetprof_agent.control import daemon
from fleetprof_cli.main import cli
from tests.support.chart import container, pod, render, template

OBSERVABILITY = [{"namespaceSelector": {"matchLabels": {"team": "observability"}}}]
OTEL = {"name": "otel", "protocol": "otlp-grpc", "endpoint": "https://otel.example"}
VALUES = {
    "agent": {"debuginfod": ["http://symbols.example:8002"], "podAnnotations": {"mine": "kept"}},
    "networkPolicy": {"agentEgress": {"enabled": True}},
    "export": {
        "cluster": "prod",
        "podLabels": ["example.com/team"],
        "tenants": True,
        "flushTimeout": "45s",
        "destinations": [
            OTEL
            | {"tls": {"caSecret": "ca", "clientSecret": "me", "serverName": "otel.test"}}
            | {"headersSecret": "123", "maxRequestSamples": 1_000_000, "timeout": "2m"},
            {"name": "z" * 40, "protocol": "otlp-http", "endpoint": "http://[::1]:4318/otlp/"}
            | {"compression": "zstd", "maxQueueSize": "32Ki", "maxRequestSize": "16Ki"},
            {"name": "pyro", "protocol": "pyroscope", "endpoint": "http://pyroscope:4040"}
            | {
                "headers": {"X-Scope-OrgID": "a"},
                "retryFor": "1h",
                "egress": {"to": OBSERVABILITY},
            },
        ],
    },
}


@pytest.fixture(scope="module")
def objects():
    return render(VALUES)


def volume_with(objects, path):
    mounts = container(objects, "agent")["volumeMounts"]
    [name] = [each["name"] for each in mounts if PurePath(path).is_relative_to(each["mountPath"])]
    [volume] = [each for each in pod(objects, "agent")["spec"]["volumes"] if each["name"] == name]
    return volume


@pytest.fixture
def settings(objects, tmp_path, monkeypatch):
    """The ConfigMap is put where the flag points, but under a folder of the test's."""
    arguments, started = container(objects, "agent")["args"], []
    [path] = [a.split("=")[1] for a in arguments if a.startswith("--export-config=")]
    config_map = objects[f"ConfigMap/{volume_with(objects, path)['configMap']['name']}"]
    (tmp_path / "config").write_text(config_map["data"][PurePath(path).name])
    monkeypatch.setattr(daemon, "run", started.append)
    monkeypatch.setattr("fleetprof_cli.commands.agent.configure_logging", lambda *_: None)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    cli.main([a.replace(path, str(tmp_path / "config")) for a in arguments], standalone_mode=False)
    return started[0].profiler.export.settings


def test_the_agent_takes_every_value(objects, settings):
    otel, zstd, pyro = settings.destinations
    assert (settings.cluster, settings.pod_labels) == ("prod", ("example.com/team",))
    assert (otel.address.port, otel.tls.server_name, otel.timeout_s) == (443, "otel.test", 120)
    assert (zstd.address, zstd.max_queue_bytes) == ((False, "::1", 4318, "/otlp"), 32 << 10)
    assert (pyro.headers, pyro.retry_for_s, settings.tenants) == (
        {"x-scope-orgid": "a"},
        3600,
        True,
    )
    grace_s = pod(objects, "agent")["spec"]["terminationGracePeriodSeconds"]
    assert grace_s > settings.flush_timeout_s == 45


def test_each_path_is_in_its_secret_which_only_root_can_read(objects, settings):
    otel = settings.destinations[0]
    paths = (otel.headers_dir, otel.tls.ca_file, otel.tls.cert_file, otel.tls.key_file)
    secrets = [volume_with(objects, path)["secret"] for path in paths]
    assert [each["secretName"] for each in secrets] == ["123", "ca", "me", "me"]
    assert [path.name for path in paths[1:]] == ["ca.crt", "tls.crt", "tls.key"]
    assert {(each["defaultMode"], each["optional"]) for each in secrets} == {(0o400, True)}


def test_a_change_replaces_the_agents_and_not_the_operator(objects):
    values = copy.deepcopy(VALUES)
    values["export"]["cluster"] = "staging"
    changed = render(values, major=4)
    assert pod(changed, "agent") != pod(objects, "agent")
    assert pod(changed, "operator") == pod(objects, "operator")
    assert pod(changed, "agent")["metadata"]["annotations"]["mine"] == "kept"


def test_egress_is_open_to_what_an_agent_needs(objects):
    rules = objects["NetworkPolicy/fleetprof-agent-egress"]["spec"]["egress"]
    peers = {port["port"]: rule.get("to") for rule in rules for port in rule["ports"]}
    assert peers.keys() == {53, 7443, 443, 6443, 4318, 4040, 8002}
    assert peers[4040] == OBSERVABILITY
    selector = peers[7443][0]["podSelector"]["matchLabels"]
    assert selector.items() <= pod(objects, "operator")["metadata"]["labels"].items()


def test_the_api_server_takes_the_objects(objects, cluster):
    names = ("DaemonSet/fleetprof-agent", "NetworkPolicy/fleetprof-agent-egress")
    items = [copy.deepcopy(objects[name]) for name in (*names, "ConfigMap/fleetprof-export")]
    for item in items:
        item["metadata"]["namespace"] = "default"
    body = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    said = cluster.kubectl("create", "--dry-run=server", "-f", "-", input=body).stdout
    assert said.count("created") == 3


@pytest.mark.parametrize("values", [{}, {"export": None, "networkPolicy": {"agentEgress": None}}])
def test_with_no_destination_the_pod_has_nothing_of_it(values):
    objects = render(values)
    assert "export" not in json.dumps([pod(objects, "agent"), list(objects)])


@pytest.mark.parametrize(
    ("destinations", "named"),
    [
        ([OTEL | {"endpoint": "otel:4317"}], "endpoint"),
        ([OTEL | {"endpoint": "https://me:pw@otel"}], "endpoint"),
        ([OTEL | {"endpoint": "https://otel:70000"}], "port"),
        ([OTEL | {"endpoint": "http://otel", "tls": {"caSecret": "ca"}}], "endpoint"),
        ([OTEL | {"compression": "zstd"}], "compression"),
        ([OTEL | {"headers": {"Host": "a"}}], "Host"),
        ([OTEL | {"maxQueueSize": "1Mi"}], "maxQueueSize"),
        ([OTEL | {"retryFor": "2h"}], "retryFor"),
        ([OTEL, OTEL], "twice"),
    ],
)
def test_what_would_stop_every_agent_is_refused_by_helm(destinations, named):
    run = template({"export": {"destinations": destinations}})
    assert (run.returncode, named in run.stderr) == (1, True)
