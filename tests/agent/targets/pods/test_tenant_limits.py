"""Tenants give way first, and stay confined across restarts and releases."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from fleetprof.api import agent_pb2
from fleetprof.api.policy import parse_spec
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Interval
from fleetprof.profiles.pprof import read_profile
from fleetprof_agent.accounting.account import Account
from fleetprof_agent.assignment import PolicyHistory, policy_from
from fleetprof_agent.budgets.ceiling import Demand, rates_within
from fleetprof_agent.budgets.ladder import LOWEST_HZ
from fleetprof_agent.collectors.maps import BYTES_PER_COUNT
from fleetprof_agent.collectors.usage import Load
from fleetprof_agent.control.metrics import AgentMetrics
from fleetprof_agent.control.state import StateFolder
from fleetprof_agent.engine.admission import DesiredSampling, NodeCapacity, admit
from fleetprof_agent.engine.growth import Size
from fleetprof_agent.engine.snapshot import PolicyFacts, Snapshot
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.system.host import Limits
from fleetprof_agent.targets.resolver import Resolved
from tests.support.engine import spec

LIMITS = Limits(cpus=(0, 1), max_sample_rate_hz=100_000, max_stack=127)


def sampling_of(namespace):
    targets = Resolved(pods=frozenset(frozenset({pod}) for pod in range(500)))
    return DesiredSampling(
        parse_spec(spec(pods={"all": True})), targets, Size(8192, 1), {}, namespace
    )


def facts(*namespaces):
    policies = [
        agent_pb2.AssignedPolicy(
            uid=f"uid-{namespace}",
            name="x",
            namespace=namespace,
            selected_namespaces=["shop"],
            spec_json='{"target":{"pods":{"all":true}}}',
        )
        for namespace in namespaces
    ]
    return {
        each.uid: PolicyFacts(policy_from(each), PolicyHistory(), Account()) for each in policies
    }


def test_a_cluster_policy_takes_a_slot_from_a_tenant_that_came_first():
    desired = {f"t{n}": sampling_of("shop") for n in range(32)} | {"cluster": sampling_of("")}
    decisions = admit(desired, NodeCapacity(LIMITS, True, 64 << 20)).decisions
    assert [uid for uid, each in decisions.items() if each.state != "Profiling"] == ["t31"]


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 4 << 20), st.integers(1, 20))
def test_tenants_get_only_the_map_memory_that_cluster_policies_leave(free_bytes, count):
    capacity, cluster = (
        NodeCapacity(LIMITS, True, free_bytes),
        {"a": sampling_of(""), "b": sampling_of("")},
    )
    shared = admit({f"t{n}": sampling_of("shop") for n in range(count)} | cluster, capacity)
    assert admit(cluster, capacity).decisions.items() <= shared.decisions.items()
    assert shared.map_entries * BYTES_PER_COUNT <= free_bytes


def test_a_tenant_neither_rides_a_cluster_timer_nor_outranks_it_at_the_ceiling():
    load = Load(timer_per_hz=1e-5, own_per_hz=1e-4)
    demands = {"cluster": Demand(97, -1000, load), "tenant": Demand(97, 1000, load, True)}
    assert rates_within(demands, available=0.021) == {"cluster": 97, "tenant": 97}
    # The cluster's costs 0.01067, which leaves the tenant 39 Hz on a timer of its own.
    assert rates_within(demands, available=0.015) == {"cluster": 97, "tenant": 37}
    assert rates_within(demands, available=0.005) == {"cluster": 43, "tenant": LOWEST_HZ}


def test_tenants_policies_are_read_back_also_from_the_first_releases_own_list(tmp_path):
    state, policies = StateFolder(tmp_path), facts("", "a", "b")
    state.save(policies)
    assert state.load() == [each.policy for each in policies.values()]

    path = tmp_path / "v1" / "assignment.json"
    stored = json.loads(path.read_text())
    cluster, *tenants = stored["policies"]
    path.write_text(json.dumps(stored | {"policies": [cluster], "confinedPolicies": tenants}))
    assert state.load() == [each.policy for each in policies.values()]


def test_policies_of_one_name_keep_their_own_folders_and_metrics(tmp_path):
    policies, folder = facts("", "a", "b"), ProfileStore(tmp_path / "profiles", "node", 1 << 20)
    long_names = [f"a/{'x' * 252}{end}" for end in "12"]
    for name in [*(each.policy.full_name for each in policies.values()), *long_names]:
        folder.add(name, Interval(0, 1, 19, Ledger()))
    stored = {path.parent.name: read_profile(path).policy for path in tmp_path.glob("*/*/*")}
    assert len(stored) == 5
    assert stored.items() >= {"x": "x", "a_x": "a/x", "b_x": "b/x"}.items()

    report = agent_pb2.Report(policies=[{"uid": uid} for uid in policies])
    families = AgentMetrics(lambda: Snapshot(report, policies, 0), lambda: True).collect()
    targets = next(each for each in families if each.name == "fleetprof_agent_targets")
    assert [each.labels["policy_namespace"] for each in targets.samples] == ["", "a", "b"]
