from fleetprof_operator.state.namespaces import MAX_SELECTED
from tests.support.simulated_fleet import SimulatedFleet

PAYMENTS = {"team": "payments"}
SELECTED = {"namespaceSelector": {"matchLabels": PAYMENTS}}


def put(sim, name, labels, uid="", created=""):
    metadata = {"name": name, "uid": uid or name, "labels": labels, "creationTimestamp": created}
    sim.fleet.put_namespace({"metadata": metadata})


def test_only_the_nodes_of_a_policy_whose_selection_changed_are_told():
    sim, told = SimulatedFleet("a", "b"), []
    sim.apply(target={"pods": SELECTED | {"namespaces": ["shop", "bank"]}}, nodeNames=["a"])
    sim.apply("other")
    sim.fleet.listeners.append(told.extend)
    put(sim, "bank", None)
    put(sim, "unnamed", PAYMENTS)
    assert told == []
    put(sim, "shop", PAYMENTS)
    put(sim, "shop", PAYMENTS | {"more": "labels"})
    assert (told, sim.assigned("a")[0].selected_namespaces) == (["a"], ["shop"])


def test_a_late_deletion_event_spares_the_successor():
    sim = SimulatedFleet("a")
    sim.apply(target={"pods": SELECTED})
    put(sim, "shop", PAYMENTS, uid="new")
    sim.fleet.remove_namespace("shop", "old")
    assert sim.assigned("a")[0].selected_namespaces == ["shop"]
    sim.fleet.remove_namespace("shop", "new")
    sim.report("a")
    assert sim.assigned("a")[0].selected_namespaces == []
    assert "matches no namespace" in sim.message("Ready")


def test_past_the_limit_the_oldest_are_selected_and_ready_says_so():
    sim = SimulatedFleet("a")
    put(sim, "a-newcomer", PAYMENTS, created="2026")
    for number in range(MAX_SELECTED):
        put(sim, f"n{number}", PAYMENTS, created="2025")
    sim.apply(target={"pods": SELECTED})
    sim.report("a")
    selected = sim.assigned("a")[0].selected_namespaces
    assert (len(selected), "a-newcomer" in selected) == (MAX_SELECTED, False)
    assert f"only the oldest {MAX_SELECTED} are profiled" in sim.message("Ready")
