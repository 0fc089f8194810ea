"""What becomes of tenants' policies, under a simulated clock."""

import re

import pytest

from fleetprof.api import agent_pb2
from fleetprof.api.caps import MAX_TENANT_POLICIES, Caps
from fleetprof.api.policy import spec_from_json
from fleetprof.api.status import ProfilingNodeStatus
from fleetprof_operator.state.tenants import (
    CHANGE_REFILL_S,
    MAX_IDLE_IN_NAMESPACE,
    MAX_TOLD,
    SPARE_CHANGES,
    Tenants,
)
from fleetprof_operator.status.node_status import node_status
from tests.support.scripted_agent import measurement, throttled
from tests.support.simulated_fleet import SimulatedFleet

EVERY_POD = {"pods": {"all": True}}


class Tenancy(SimulatedFleet):
    """A tenant's policy has the UID NAMESPACE/NAME."""

    def __init__(self, **caps):
        super().__init__("a")
        self.fleet.caps = Caps(**caps)
        self.tenants = Tenants(self.fleet)

    def store(self, uid, **spec):
        self.wait(0.001)
        namespace, name = uid.split("/")
        metadata = {"name": name, "namespace": namespace, "uid": uid, "generation": 0}
        metadata["creationTimestamp"] = self.now.wall.isoformat()
        body = self._policies.setdefault(uid, {"metadata": metadata})
        body["metadata"]["generation"] += 1
        body["spec"] = {"target": EVERY_POD} | spec
        self.observe(body)

    def observe(self, body):
        if "namespace" not in body["metadata"]:
            super().observe(body)
            return
        self.tenants.put(body)
        self.tenants.settle(self.now)

    def delete(self, uid):
        del self._policies[uid]
        self.tenants.remove(uid)
        self.tenants.settle(self.now)

    def running(self):
        specs = {policy.uid: spec_from_json(policy.spec_json) for policy in self.assigned("a")}
        return {uid: s.model_dump(mode="json", exclude_defaults=True) for uid, s in specs.items()}

    def sampling(self):
        return [
            each.uid
            for each in self.assigned("a")
            if not spec_from_json(each.spec_json).suspend
            and (each.remaining_s or not each.HasField("remaining_s"))
        ]

    def condition(self, uid, type):
        return next(each for each in self.status(uid).conditions if each.type == type)


def test_a_policy_that_gives_only_its_target_is_not_capped():
    sim = Tenancy()
    sim.store("shop/p")
    assert sim.running()["shop/p"] == {
        "target": {"pods": {"namespaces": ["shop"]}},
        "sampling": {"kernelStacks": False},
        "collection": {"autoGrow": False},
        "budget": {"action": "Throttle"},
    }
    assert sim.condition("shop/p", "Capped").status == "False"


def test_one_that_asks_for_everything_runs_at_the_caps_and_says_so():
    sim = Tenancy(max_cpu_tax="0.5%", max_target_slowdown="2%", max_stacks=1000, max_depth=128)
    sim.store(
        "shop/p",
        nodeNames=["a"],
        sampling={"frequencyHz": 9973, "stackDepth": 512, "kernelStacks": True},
        collection={"mode": "Stream", "interval": "1s", "maxStacks": 1 << 20, "autoGrow": True},
        budget={"maxCPUTax": "100%", "maxTargetSlowdown": "100%", "action": "Flag"},
        priority=1000,
    )
    assert sim.running()["shop/p"] == {
        "target": {"pods": {"namespaces": ["shop"]}},
        "sampling": {"frequencyHz": 97, "stackDepth": 128, "kernelStacks": False},
        "collection": {"interval": "5s", "maxStacks": 1000, "autoGrow": False},
        "budget": {"maxCPUTax": "0.5%", "maxTargetSlowdown": "2%", "action": "Throttle"},
    }
    capped = sim.condition("shop/p", "Capped")
    assert (capped.status, capped.message.count(", not ")) == ("True", 11)
    assert "sampling.frequencyHz is 97, not 9973" in capped.message
    assert "Capped" in sim.events


@pytest.mark.parametrize(("asked", "granted"), [(1, 19), (19, 19), (48, 19), (49, 49), (100, 97)])
def test_a_rate_rounds_down_to_the_list_or_up_to_its_lowest(asked, granted):
    sim = Tenancy()
    sim.store("shop/p", sampling={"frequencyHz": asked})
    assert sim.status("shop/p").granted.frequency_hz == granted
    assert sim.condition("shop/p", "Capped").status == str(asked != granted)
    assert sim.condition("shop/p", "AliasingRisk").status == "False"


@pytest.mark.parametrize(
    "target",
    [
        {"all": True},
        {"cgroups": ["/"], **EVERY_POD},
        {"pods": {"namespaces": ["vault"]}},
        {"pods": {"namespaceSelector": {"matchLabels": {"a": "b"}}, "containers": ["c"]}},
    ],
)
def test_a_stored_spec_that_aims_outside_never_runs(target):
    sim = Tenancy()
    sim.store("shop/new", target=target)
    sim.store("shop/edited")
    sim.store("shop/edited", target=target)
    targets = {uid: spec["target"] for uid, spec in sim.running().items()}
    assert targets == {"shop/edited": {"pods": {"namespaces": ["shop"]}}}
    assert "only the pods of its own namespace" in sim.condition("shop/new", "Stalled").message


def test_cluster_policies_come_first_and_equal_names_do_not_clash():
    sim = Tenancy()
    for uid in ("shop/p", "bank/p", "idle/p"):
        sim.store(uid)
    sim.apply("p")
    assert [policy.namespace for policy in sim.assigned("a")] == ["", "shop", "bank", "idle"]
    sim.report("a")
    parts = list(sim.kept_report("a").policies)
    parts[-1].targets, parts[-1].state = 0, "NoTargets"
    sim.send("a", parts)
    entries = node_status(sim.fleet, "a", sim.now, ProfilingNodeStatus()).policies
    assert [(e.namespace, e.name) for e in entries] == [(None, "p"), ("shop", "p"), ("bank", "p")]


def test_the_oldest_of_a_namespace_run_and_a_deletion_makes_room():
    sim = Tenancy(max_policies=2)
    for uid in ("shop/z", "shop/y", "shop/x", "bank/w"):
        sim.store(uid, duration="1m")
    assert list(sim.running()) == ["shop/z", "shop/y", "bank/w"]
    assert sim.condition("shop/x", "Stalled").reason == "TooManyPolicies"
    sim.wait(30)
    sim.delete("shop/z")
    assert list(sim.running()) == ["shop/y", "shop/x", "bank/w"]
    assert sim.assigned("a")[1].remaining_s == pytest.approx(60, abs=1)


def test_a_flood_of_policies_costs_the_fleet_a_bounded_number():
    sim = Tenancy(max_policies=2)
    for number in range(100):
        sim.store(f"shop/p{number}")
    sim.wait(MAX_TOLD * CHANGE_REFILL_S)
    sim.tenants.settle(sim.now)
    assert (len(sim.running()), len(sim.fleet.policies)) == (2, 2 + MAX_TOLD)
    assert "kubectl get ppp -n shop" in sim.condition("shop/p99", "Stalled").message
    for number in range(MAX_TENANT_POLICIES):
        sim.store(f"team{number}/p")
    assert len(sim.running()) == MAX_TENANT_POLICIES
    assert [uid for uid in sim.running() if "shop" in uid] == ["shop/p0"]
    message = sim.condition(f"team{MAX_TENANT_POLICIES - 1}/p", "Stalled").message
    assert f"at most {MAX_TENANT_POLICIES}" in message
    assert "shop" not in message


def test_namespaces_at_their_caps_do_not_keep_a_new_one_out_of_the_cluster():
    sim = Tenancy()
    for number in range(MAX_TENANT_POLICIES):
        sim.store(f"team{number // 5}/p{number % 5}")
    before = sim.running()
    sim.store("late/p")
    assert sim.running().keys() ^ before.keys() == {"late/p", "team39/p4"}
    assert "suspend or delete an older one here" in sim.condition("team39/p4", "Stalled").message


def test_suspended_and_expired_policies_take_no_place():
    sim = Tenancy(max_policies=1)
    sim.store("shop/suspended", suspend=True)
    sim.store("shop/brief", duration="1m")
    sim.store("shop/next")
    assert sim.sampling() == ["shop/brief"]
    sim.wait(61)
    assert sim.tenants.next_expiry <= sim.now.wall
    sim.tenants.settle(sim.now)
    assert (sim.sampling(), len(sim.running())) == (["shop/next"], 3)

    sim.store("shop/suspended", suspend=False)
    assert sim.sampling() == ["shop/suspended"]
    assert sim.condition("shop/next", "Stalled").reason == "TooManyPolicies"


def test_idle_policies_in_many_namespaces_leave_the_clusters_places_free():
    sim = Tenancy()
    for number in range(MAX_TENANT_POLICIES):
        sim.store(f"team{number}/p", suspend=True)
    sim.store("late/p")
    assert sim.sampling() == ["late/p"]


def test_old_expired_policies_are_let_go_and_never_run_again():
    sim = Tenancy(max_policies=1)
    for number in range(MAX_IDLE_IN_NAMESPACE + 3):
        sim.store(f"shop/p{number}", duration="1m")
        assert sim.status(f"shop/p{number}").expires_at
        assert sim.sampling() == [f"shop/p{number}"]
        sim.wait(61)
    sim.tenants.settle(sim.now)
    assert len(sim.running()) == MAX_IDLE_IN_NAMESPACE
    for number in range(3, MAX_IDLE_IN_NAMESPACE + 3):
        sim.delete(f"shop/p{number}")
    assert (sim.sampling(), list(sim.running())) == ([], ["shop/p0", "shop/p1", "shop/p2"])


def test_a_suspension_does_not_wait_and_an_unreadable_one_frees_no_place():
    sim = Tenancy(max_policies=1)
    sim.store("bank/p")
    sim.store("bank/p", suspend=True, target={"all": True})
    sim.tenants.settle(sim.now)
    sim.store("bank/more")
    for _ in range(2 * SPARE_CHANGES):
        sim.store("shop/p")
    sim.store("shop/p", suspend=True)
    assert sim.sampling() == ["bank/p"]


FOR_ADMINISTRATORS = "Raise the agent's --max-map-memory, or the sysctl, for /srv/bank/ledger."


@pytest.mark.parametrize(
    "reason", ["NoPrivileges", "RateLimited", "NoTableMemory", "PythonNotLoaded", "NewerThanUs"]
)
@pytest.mark.parametrize("state", ["Profiling", "Failed"])
def test_a_tenant_is_not_told_what_only_an_administrator_may_do_or_know(reason, state):
    sim = Tenancy()
    sim.store("shop/p")
    sim.apply("cluster")
    measured = measurement()
    measured.quality.samples = 100
    measured.quality.culprits.add(
        binary="app", reason=reason, samples=50, message=FOR_ADMINISTRATORS
    )
    notices = [agent_pb2.Notice(reason=reason, message=FOR_ADMINISTRATORS)]
    sim.report("a", state=state, notices=notices, measurement=measured)
    assert sim.status("cluster").model_dump_json().count(FOR_ADMINISTRATORS) >= 2
    told = sim.status("shop/p").model_dump_json()
    assert not re.search("--max|sysctl|bank", told)
    assert told.count("ask the cluster's administrator") >= 2


@pytest.mark.parametrize(("depth", "remedy"), [(32, "Raise sampling"), (64, "raise the cap of 64")])
def test_a_tenant_at_the_cap_on_depth_is_not_told_to_raise_it(depth, remedy):
    sim = Tenancy(max_depth=64)
    sim.store("shop/p", sampling={"stackDepth": depth})
    measured = measurement()
    measured.quality.samples = 100
    message = "Its stacks are cut short. Raise sampling.stackDepth."
    measured.quality.culprits.add(binary="app", reason="Truncated", samples=50, message=message)
    sim.report("a", stack_depth=depth, measurement=measured)
    assert remedy in sim.status("shop/p").nodes[0].quality.culprits[0].message


def test_a_storm_of_edits_is_slowed_and_the_last_one_arrives():
    sim = Tenancy(max_policies=1)
    for _ in range(500):
        sim.store("shop/p")
    sim.store("bank/p")
    assert [policy.generation for policy in sim.assigned("a")] == [1 + SPARE_CHANGES, 1]
    sim.wait(CHANGE_REFILL_S)
    sim.tenants.settle(sim.now)
    assert (sim.assigned("a")[0].generation, sim.tenants.is_settled) == (500, True)
    sim.delete("shop/p")
    sim.store("shop/again")
    assert list(sim.running()) == ["bank/p"]


def test_a_spec_that_would_bloat_every_assignment_is_refused():
    sim = Tenancy()
    values = [f"{number:063}" for number in range(200)]
    selector = {"matchExpressions": [{"key": "a", "operator": "In", "values": values}]}
    sim.store("shop/p", target={"pods": {"selector": selector}})
    assert (sim.running(), sim.condition("shop/p", "Stalled").reason) == ({}, "SpecTooLarge")


def test_a_policy_with_no_allowed_kind_of_profile_does_not_run():
    sim = Tenancy(profiles=())
    sim.store("shop/p")
    assert (sim.running(), sim.condition("shop/p", "Stalled").reason) == ({}, "ProfileNotAllowed")


@pytest.mark.parametrize("forged", ["9999-01-01T00:00:00Z", "9999-01-01T00:00:00"])
def test_a_forged_status_lengthens_no_run(forged):
    sim = Tenancy()
    sim.store("shop/p", duration="1m")
    body = sim._policies["shop/p"] | {"status": {"observedGeneration": 1, "expiresAt": forged}}
    sim.fleet.remove_policy("shop/p")
    sim.fleet.put_policy(body, sim.now)
    assert sim.assigned("a")[0].remaining_s == pytest.approx(60, abs=1)


@pytest.mark.parametrize(
    ("report", "type", "advice"),
    [
        ({"tax": 0.015}, "OverBudget", "over the budget of 1%. The largest"),
        ({"tax": 0.011}, "OverBudget", "frequencyHz: 49 would fit"),
        ({"tax": 0.015}, "OverBudget", "frequencyHz: 19 would fit"),
        (
            {"tax": 0.097},
            "OverBudget",
            "even 19 Hz would cost up to 4.23%: ask the cluster's",
        ),
        (throttled(43), "Throttled", "raise the cap of 1% on budget.maxCPUTax"),
        (throttled(43, "NodeCeiling"), "Throttled", "Tenants give way first"),
        (
            {"measurement": measurement(recorded=20000, map_full=5000)},
            "SamplesDropped",
            "cap of 16384 on collection.maxStacks, or shorten collection.interval to 7s, "
            "or lower sampling.frequencyHz to 49,",
        ),
    ],
)
def test_verdicts_and_remedies_keep_to_the_caps(report, type, advice):
    sim = Tenancy()
    sim.store("shop/p", sampling={"frequencyHz": 997}, budget={"maxCPUTax": "50%"})
    sim.report("a", **report)
    assert advice in sim.condition("shop/p", type).message


@pytest.mark.parametrize(
    ("allowed", "remedy"), [(["OnCPU"], "let tenants take one"), (["OnCPU", "OffCPU"], "add it to")]
)
def test_an_idle_tenant_is_told_to_add_off_cpu_only_if_it_may(allowed, remedy):
    sim = Tenancy(profiles=allowed)
    sim.store("shop/p")
    sim.report("a", measurement=measurement(recorded=0))
    assert remedy in sim.condition("shop/p", "Ready").message
