"""Each container's arguments and environment, read by the real command up to the daemon's start."""

import importlib

import pytest

from fleetprof_cli.main import cli
from tests.support.chart import container, pod, render

DAEMONS = {"operator": "fleetprof_operator.app", "agent": "fleetprof_agent.control.daemon"}
FIELDS = {
    "metadata.namespace": "profiling",
    "metadata.name": "pod-1",
    "status.podIP": "192.0.2.1",
    "spec.nodeName": "worker-1",
}
# Each value, unlike its default, and the flag that it must become.
CHANGED = {
    "operator": [
        ("tenants", "rates", [7, 9973], "--tenant-rates=7,9973"),
        ("tenants", "maxDepth", 512, "--tenant-max-depth=512"),
        ("tenants", "maxCPUTax", "0.25%", "--tenant-max-cpu-tax=0.25%"),
        ("tenants", "maxTargetSlowdown", "2%", "--tenant-max-target-slowdown=2%"),
        ("tenants", "maxPolicies", 0, "--tenant-max-policies=0"),
        ("tenants", "minInterval", "1m", "--tenant-min-interval=1m"),
        ("tenants", "maxStacks", 1048576, "--tenant-max-stacks=1048576"),
        ("operator", "extraArgs", ["--grace=5m"], "--grace=5m"),
    ],
    "agent": [
        ("agent", "cgroupRoot", "/a: b.slice", "--cgroup-root=/a: b.slice"),
        ("agent", "maxNodeTax", "100%", "--max-node-tax=100%"),
        ("agent", "maxMapMemory", "1Gi", "--max-map-memory=1Gi"),
        ("agent", "maxProfileDisk", "2Gi", "--max-profile-disk=2Gi"),
        ("agent", "maxCacheDisk", "3Gi", "--max-cache-disk=3Gi"),
        ("agent", "debuginfod", ["http://127.0.0.1:8002"], "--debuginfod=http://127.0.0.1:8002"),
    ],
}


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.fixture(scope="module")
def changed():
    values = {"excludedNamespaces": ["vault", "123"], "tls": {"secretName": "mine"}, "ipv6": True}
    values |= {"logLevel": "debug", "logFormat": "text"}
    for section, key, value, _ in CHANGED["operator"] + CHANGED["agent"]:
        values.setdefault(section, {})[key] = value
    return render(values)


@pytest.fixture
def options(monkeypatch):
    """What the daemon would be started with."""

    def read(objects, component):
        spec, started = container(objects, component), []
        with monkeypatch.context() as patch:
            patch.setattr(importlib.import_module(DAEMONS[component]), "run", started.append)
            patch.setattr(f"fleetprof_cli.commands.{component}.configure_logging", lambda *_: None)
            patch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            for variable in spec["env"]:
                field = variable["valueFrom"]["fieldRef"]["fieldPath"]
                patch.setenv(variable["name"], FIELDS[field])
            cli.main(spec["args"], standalone_mode=False)
        [found] = started
        return found

    return read


def flags(objects, component):
    return dict(word.split("=", 1) for word in container(objects, component)["args"][1:])


def volume_at(objects, component, path):
    [name] = [
        m["name"] for m in container(objects, component)["volumeMounts"] if m["mountPath"] == path
    ]
    [volume] = [v for v in pod(objects, component)["spec"]["volumes"] if v["name"] == name]
    return volume


def test_the_two_daemons_agree_with_each_other_and_the_objects(default, options):
    operator, agent = options(default, "operator"), flags(default, "agent")
    channel = operator.channel
    port, fetch = default["Service/fleetprof-operator"]["spec"]["ports"]
    assert (fetch["name"], fetch["targetPort"]) == ("fetch", "fetch")
    assert f"ConfigMap/{operator.fetch.nodes_configmap}" in default
    assert agent["--operator"] == f"fleetprof-operator.profiling.svc:{port['port']}"
    assert agent["--tls-name"] == channel.tls_name
    assert agent["--ca-configmap"] == f"{channel.namespace}/{channel.ca_configmap}"
    assert {f"ConfigMap/{channel.ca_configmap}", f"Secret/{channel.ca_secret}"} <= default.keys()
    assert pod(default, "agent")["spec"]["serviceAccountName"] == channel.service_account
    assert f"DaemonSet/{flags(default, 'operator')['--agent-daemonset']}" in default
    assert (operator.lease.identity, operator.lease.advertised_host) == ("pod-1", "192.0.2.1")

    folder, _, name = agent["--token-file"].rpartition("/")
    [source] = volume_at(default, "agent", folder)["projected"]["sources"]
    token = source["serviceAccountToken"]
    assert (token["path"], token["audience"]) == (name, channel.audience)
    assert "hostPath" in volume_at(default, "agent", str(options(default, "agent").state_dir))


@pytest.mark.parametrize("component", DAEMONS)
def test_each_port_is_one_that_is_listened_on(default, component):
    ports = {p["name"]: p["containerPort"] for p in container(default, component)["ports"]}
    named = {"metrics": "--metrics-address", "agents": "--listen", "fetch": "--fetch-listen"}
    for name, port in ports.items():
        assert flags(default, component)[named[name]] == f":{port}"


@pytest.mark.parametrize("component", DAEMONS)
def test_the_charts_ceilings_are_the_commands_own_defaults(default, component):
    defaults = {p.opts[0]: p.default for p in cli.get_command(None, component).params}
    passed = flags(default, component).items()
    ceilings = {flag: text for flag, text in passed if flag.startswith(("--max-", "--tenant-"))}
    assert len(ceilings) >= 4
    assert ceilings == {flag: defaults[flag] for flag in ceilings}


@pytest.mark.parametrize("component", DAEMONS)
def test_each_value_becomes_a_flag_that_is_accepted(changed, options, component):
    wanted = {flag for *_, flag in CHANGED[component]} | {"--log-level=debug", "--log-format=text"}
    if component == "agent":
        wanted |= {"--excluded-namespace=vault", "--excluded-namespace=123"}
    assert wanted <= set(container(changed, component)["args"])
    assert options(changed, component).metrics_address.host == "::"


def test_a_users_secret_is_mounted_and_no_secret_can_be_read(changed, options):
    folder = str(options(changed, "operator").channel.tls_dir)
    assert volume_at(changed, "operator", folder)["secret"] == {"secretName": "mine"}
    rules = [rule for each in changed.values() for rule in each.get("rules", [])]
    assert not [rule for rule in rules if "secrets" in rule["resources"]]
    assert "Secret/fleetprof-ca" not in changed
