"""The model on round costs, so that every expected figure can be worked out on paper."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetprof.api.policy import parse_spec
from fleetprof_client.planning import wording
from fleetprof_client.planning.costs import NAMES, THIS_HOST, Costs, stored_costs
from fleetprof_client.planning.forecast import forecast
from fleetprof_client.planning.model import Fleet

FREE = Costs(**dict.fromkeys(NAMES, 0) | {"cold_factor": 1})
TEN_CORES = Fleet(cores=10)


def spec(hz=1000, depth=50, unwind="FramePointer", **rest):
    sampling = {"frequencyHz": hz, "stackDepth": depth, "unwind": unwind}
    return parse_spec({"target": {"pids": [1]}, "sampling": sampling, **rest})


def plan(*specs, fleet=TEN_CORES, **costs):
    return forecast({f"p{n}": each for n, each in enumerate(specs)}, fleet, replace(FREE, **costs))


def test_filtered_ticks_cost_an_interrupt_and_idle_cpus_cost_nothing():
    fleet = replace(TEN_CORES, busy=0.5, target_share=0.1)
    costs = {"tick_ns": 10_000, "filter_ns": 200, "sample_ns": 1000, "frame_ns": 100}
    (policy,) = plan(spec(), fleet=fleet, **costs).policies
    assert policy.traffic.samples == pytest.approx(500)
    # Of 10 s of CPU time: 5,000 interrupts; 5,000 filters and 500 samples of 6 microseconds.
    assert policy.tax == pytest.approx((0.005, 0.0004, 0, 0))
    # The target feels every one of its own 1,000 ticks a second, however small it is.
    assert policy.slowdown == pytest.approx(0.0162)


def test_each_policy_pays_for_its_own_unwinder_and_the_node_for_both_walks():
    found = plan(spec(), spec(unwind="Auto"), frame_ns=100, table_frame_ns=60)
    assert [each.tax.bpf for each in found.policies] == pytest.approx([0.005, 0.008])
    assert found.tax.bpf == pytest.approx(0.013)


@pytest.mark.parametrize("exclude", [{"cgroups": ["/a"]}, {"namespaces": ["a"]}])
def test_with_any_exclusion_a_policy_on_everything_has_only_the_targets_share(exclude):
    fleet = replace(TEN_CORES, target_share=0.1)
    found = plan(spec(target={"all": True, "exclude": exclude}), fleet=fleet)
    assert found.traffic.samples == pytest.approx(1000)


def test_a_policy_on_everything_takes_all_of_the_busy_time():
    fleet = replace(TEN_CORES, target_share=0.1)
    assert plan(spec(target={"all": True}), fleet=fleet).traffic.samples == 10_000


def test_a_shared_timer_counts_once_for_the_node_and_in_full_for_each_and_overhead_is_the_nodes():
    costs = {"tick_ns": 10_000, "frame_ns": 100, "idle_ns_per_s": 1e6}
    found = plan(spec(depth=20), spec(depth=50), spec(2000, 10), **costs)
    assert [policy.tax for policy in found.policies] == [
        pytest.approx((0.01, 0.002, 0, 0)),
        pytest.approx((0.01, 0.005, 0, 0)),
        pytest.approx((0.02, 0.002, 0, 0)),
    ]
    assert (found.timers, found.tax) == (2, pytest.approx((0.03, 0.007, 0, 0.0001)))


def test_policies_within_their_budgets_can_be_over_the_ceiling_together():
    budget = {"maxCPUTax": "4%"}
    apart = plan(spec(3001, budget=budget), spec(2999, budget=budget), tick_ns=10_000)
    sharing = plan(spec(3001, budget=budget), spec(3001, budget=budget), tick_ns=10_000)
    assert not any(policy.over_budget for policy in apart.policies)
    assert (apart.over_ceiling, sharing.over_ceiling) == (True, False)


@pytest.mark.parametrize(
    ("budget", "costs", "highest"),
    [
        ({"maxCPUTax": "1%"}, {}, 997),
        ({"maxCPUTax": "0.1%"}, {}, 97),
        ({"maxTargetSlowdown": "0.2%"}, {}, 199),
        ({"maxCPUTax": "50%", "maxTargetSlowdown": "50%"}, {}, 4999),
        ({}, {"tick_ns": 1}, 9973),
        ({"maxCPUTax": "0.0015%"}, {}, None),
        ({}, {"interval_ns": 2e9}, None),
        ({}, {"idle_ns_per_s": 6e8}, None),
    ],
)
def test_the_highest_prime_fits_both_budgets_and_the_ceiling(budget, costs, highest):
    found = plan(spec(budget=budget), **{"tick_ns": 10_000, **costs})
    assert found.policies[0].highest_hz == highest


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.builds(Fleet, cores=st.integers(1, 256), stacks=st.integers(1, 10**7)),
    st.integers(1, 512),
    st.sampled_from(["Aggregate", "Stream"]),
    st.integers(1, 400),
)
def test_at_the_stored_costs_the_next_prime_is_over_the_budget(fleet, depth, mode, hundredths):
    def at(hz):
        budget = {"maxCPUTax": f"{hundredths / 100}%"}
        specs = {"p": spec(hz, depth, collection={"mode": mode}, budget=budget)}
        return forecast(specs, fleet, stored_costs()).policies[0]

    highest = at(19).highest_hz
    assert highest is None or not at(highest).over_budget
    above = (n for n in range((highest or 1) + 1, 10_000) if all(n % d for d in range(2, n)))
    assert (prime := next(above, None)) is None or at(prime).over_budget


def test_the_agent_pays_for_distinct_stacks_and_in_stream_mode_for_each_sample():
    costs = {"new_stack_ns": 30_000, "stream_agent_ns": 2000}
    (aggregate,) = plan(spec(), **costs).policies
    (stream,) = plan(spec(collection={"mode": "Stream"}), **costs).policies
    # 1,000 stacks are new again every 300 s; at worst, all 10,000 samples a second are.
    assert aggregate.tax.agent == pytest.approx(0.00001)
    assert aggregate.worst_tax == pytest.approx(0.03)
    assert stream.tax.agent - aggregate.tax.agent == pytest.approx(0.002)


def test_a_file_holds_each_stack_once_and_each_timestamp():
    costs = {"stack_bytes": 10, "frame_bytes": 1, "timestamp_bytes": 5}
    assert plan(spec(), **costs).traffic.compressed_bytes == pytest.approx(6000, rel=1e-6)
    streamed = plan(spec(collection={"mode": "Stream"}), **costs)
    assert streamed.traffic.compressed_bytes == pytest.approx(56_000, rel=1e-6)


def test_cold_caches_raise_bpf_time_at_low_rates_only():
    slow, fast = plan(spec(10), spec(1000), sample_ns=1000, cold_factor=3).policies
    assert (slow.slowdown, fast.slowdown) == pytest.approx((0.00003, 0.001))


def test_more_stacks_than_the_quota_grow_the_map_or_are_dropped():
    varied = replace(TEN_CORES, stacks=30_000)
    grows, fixed = (plan(spec(collection={"autoGrow": on}), fleet=varied) for on in (True, False))
    assert (grows.policies[0].drops, fixed.policies[0].drops) == (False, True)
    assert grows.map_bytes > fixed.map_bytes
    assert "would drop samples" in " ".join(wording.warnings(fixed))


def test_map_memory_stops_at_the_ceiling_and_says_so():
    found = plan(spec(collection={"mode": "Stream", "bufferPages": 4096}))
    assert found.map_bytes == 64 << 20
    assert "--max-map-memory" in " ".join(wording.warnings(found))


def test_measuring_clears_the_caveat_only_from_what_it_measured():
    costs = stored_costs().with_values({"tick_ns": 1}, THIS_HOST, "measured")

    def clear(hz, fleet=TEN_CORES):
        bases = wording.bases(forecast({"p": spec(hz)}, fleet, costs))
        return {figure for figure, basis in bases.items() if basis == "costs measured here"}

    assert clear(997) == {"interrupt", "bpf", "slowdown"}
    assert clear(19) == clear(997, replace(TEN_CORES, unwinder="Dwarf")) == {"interrupt"}
