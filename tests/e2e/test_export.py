"""From kubectl through the real operator and agent to three receivers, and back into status."""

import contextlib
import socket
import threading
from collections import Counter

import pytest

from fleetprof.profiles.pprof import read_profile
from tests.support.agent import NODE, Agent
from tests.support.cli import fleetprof
from tests.support.engine import counts_of, names, spec
from tests.support.export_rules import totals
from tests.support.exporting import config_file
from tests.support.policies import apply_policy, conditions, events, wait_for_status
from tests.support.receivers import PROTOCOLS, Refusal, receiver
from tests.support.relay import Relay
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


class ReceiverRelay(Relay):
    """From a port in the cluster's network namespace to a receiver outside it."""

    def __init__(self, cluster, far):
        self.silent = False
        self._connect = lambda: socket.create_connection(("127.0.0.1", far.port))
        with cluster.entered():
            self._listener = socket.create_server(("127.0.0.1", far.port))
        threading.Thread(target=self._accept, daemon=True).start()


@pytest.fixture
def receivers(cluster):
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(receiver(protocol)) for protocol in PROTOCOLS]
        for far in running:
            stack.callback(ReceiverRelay(cluster, far).close)
        yield running


def on_disk(agent, policy):
    stacks = Counter()
    for path in agent.profiles(policy):
        for stack, count in counts_of(read_profile(path)).items():
            stacks[tuple(names(stack))] += count
    return stacks


def sent(far, policy):
    return totals(each for each in list(far.profiles) if policy in each.labels.values())


def test_exports_arrive_a_refusal_shows_and_clears_and_sigterm_flushes(
    cluster, operator, receivers, workloads, tmp_path
):
    grpc, http, pyroscope = receivers
    (secret := tmp_path / "secret").mkdir()
    (secret / "Authorization").write_text("Bearer old-s3cret")
    http.fault = Refusal(401, words="old-s3cret has expired")
    config = config_file(
        tmp_path,
        grpc.destination(timeout="2m"),
        http.destination("gateway", timeout="2m", compression="zstd", headersDir=str(secret)),
        pyroscope.destination(timeout="2m"),
        flushTimeout="25s",
    )
    workloads.start("web", "bursts")
    workloads.start("batch", "bursts")
    apply_policy(cluster, "often", **spec(cgroups=[workloads.path("web")]))
    rare = spec(cgroups=[workloads.path("batch")], collection={"interval": "5m"})
    apply_policy(cluster, "rare", **rare)

    flags = ("--export-config", config, "--log-level=debug")
    with Agent(cluster, NODE, workloads.root, tmp_path / "state", flags=flags) as agent:
        status = wait_for_status(cluster, "often", Ready="True", ExportFailed="True/Unauthorized")
        message = conditions(status)["ExportFailed"]["message"]
        assert f"{NODE} holds profiles back " in message
        assert "gateway (HTTP 401: [redacted] has expired). Put valid credentials" in message
        assert conditions(status["nodes"][0])["ExportFailed"]["status"] == "True"
        assert agent.metric("export_behind_seconds", destination="gateway") > 0
        labels = {"policy": "often", "type": "ExportFailed", "status": "True"}
        wait_for(lambda: operator.metric("policy_status_condition", **labels), 60)
        arguments = ("status", "often", "--kubeconfig", cluster.kubeconfig)
        said = fleetprof(*arguments, under=cluster.command(["env", "no_proxy=127.0.0.1"])).stdout
        assert "ExportFailed (Unauthorized)" in said

        http.fault = Refusal(401, words="expired")  # It can quote only a secret that it was sent.
        (tmp_path / "new").write_text("Bearer new-s3cret")
        (tmp_path / "new").replace(secret / "Authorization")
        http.wait(lambda: http.attempts[-1].headers["authorization"] == "Bearer new-s3cret")
        http.fault = None
        wait_for_status(cluster, "often", ExportFailed="False/Exporting")
        wait_for(lambda: ("Normal", "ExportRecovered") in events(cluster, "often"), 60)
        assert ("Warning", "ExportFailed") in events(cluster, "often")
        # Only a policy's first interval is short.
        before_the_stop = wait_for(lambda: sent(grpc, "rare"), 60)

    assert "s3cret" not in agent.log + operator.log
    assert on_disk(agent, "rare") > before_the_stop and on_disk(agent, "often")
    assert [sent(far, "rare") for far in receivers] == [on_disk(agent, "rare")] * 3
    assert [sent(far, "often") for far in receivers] == [on_disk(agent, "often")] * 3
