"""The commands that need no cluster, given policies that are about pods."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from fleetprof.errors import BadInputError
from fleetprof_cli.commands import operator, plan, record, validate
from fleetprof_client.policy_names import policy_name

EXAMPLES = Path(__file__).parents[2] / "examples"
TEAM = (EXAMPLES / "team.yaml").read_text()
PODS = (EXAMPLES / "pods.yaml").read_text()


def run(module, *arguments, input=None):
    return CliRunner().invoke(module.command, arguments, input=input, catch_exceptions=False)


def in_namespace(namespace):
    return TEAM.replace("  name: team\n", f"  name: team\n  namespace: {namespace}\n")


def test_validate_tells_equal_names_apart_by_kind_and_namespace():
    documents = [TEAM, in_namespace("a"), in_namespace("b"), PODS.replace(": pods", ": team")]
    [file] = json.loads(run(validate, "--json", "-", input="---\n".join(documents)).stdout)["files"]
    assert [(p["namespace"], p["description"]["target"]) for p in file["policies"]] == [
        (None, "pods labelled app=checkout in its own namespace"),
        ("a", "pods labelled app=checkout in namespace a"),
        ("b", "pods labelled app=checkout in namespace b"),
        (None, "container server of pods labelled app=checkout in namespace shop"),
    ]
    assert "is also the name" in run(validate, "-", input=f"{TEAM}---\n{TEAM}").stderr
    assert "metadata.namespace: must be" in run(validate, "-", input=in_namespace("A")).stderr


def test_validate_says_what_no_cluster_grants_a_tenant():
    assert "In any cluster" not in run(validate, "-", input=TEAM).stdout
    said = run(validate, "-", input=f"{TEAM}  priority: 5\n").stdout
    assert "In any cluster, priority is 0, not 5" in said


@pytest.mark.parametrize(
    ("text", "what"),
    [
        (TEAM, "a PodProfilingPolicy"),
        (PODS, "spec.target.pods"),
        (
            PODS.partition("  target:")[0]
            + "  target: {cgroups: [/a], exclude: {namespaces: [b]}}",
            "spec.target.exclude.namespaces",
        ),
    ],
)
def test_record_refuses_what_needs_a_cluster(text, what):
    with pytest.raises(BadInputError, match=f"{what} needs a cluster"):
        run(record, "-f", "-", input=text)
    assert f"{what} needs a cluster" in run(validate, "--for-record", "-", input=text).stderr


def test_plan_takes_both_kinds_and_says_that_caps_are_not_in_it():
    result = run(plan, "-f", "-", "--json", input=f"{PODS}---\n{in_namespace('a')}")
    assert [p["name"] for p in json.loads(result.stdout)["policies"]] == ["pods", "ppp/a/team"]
    assert "planned as written" in result.stderr


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--tenant-rates=19,,97", "from 1 to 10000"),
        ("--tenant-rates=-19", "from 1 to 10000, such as 19$"),
        ("--tenant-max-cpu-tax=1", "written with its sign"),
        ("--tenant-max-policies=201", "from 0 to 200"),
        ("--tenant-profiles=Heap", "must be OnCPU"),
        ("--tenant-min-interval=5", "written with its unit"),
        ("--agent-daemonset=agent", "needs --namespace"),
    ],
)
def test_the_operator_names_a_bad_flag(flag, words, monkeypatch):
    monkeypatch.delenv("POD_NAMESPACE", raising=False)
    with pytest.raises(BadInputError, match=f"{flag.partition('=')[0]}.*{words}"):
        run(operator, flag, "--kubeconfig=/nonexistent")


def test_the_ways_to_name_a_tenant_s_policy():
    wanted = ("web", "PodProfilingPolicy", "shop")
    assert policy_name("ppp/web", "shop") == policy_name("ppp/shop/web") == wanted
    assert policy_name("podprofilingpolicy.fleetprof.dev/web", "shop") == wanted
    for argument in ("pp/shop/web", "shop/web", "ppp/", "ppp/bank/web"):
        with pytest.raises(BadInputError):
            policy_name(argument, "shop")
