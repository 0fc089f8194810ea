"""What status says of a policy that takes OffCPU."""

from fleetprof.api import agent_pb2
from fleetprof.api.caps import Caps
from fleetprof.api.policy import parse_spec
from tests.support.simulated_fleet import SimulatedFleet
from tests.support.verdicts import MILLISECOND, judge, measured, report


def blocks(one_in=1, hook_ms=10, stacks_ms=20, blocked_ns=10**9, samples=0, **outcomes):
    """A report's fields. Of ten seconds on two CPUs, 200 ms are a tax of 1%."""
    ledger = {"ticks": sum(outcomes.values()), **outcomes}
    cpus = [ledger, {"cpu": 1, "ticks": samples, "recorded": samples}]
    figures = measured({"bpf": hook_ms + stacks_ms}, cpus, hz=19 * bool(samples))
    off_cpu = {"blocks": ledger, "one_in": one_in, "blocked_ns": blocked_ns}
    off_cpu |= {"hook_ns": hook_ms * MILLISECOND, "stacks_ns": stacks_ms * MILLISECOND}
    measurement = agent_pb2.Measurement(**figures, off_cpu=off_cpu)
    return {"measurement": measurement, "one_in": one_in, "frequency_hz": 19 * bool(samples)}


def test_samples_and_blocks_have_a_ledger_each():
    both = blocks(samples=190, filtered=500, short=80, thinned=15, recorded=4, map_full=1)
    entry, conditions = judge(report(**both), profiles=["OnCPU", "OffCPU"])
    assert (entry.samples.ticks, entry.samples.dropped.map_full) == (190, 0)
    assert entry.to_api()["offCPU"] == {
        "oneIn": 1,
        "blocks": 600,
        "filtered": 500,
        "short": 80,
        "thinned": 15,
        "recorded": 4,
        "dropped": {"mapFull": 1, "bufferFull": 0, "missed": 0, "unwritten": 0},
    }
    dropped = conditions["SamplesDropped"]
    assert (dropped.status, dropped.reason) == ("True", "MapFull")
    assert "1 of 195 samples and blocks" in dropped.message and "minBlock" in dropped.message


def test_over_budget_gives_the_thinning_that_fits_or_says_that_none_does():
    def message(**cost):
        conditions = judge(report(**blocks(recorded=9, **cost)), profiles=["OffCPU"])[1]
        assert "Hz" not in conditions["OverBudget"].message + conditions["Ready"].message
        return conditions["OverBudget"].message

    assert "Recording one block in 8 would fit" in message(hook_ms=100, stacks_ms=750)
    assert "would still cost 1.5%" in message(hook_ms=300, stacks_ms=750)


def test_a_fleets_status_follows_the_thinning_and_tells_a_long_block_from_none():
    sim = SimulatedFleet("a", "b")
    sim.apply(profiles=["OffCPU"], sampling={"frequencyHz": 100})
    sim.report("a", "b", **blocks(blocked_ns=0, short=3))
    assert "none has left a CPU" in sim.message("Ready")
    assert sim.verdict("AliasingRisk").startswith("False")
    sim.report("a", "b", **blocks())
    assert "Nothing recorded" not in sim.message("Ready")
    for one_in in (4, 9):
        sim.report("a", "b", **blocks(one_in, recorded=5), restraint={"cause": "CPUTax"})
        assert f"a records one block in {one_in}," in sim.message("Throttled")
        assert f"Also on b (one block in {one_in})" in sim.message("Throttled")


def test_a_tenant_gets_off_cpu_only_where_the_caps_list_it():
    spec = parse_spec({"target": {"all": True}, "profiles": ["OnCPU", "OffCPU"]})
    capped = Caps().apply(spec)
    assert not capped.spec.takes_off_cpu
    assert "profiles is [OnCPU], not [OnCPU, OffCPU]" in capped.changes
    assert Caps(profiles=("OnCPU", "OffCPU")).apply(spec).spec.takes_off_cpu
