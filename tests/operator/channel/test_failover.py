"""Two real operators and a real agent, over TLS, through each way that a leader can go."""

import contextlib
import itertools
import os
import signal

import grpc
import pytest

from fleetprof.api.protocol import LEADER_KEY
from fleetprof.profiles.pprof import read_profile
from tests.support.agent import NODE
from tests.support.policies import apply_policy, conditions, wait_for_status
from tests.support.site import CA, LEASE, Caller, PodAgent, Replica, Service, Site, replace_file
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


def wait_until_serving(replica):
    reports = replica.metric("reports_total")
    wait_for(lambda: replica.metric("reports_total") > reports, 60, "the agent to report")


def test_the_fleet_follows_the_lease_with_no_gap_and_no_flap(empty, workloads, tmp_path):
    site = Site(empty, tmp_path)
    empty.add_node(NODE)
    workloads.start("app", "deep", 5)
    target = {"cgroups": [workloads.path("app")]}
    budget = {"maxCPUTax": "100%", "maxTargetSlowdown": "100%", "maxDropRate": "100%"}
    apply_policy(empty, "p", target=target, budget=budget, collection={"interval": "2s"})
    replicas = [Replica(site, f"--lease={LEASE}", "--ca-overlap=4s") for _ in range(2)]
    with contextlib.ExitStack() as stack:
        for replica in replicas:  # Together, so that they race for the CA and the Lease.
            stack.push(replica)
            replica.launch()
        for replica in replicas:
            replica.wait_until_ready()
        first = wait_for(lambda: next((r for r in replicas if r.metric("leader")), None))
        [second] = [replica for replica in replicas if replica is not first]
        assert site.get("lease", LEASE)["spec"]["holderIdentity"] == first.identity
        assert sum(len(replica.records("wrote the CA")) for replica in replicas) == 1

        with Caller(second, site.bundle(), NODE, "") as caller:
            assert caller.call.code() == grpc.StatusCode.UNAVAILABLE
            assert dict(caller.call.trailing_metadata())[LEADER_KEY] == f"127.0.0.1:{first.port}"

        # The Service never leads to the first replica: only the standby's word does.
        service = stack.enter_context(contextlib.closing(Service(empty, [None, second.port])))
        agent = stack.enter_context(PodAgent(site, NODE, workloads.root, service.port))
        wait_for_status(empty, "p", Ready="True", SamplesDropped="False")
        assert second.metric("status_writes_total") == second.metric("agents_connected") == 0
        assert 'policy="p"' not in second.probe("/metrics")[1]

        with site.watched("pp", "p", "status") as statuses:
            # The agent must use this token from now on, and read this CA when it redials.
            replace_file(agent.token_file, site.token(site.pod(NODE)))
            site.delete_pod(agent.first_pod)
            old_bundle = site.bundle()
            site.kubectl("patch", "secret", CA, "--type=merge", "-p", '{"data":null}')
            wait_for(lambda: site.bundle() != old_bundle)

            # A frozen leader closes nothing, like one whose node has died.
            os.kill(first.pid, signal.SIGSTOP)
            try:
                wait_until_serving(second)
            finally:
                os.kill(first.pid, signal.SIGCONT)
            wait_for(lambda: first.records("no longer leading"))
            wait_for(lambda: first.metric("leader") == first.metric("agents_connected") == 0)
            assert first.probe("/readyz")[0] == 200
            assert 'policy="p"' not in first.probe("/metrics")[1]

            service.route([None, first.port, second.port])
            second.stop()
            assert second.records("released the Lease")
            wait_until_serving(first)

            second.start()
            first.kill()
            wait_until_serving(second)
            profiles = len(agent.profiles("p"))
            wait_for(lambda: len(agent.profiles("p")) > profiles)

        # OverBudget rests on a calibration too, which a busy machine can spoil.
        verdicts = [
            {type: found["status"] for type, found in conditions(status).items()}
            | {"OverBudget": None}
            for status in statuses
        ]
        assert all(verdict == verdicts[0] for verdict in verdicts)
        assert len(agent.records("connected")) == 4
        assert_no_gap(agent.profiles("p"))


def assert_no_gap(paths):
    intervals = [interval for path in paths for interval in read_profile(path).intervals]
    assert len(intervals) > 5
    assert all(interval.ledger.ticks for interval in intervals)
    for earlier, later in itertools.pairwise(intervals):
        assert later.start_ns - earlier.start_ns == pytest.approx(earlier.duration_ns, abs=1e8)
