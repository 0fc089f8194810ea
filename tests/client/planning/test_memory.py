"""The planner repeats some of the agent's arithmetic. These tests hold the two together."""

import mmap

import pytest

from fleetprof.api.policy import parse_spec
from fleetprof_agent.bpfload import libbpf
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.collectors import maps, stacks
from fleetprof_agent.collectors.plan import FILLING
from fleetprof_agent.control.recording import Recording
from fleetprof_agent.engine.options import Options
from fleetprof_agent.runtimes.cpython.runtime import CPython
from fleetprof_client.planning import memory, model
from tests.support.waiting import wait_for


def wanted(specs, cores):
    return memory.wanted_bytes([(spec, spec.collection.max_stacks) for spec in specs], cores)


@pytest.mark.bpf
@pytest.mark.shares
def test_map_memory_is_what_a_running_agent_reports(monkeypatch, workloads):
    """The target sleeps: one that runs brings tables, which the planner leaves out."""
    target = workloads.hold("app", "true")
    monkeypatch.setattr(memory, "PAGE_BYTES", mmap.PAGESIZE)
    settings = {
        "least": (19, {"interval": "1s"}),
        "by-ticks": (499, {"maxStacks": 1 << 16, "interval": "2s"}),
        "by-quota": (997, {"maxStacks": 20_000}),
        "stream": (19, {"mode": "Stream", "bufferPages": 256}),
    }
    specs = {
        name: parse_spec(
            {
                "target": {"pids": [target.pid]},
                "sampling": {"frequencyHz": hz, "kernelStacks": False},
                "collection": collection,
            }
        )
        for name, (hz, collection) in settings.items()
    }
    recording = Recording(specs, "", Options(speaks_for_node=False))
    recording.start()
    try:
        # The second side's counts are made at the first swap.
        wait_for(lambda: recording.report.policies[0].HasField("measurement"))
        host = recording.report.host
    finally:
        recording.stop()
    assert wanted(specs.values(), host.online_cpus) == pytest.approx(host.map_bytes, rel=0.01)


@pytest.mark.bpf
@pytest.mark.shares
@pytest.mark.parametrize("cores", [1, 12, 64, 384])
def test_the_fixed_maps_and_the_ring_follow_the_cores_as_in_the_agent(cores, monkeypatch):
    """The agent is told of more CPUs than there are. Its maps are real, but nothing reads them."""
    for module in (libbpf, maps):
        monkeypatch.setattr(module, "possible_cpus", lambda: cores)
    made = maps.Maps()
    made.fixed += [libbpf.Map(*shape) for shape in CPython.MAPS]
    made.close()
    expected = made.fixed.bytes + maps.first_ring_bytes()
    assert wanted([], cores) == pytest.approx(expected, rel=0.01)


def test_the_limits_are_those_of_the_agent():
    assert Options().max_map_bytes == memory.CEILING_BYTES
    assert (shared.MAX_POLICIES, stacks.MAX_AGE_S) == (model.MAX_POLICIES, model.RESEND_S)
    assert FILLING == memory._GROWS_AT
    assert Options().max_node_tax == model.NODE_CEILING
