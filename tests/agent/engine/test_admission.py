from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from fleetprof.api.policy import parse_spec
from fleetprof_agent.collectors.buffers import stream_bytes
from fleetprof_agent.collectors.maps import BYTES_PER_COUNT
from fleetprof_agent.engine.admission import DesiredSampling, NodeCapacity, admit
from fleetprof_agent.engine.growth import Size
from fleetprof_agent.system.host import Limits, parse_cpu_list
from fleetprof_agent.targets.resolver import Resolved
from tests.support.engine import spec

LIMITS = Limits(cpus=(0, 1, 4, 5), max_sample_rate_hz=100_000, max_stack=127)
EVERYTHING = Resolved(everything=True)


def sampling_of(targets=EVERYTHING, **settings):
    parsed = parse_spec(spec(all=True, **settings))
    return DesiredSampling(
        parsed, targets, Size(parsed.collection.max_stacks, parsed.collection.buffer_pages)
    )


def test_cpu_lists_may_have_gaps():
    assert parse_cpu_list("0-1,4-5,9\n") == (0, 1, 4, 5, 9)


def test_a_large_quota_at_a_low_rate_allocates_little():
    admission = admit(
        {"p": sampling_of(hz=19, collection={"maxStacks": 1 << 20})},
        NodeCapacity(LIMITS, True, 64 << 20),
    )
    assert admission.map_entries < 5000
    assert admission.decisions["p"].slot.max_stacks == 1 << 20


def test_a_policy_without_targets_takes_no_place():
    desired = {f"idle{n}": sampling_of(Resolved()) for n in range(40)} | {"last": sampling_of()}
    states = [
        each.state
        for each in admit(desired, NodeCapacity(LIMITS, True, 64 << 20)).decisions.values()
    ]
    assert states == ["NoTargets"] * 40 + ["Profiling"]


def test_too_many_targets_refuse_the_later_policy():
    many = Resolved(cgroups=frozenset(range(1000)))
    decisions = admit(
        {n: sampling_of(many) for n in range(9)}, NodeCapacity(LIMITS, True, 64 << 20)
    ).decisions
    assert [decisions[n].state for n in range(9)] == ["Profiling"] * 8 + ["Failed"]
    assert decisions[8].notices[0].reason == "NodeFull"


def test_depth_is_limited_only_where_the_kernel_walks_the_stack():
    for walks_itself, depth in ((True, 512), (False, 126)):
        decision = admit(
            {"p": sampling_of(depth=512)}, NodeCapacity(LIMITS, walks_itself, 64 << 20)
        ).decisions["p"]
        assert decision.slot.stack_depth == depth
        assert bool(decision.notices) is not walks_itself


COLLECTIONS = st.one_of(
    st.fixed_dictionaries({"maxStacks": st.integers(1, 1 << 20)}),
    st.integers(0, 12).map(lambda power: {"mode": "Stream", "bufferPages": 1 << power}),
)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 10_000), COLLECTIONS), min_size=1, max_size=32),
    st.integers(4 << 20, 64 << 20),
)
def test_memory_never_outgrows_the_ceiling_and_a_cut_is_said(policies, free_bytes):
    desired = {str(n): sampling_of(hz=hz, collection=each) for n, (hz, each) in enumerate(policies)}
    admission = admit(desired, NodeCapacity(LIMITS, True, free_bytes))

    used_bytes = admission.map_entries * BYTES_PER_COUNT
    for uid, decision in admission.decisions.items():
        slot, asked = decision.slot, desired[uid].size
        if slot.buffer_pages:
            used_bytes += stream_bytes(slot.buffer_pages, len(LIMITS.cpus))
        was_cut = slot.max_stacks < asked.max_stacks or 0 < slot.buffer_pages < asked.buffer_pages
        assert [notice.reason for notice in decision.notices] == ["MapMemoryLimited"] * was_cut
    assert 0 < used_bytes <= free_bytes


def tenants(targets=lambda _number: EVERYTHING, **counts):
    """So many policies in each namespace, oldest first."""
    return {
        f"{namespace}/{n}": sampling_of(targets(number))._replace(namespace=namespace)
        for number, (namespace, count) in enumerate(counts.items())
        for n in range(count)
    }


def running(desired, free_bytes=64 << 20):
    decisions = admit(desired, NodeCapacity(LIMITS, True, free_bytes)).decisions
    return {uid: each.slot for uid, each in decisions.items() if each.state == "Profiling"}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 8), min_size=1, max_size=40), st.integers(0, 4), st.randoms())
def test_places_are_shared_evenly_and_a_newcomer_displaces_one_at_most(counts, cluster, random):
    desired = tenants(**{f"n{at}": count for at, count in enumerate(counts)})
    desired |= {f"c{n}": sampling_of() for n in range(cluster)}
    placed = running(desired)
    assert len(placed) == min(len(desired), 32)
    held = Counter(desired[uid].namespace for uid in placed)
    assert held.pop("", 0) == cluster
    for at, count in enumerate(counts):
        assert held[f"n{at}"] >= min(count, max(held.values()) - 1)

    again = [(uid, each._replace(is_running=uid in placed)) for uid, each in desired.items()]
    random.shuffle(again)
    assert running(dict(again)).keys() == placed.keys()
    assert len(placed.keys() - running(tenants(late=1) | dict(again)).keys()) <= 1


def test_a_namespace_with_very_many_containers_leaves_the_others_room_in_the_filter():
    def containers(number):
        ids = range(10_000 * number, 10_000 * number + (8190, 10, 5000)[number])
        return Resolved(pods=frozenset({frozenset(ids)}))

    assert list(running(tenants(containers, big=2, small=1))) == ["small/0"]
    assert list(running(tenants(containers, big=2))) == ["big/0", "big/1"]
    assert len(running(tenants(containers, big=1, small=1, other=1))) == 2


def test_map_memory_is_split_by_namespace_and_not_by_policy():
    slots = running(tenants(many=5, one=1), free_bytes=6000 * BYTES_PER_COUNT)
    held = Counter()
    for uid, slot in slots.items():
        held[uid.partition("/")[0]] += slot.max_stacks
    assert len(slots) == 6
    assert held.total() <= 6000
    assert held["one"] > 6000 / 4
