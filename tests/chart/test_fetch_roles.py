"""What the chart's values make of fetching. tests/operator/fetch runs the result."""

import pytest

from fleetprof.api.profile_request import ADMISSION_POLICY, Gateway
from tests.support.chart import container, render, template

READER = "ClusterRole/fleetprof-profile-reader"


def test_a_client_finds_any_release_and_may_call_only_its_fetch_port():
    objects = render(release="r" * 53, namespace="123")
    found = Gateway.of(objects[f"ValidatingAdmissionPolicy/{ADMISSION_POLICY}"])
    assert objects[f"Service/{found.service}"]["metadata"]["namespace"] == found.namespace == "123"
    rules = [rule for each in objects.values() for rule in each.get("rules", ())]
    [proxy] = [rule for rule in rules if "services/proxy" in rule["resources"]]
    [name] = proxy["resourceNames"]
    assert f"/services/{name}/proxy/" in found.redeem_path("a", "b")
    assert proxy["verbs"] == ["create"]


@pytest.mark.parametrize("role", ["", "admin"])
def test_only_its_own_value_folds_the_reader_into_a_default_role(role):
    objects = render({"fetch": {"aggregateTo": role}, "tenants": {"aggregateToDefaultRoles": True}})
    labels = [key for key in objects[READER]["metadata"]["labels"] if "aggregate-to" in key]
    assert labels == ([f"rbac.authorization.k8s.io/aggregate-to-{role}"] if role else [])


def groups_and_followed(values, **options):
    """The groups that are bound, and whether the operator follows RBAC for more."""
    objects = render({"fetch": values}, **options)
    subjects = [subject for each in objects.values() for subject in each.get("subjects", ())]
    rules = [rule for each in objects.values() for rule in each.get("rules", ())]
    [followed] = {
        "--reader-bindings=fleetprof-readers" in container(objects, "operator")["args"],
        any("rbac.authorization.k8s.io" in rule["apiGroups"] for rule in rules),
        *(f"{kind}Binding/fleetprof-readers" in objects for kind in ("Role", "ClusterRole")),
    }
    return {each["name"] for each in subjects if each["kind"] != "ServiceAccount"}, followed


@pytest.mark.parametrize("major", [3, 4])
@pytest.mark.parametrize(
    ("values", "groups", "followed"),
    [
        ({}, set(), True),
        ({"clientGroups": None}, set(), True),
        ({"clientGroups": ["system:authenticated", "sre"]}, {"sre"}, True),
        ({"clientGroups": ["sre"]}, {"sre"}, False),
        ({"clientGroups": []}, set(), False),
    ],
    ids=["default", "null", "everyone", "narrowed", "nobody"],
)
def test_only_listed_groups_are_bound_and_never_everyone(values, groups, followed, major):
    assert groups_and_followed(values, major=major) == (groups, followed)


@pytest.mark.parametrize("values", [{"enabled": False}, None], ids=["off", "older values"])
def test_without_fetching_there_is_no_port_and_no_right(values):
    run = template(
        {"fetch": values, "crds": {"enabled": False}, "networkPolicy": {"enabled": True}}
    )
    assert (run.returncode, "fetch" in run.stdout, "profilereq" in run.stdout) == (0, False, False)


def test_the_standby_still_reaches_the_leader_when_the_port_is_narrowed():
    api_servers = {"ipBlock": {"cidr": "192.0.2.0/28"}}
    objects = render({"networkPolicy": {"enabled": True, "fetchFrom": [api_servers]}})
    rules = objects["NetworkPolicy/fleetprof-operator"]["spec"]["ingress"]
    [rule] = [rule for rule in rules if rule["ports"][0]["port"] == "fetch"]
    operators = objects["Deployment/fleetprof-operator"]["spec"]["selector"]
    assert rule["from"] == [{"podSelector": operators}, api_servers]
