"""The CRDs as a user meets them on a real API server."""

import json
from datetime import UTC, datetime

import pytest

from fleetprof.api.policy import parse_spec
from fleetprof.api.status import Condition, PolicyStatus, Summary
from fleetprof_client.manifests.policy_file import read_policy_file
from tests.support.policy_cases import ok
from tests.support.waiting import wait_for
from tools.crds import definitions


def fields(schema, path=""):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")


@pytest.fixture
def web(cluster):
    cluster.reset()
    cluster.kubectl("apply", "-f", "-", input=ok("target: {cgroups: [a/]}").manifest("web"))
    yield cluster.get("pp", "web")
    cluster.reset()


@pytest.mark.parametrize("crd", definitions(), ids=lambda crd: crd["spec"]["names"]["kind"])
def test_every_field_has_a_description(crd):
    found = dict(fields(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]))
    assert len(found) > (10 if crd["spec"]["names"]["kind"] == "ProfileRequest" else 20)
    assert [path for path, field in found.items() if not field.get("description")] == []


def test_kubectl_explain_gives_range_and_default(cluster):
    def explain():
        return cluster.kubectl("explain", "pp.spec.sampling.stackDepth", check=False).stdout

    words = " ".join(wait_for(explain, what="the published schema").split())
    assert "stackDepth <integer>" in words
    assert "from 1 to 512" in words
    assert "Default 512" in words


def test_the_server_fills_in_the_defaults(web):
    assert web["spec"] == {
        "target": {"cgroups": ["a/"], "all": False},
        "sampling": {"frequencyHz": 19, "stackDepth": 512, "unwind": "Auto", "kernelStacks": True},
        "collection": {
            "mode": "Aggregate",
            "interval": "10s",
            "maxStacks": 16384,
            "bufferPages": 64,
            "autoGrow": True,
        },
        "budget": {
            "maxCPUTax": "1%",
            "maxTargetSlowdown": "5%",
            "maxDropRate": "0%",
            "action": "Flag",
        },
        "priority": 0,
        "export": True,
        "offCPU": {"minBlock": "1ms"},
        "suspend": False,
    }
    assert web["status"] == {"observedGeneration": -1}


def test_the_table_shows_settings_figures_and_verdicts(cluster, web):
    rest = {"reason": "R", "message": "m", "observed_generation": 1}
    status = PolicyStatus(
        summary=Summary(
            frequency_hz=7,
            profiling_nodes=3,
            targets=12,
            worst_cpu_tax="1.84%",
            worst_drop_rate="2%",
        ),
        conditions=[
            Condition(type=kind, status=verdict, last_transition_time=datetime.now(UTC), **rest)
            for kind, verdict in (("OverBudget", "Unknown"), ("Ready", "True"))
        ],
    )
    patch = json.dumps({"status": status.to_api()})
    cluster.kubectl("patch", "pp", "web", "--subresource=status", "--type=merge", "-p", patch)
    heads, row = (
        " ".join(line.split()) for line in cluster.kubectl("get", "pp").stdout.split("\n")[:2]
    )
    assert heads == "NAME HZ NODES TARGETS TAX BUDGET DROPS READY OVERBUDGET THROTTLED AGE"
    assert row.startswith("web 7 3 12 1.84% 1% 2% True Unknown ")
    assert cluster.get("pp", "web")["metadata"]["generation"] == 1


@pytest.mark.parametrize("how", [[], ["--server-side", "--force-conflicts"]])
def test_a_bad_edit_leaves_the_policy_as_it_was(cluster, web, how):
    edit = ok("target: {cgroups: [a/]}, budget: {maxCPUTax: 0.01}").manifest("web")
    run = cluster.kubectl("apply", *how, "-f", "-", input=edit, check=False)
    assert "maxCPUTax" in run.stderr
    assert cluster.get("pp", "web") == web


@pytest.mark.parametrize("names", [[], ["web"]], ids=["a List", "one"])
@pytest.mark.parametrize("output", ["yaml", "json"])
def test_what_kubectl_get_prints_is_a_policy_file(cluster, web, tmp_path, names, output):
    path = tmp_path / "got"
    path.write_text(
        cluster.kubectl("get", "pp", *names, "-o", output, "--show-managed-fields").stdout
    )
    (policy,) = read_policy_file(str(path), for_cluster=True).policies
    assert (policy.name, policy.spec) == ("web", parse_spec({"target": {"cgroups": ["/a"]}}))
