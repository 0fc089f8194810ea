"""Who may speak to the operator, with tokens that the real API server issues and reviews."""

import json
import sys

import pytest

from fleetprof.api import protocol
from tests.support.policies import profiling_node
from tests.support.shop import MARKS, NODES, name_of
from tests.support.waiting import wait_for
from tools import host
from tools.localcluster.pods import leader, log_records, own_pods
from tools.localcluster.release import NAMESPACE

pytestmark = MARKS


def token_of(shop, pod, audience=protocol.DEFAULT_AUDIENCE):
    """A token like those that the kubelet projects into the pod."""
    options = [f"--namespace={pod['metadata']['namespace']}", "--bound-object-kind=Pod"]
    options += [
        f"--bound-object-name={name_of(pod)}",
        *([f"--audience={audience}"] * bool(audience)),
    ]
    account = pod["spec"]["serviceAccountName"]
    return shop.kubectl("create", "token", account, *options).stdout.strip()


def no_token(shop):
    return ""


def another_accounts_token(shop):
    return token_of(shop, shop.pods("checkout")[0])


def the_agents_token_for_the_api_server(shop):
    return token_of(shop, own_pods(shop.cluster, "agent")[0], audience=None)


def the_other_nodes_token(shop):
    return token_of(shop, own_pods(shop.cluster, "agent")[1])


@pytest.mark.parametrize(
    ("credentials", "code", "reason"),
    [
        (no_token, "UNAUTHENTICATED", "no_token"),
        (another_accounts_token, "PERMISSION_DENIED", "wrong_account"),
        (the_agents_token_for_the_api_server, "UNAUTHENTICATED", "wrong_audience"),
        (the_other_nodes_token, "PERMISSION_DENIED", "wrong_node"),
    ],
)
def test_a_caller_that_is_not_the_nodes_agent_is_refused_and_logged(
    shop, credentials, code, reason
):
    operator = wait_for(lambda: leader(shop.cluster), 60, "a leader")
    token = credentials(shop)
    authority = shop.get("configmap", "fleetprof-ca", NAMESPACE)["data"][protocol.CA_KEY]
    # In a process of its own, since gRPC's threads would not follow us into the namespace.
    client = [sys.executable, "-m", "tests.support.hello_client", operator["status"]["podIP"]]
    request = json.dumps({"authority": authority, "token": token, "node": NODES[0]})
    answer = host.run(shop.cluster.command(client), input=request, cwd=host.CHECKOUT).stdout
    assert answer.split()[0] == code, answer

    def logged():
        records = log_records(shop.cluster, operator)
        return [each for each in records if each.get("reason") == reason]

    [record, *_] = wait_for(logged, 60, "the refusal in the log")
    assert record["message"] == "refused an agent"
    assert not token or token not in json.dumps(log_records(shop.cluster, operator))
    assert profiling_node(shop.cluster, NODES[0])["status"]["agentConnected"]
