"""A tick that goes astray in the kernel is a drop, for the policies that wanted it and no other.

Injected fault: the record program is taken away, so that the kernel refuses the tail call.
"""

import time
from pathlib import Path

import pytest

from benchmarks.sampler import bare_sampler
from fleetprof.profiles.ledger import Ledger
from fleetprof.verdict.figures import block_ledger_of, ledger_of
from fleetprof_agent.collectors.plan import Plan
from tests.support.engine import spec
from tests.support.sampling import BLOCKS, OFF_CPU, ON_CPU, plan_of, slot_for
from tests.support.sleepers import Sleeper, off_cpu_spec
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


def test_it_shows_in_the_report_and_the_profile_with_its_cause(engine, workloads):
    busy, idle = [workloads.cgroup("busy")], [workloads.cgroup("idle")]
    engine.apply(
        on=spec(97, cgroups=busy), off=off_cpu_spec(cgroups=busy), other=spec(97, cgroups=idle)
    )
    workloads.start("busy", "split")
    Sleeper(workloads, "busy", "pingpong", 1000).workload.go()
    engine.wait_for_samples("on", 5)
    assert "LedgerImbalance" not in engine.notices("on")

    engine.sampler.programs.recorders["oncpu"].delete(0)
    engine.sampler.programs.recorders["offcpu"].delete(0)
    engine.wait(lambda: ledger_of(engine.report("on").measurement).missed, "missed ticks")
    engine.wait(lambda: block_ledger_of(engine.report("off").measurement).missed, "missed blocks")
    assert "tail call" in engine.notices("on")["LedgerImbalance"]
    engine.expects_imbalance = True
    other = ledger_of(engine.stop()["other"].measurement)
    assert other.filtered == other.ticks > 0
    assert engine.profiles["on"].ledger.missed and engine.blocks["off"].ledger.missed


def test_each_such_tick_is_counted(workloads):
    target, asleep = workloads.start("app", "split"), workloads.hold("app", "true")
    with bare_sampler() as sampler:
        sampler.programs.recorders["oncpu"].delete(0)
        plan = plan_of(p=slot_for(target.pid, 499), bystander=slot_for(asleep.pid, 499))
        sampler.swap(plan)
        ledgers = {"p": Ledger(), "bystander": Ledger()}
        while ledgers["p"].ticks - ledgers["p"].filtered < 10:
            time.sleep(0.05)
            for name, reading in sampler.swap(plan).policies.items():
                ledgers[name] = sum(reading[ON_CPU].ledgers.values(), ledgers[name])
    ticks, filtered = ledgers["p"].ticks, ledgers["p"].filtered
    assert ledgers == {
        "p": Ledger(ticks, filtered, missed=ticks - filtered),
        "bystander": Ledger(ticks, filtered=ticks),
    }


def test_so_is_a_sample_that_a_stream_buffer_loses(workloads, monkeypatch):
    """Injected fault: the buffer gives nothing back."""
    target = workloads.start("app", "split")
    with bare_sampler() as sampler:
        sampler.swap(plan_of(p=slot_for(target.pid, 499, pages=64)))
        monkeypatch.setattr("fleetprof_agent.collectors.buffers.Stream.read", lambda _: {})
        until_s = time.clock_gettime(~target.pid << 3 | 2) + 0.1
        while time.clock_gettime(~target.pid << 3 | 2) < until_s:
            time.sleep(0.05)
        ledger = sum(sampler.swap(Plan()).policies["p"][ON_CPU].ledgers.values(), Ledger())
    assert (ledger.recorded, ledger.balanced) == (0, True) and ledger.missed > 0


def test_the_lost_end_of_a_long_block_is_a_drop_of_its_own_policy_alone(workloads):
    """Injected fault: the ring is gone. The policies have changed places since the block began."""
    gated, asleep = workloads.hold("app", "sleep", "infinity"), workloads.hold("app", "true")
    with bare_sampler() as sampler:
        sampler.load(OFF_CPU)
        own, other = slot_for(gated.pid, blocks=BLOCKS), slot_for(asleep.pid, blocks=BLOCKS)
        sampler.swap(plan_of(own=own, other=other))
        gated.go()
        status = Path(f"/proc/{gated.pid}/stat")
        wait_for(
            lambda: (
                "(sleep) S" in status.read_text()
                and sampler.collectors[OFF_CPU].hook.blocks.read_all()[0]
            )
        )
        sampler.swap(plan := plan_of(other=other, own=own))
        sampler.maps.rings.delete(sampler._active.index)
        gated.kill()
        readings = sampler.swap(plan).policies
    lost = {
        name: sum(ledger.buffer_full for ledger in reading[OFF_CPU].ledgers.values())
        for name, reading in readings.items()
    }
    assert lost["own"] > 0 == lost["other"]
