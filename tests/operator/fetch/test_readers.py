"""Who may find and call the operator: just those whom RBAC lets create a ProfileRequest."""

import json

import pytest

from fleetprof.api import profile_request
from fleetprof_operator.fetch.readers import MAX_BYTES, Subject, within_limit
from tests.support.gateway import HOME, ChartSite, User
from tests.support.waiting import wait_for
from tools.localcluster import gateway
from tools.localcluster.cluster import Cluster

RBAC = "rbac.authorization.k8s.io"
READER = f"--clusterrole={gateway.READER_ROLE}"
RIGHTS = (
    {
        "verb": "get",
        "group": "admissionregistration.k8s.io",
        "resource": "validatingadmissionpolicies",
        "name": profile_request.ADMISSION_POLICY,
    },
    {
        "verb": "create",
        "resource": "services",
        "subresource": "proxy",
        "namespace": HOME,
        "name": f"https:{gateway.SERVICE}:fetch",
    },
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Cluster.temporary() as cluster:
        site = ChartSite(cluster, tmp_path_factory.mktemp("site"))
        cluster.kubectl("create", "namespace", "shop")
        bind(site, "earlier", READER, "--user=earlier")
        with site.replica(gateway.ADDRESSES[0]) as site.operator:
            yield site


def bind(site, name, *options):
    site.cluster.kubectl("-n", "shop", "create", "rolebinding", name, *options)


def rights(site, user, *groups):
    def answer(right):
        spec = {
            "user": user,
            "groups": ["system:authenticated", *groups],
            "resourceAttributes": right,
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return (
            "yes"
            if site.cluster.api.request("POST", path, {"spec": spec})["status"]["allowed"]
            else "no"
        )

    return set(map(answer, RIGHTS))


def wait_until(site, answer, *who):
    wait_for(lambda: rights(site, *who) == {answer}, what=f"{answer} for {who}")


def bound(site):
    subjects = site.cluster.get("clusterrolebinding", "fleetprof-readers").get("subjects", ())
    return {each["name"] for each in subjects}


@pytest.mark.cluster
class TestOnACluster:
    def test_a_team_that_was_granted_before_it_started_may_and_nobody_else(self, site):
        wait_until(site, "yes", "earlier")
        assert rights(site, "anyone") == {"no"}

    def test_one_binding_grants_a_team_and_its_deletion_takes_all_back(self, site):
        bind(site, "team", READER, "--group=team", "--serviceaccount=shop:robot")
        wait_until(site, "yes", "ada", "team")
        assert rights(site, "system:serviceaccount:shop:robot") == {"yes"}
        assert rights(site, "system:serviceaccount:default:robot") == {"no"}
        site.cluster.kubectl("-n", "shop", "delete", "rolebinding", "team")
        wait_until(site, "no", "ada", "team")

    @pytest.mark.parametrize("kind", ["Role", "ClusterRole"])
    def test_any_role_counts_while_it_allows_requests(self, site, kind):
        """That is how fetch.aggregateTo works: a controller changes the rules of `edit`."""

        def allow(**rule):
            rule = {"apiGroups": ["fleetprof.dev"], "resources": ["*"], "verbs": ["create"]} | rule
            role = {"apiVersion": f"{RBAC}/v1", "kind": kind, "metadata": {"name": "own"}}
            text = json.dumps(role | {"rules": [rule]})
            site.cluster.kubectl("-n", "shop", "apply", "-f", "-", input=text)

        bind(site, kind.lower(), f"--{kind.lower()}=own", f"--user={kind}")
        for short_of_it in ({"verbs": ["get"]}, {"resourceNames": ["one"]}, {"apiGroups": [""]}):
            allow()
            wait_for(lambda: kind in bound(site))
            allow(**short_of_it)
            wait_for(lambda: kind not in bound(site))

    def test_a_tenant_cannot_open_the_port_to_everyone(self, site):
        everyone = ("--group=system:authenticated", "--group=system:unauthenticated")
        bind(site, "everyone", READER, *everyone, "--user=system:anonymous", "--user=named")
        wait_for(lambda: "named" in bound(site))
        assert not bound(site) & {"system:authenticated", "system:unauthenticated"}
        assert not bound(site) & {"system:anonymous", "system:masters"}
        site.cluster.kubectl("-n", "shop", "delete", "rolebinding", "everyone")

    def test_a_binding_that_was_emptied_is_filled_again_after_an_outage_too(self, site):
        site.cluster.restart_api_server()
        site.kubectl("patch", "rolebinding", "fleetprof-readers", "-p", '{"subjects": null}')
        wait_until(site, "yes", "earlier")

    def test_the_operator_can_bind_nothing_else(self, site):
        def tries(*command):
            as_it = f"--as=system:serviceaccount:{HOME}:operator"
            return site.cluster.kubectl(as_it, "-n", HOME, *command, check=False).stderr

        subjects = '{"subjects": [{"kind": "User", "name": "mallory"}]}'
        assert "orbidden" in tries("patch", "clusterrolebinding", "cluster-admin", "-p", subjects)
        assert "orbidden" in tries("create", "rolebinding", "more", READER, "--user=mallory")
        path = f"/apis/{RBAC}/v1/clusterrolebindings/fleetprof-readers"
        operator = User(site.cluster, token=site.token(audience=None, account="operator"))
        patch = {"roleRef": {"name": "fleetprof-operator"}}
        merge = {"Content-Type": "application/merge-patch+json"}
        status, body = operator.api("PATCH", path, patch, merge)
        assert (status, "cannot change roleRef" in body["message"]) == (422, True)


def test_a_namespace_with_too_many_readers_crowds_out_only_itself():
    def users(prefix, count):
        return {Subject("User", f"{prefix}-{number:0200}") for number in range(count)}

    granted = {"a-flood": users("a", 2000), "": users("admin", 1000), "shop": users("shop", 50)}
    chosen, left_out = within_limit(granted, HOME)
    assert (chosen, left_out) == (granted[""] | granted["shop"], ["a-flood"])
    assert len(json.dumps([each.to_api() for each in granted["a-flood"]])) < MAX_BYTES
