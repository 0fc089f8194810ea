"""Throttling for OffCPU: against a model of what it costs, and on the real kernel."""

import os
from datetime import UTC, datetime

import pytest

from fleetprof.api.policy import parse_spec
from fleetprof.api.units import format_percent
from fleetprof.profiles.ledger import Ledger
from fleetprof.verdict.figures import cpu_tax, target_slowdown
from fleetprof.verdict.node import node_entry
from fleetprof_agent.accounting.account import Account, measurement
from fleetprof_agent.budgets.enforcer import BudgetEnforcer
from fleetprof_agent.collectors.registry import COLLECTORS
from fleetprof_agent.collectors.usage import Usage
from fleetprof_agent.system.host import Limits
from tests.support import not_emulated
from tests.support.engine import LiveEngine
from tests.support.not_emulated import TICK_COST
from tests.support.sampling import OFF_CPU, ON_CPU
from tests.support.sleepers import Sleeper, off_cpu_spec

SECOND_NS, TICK_NS = 10**9, 10_000


def second_of(enforcer, spec, hook, stacks):
    """On one CPU that the target keeps busy. `stacks` is the share that every block would take."""
    settings = {
        kind: COLLECTORS[kind].settings_for(spec, throttle.rate_hz, Limits((0,), 100_000, 127))[0]
        for kind, throttle in enforcer.throttles.items()
    }
    hook_ns, stacks_ns = (
        round(hook * SECOND_NS),
        round(stacks * SECOND_NS / settings[OFF_CPU].one_in),
    )
    kinds = {
        OFF_CPU: Usage(
            {}, 0, hook_ns, stacks_ns, filter_on_targets_ns=hook_ns, target_cpu_ns=SECOND_NS
        )
    }
    if ON_CPU in settings:
        ticks = settings[ON_CPU].frequency_hz
        kinds[ON_CPU] = Usage(
            {0: Ledger(ticks, recorded=ticks)}, ticks, interrupts_on_targets=ticks
        )
    return Account(SECOND_NS, SECOND_NS, kinds, settings)


def settled(budget, hook, stacks, intervals=3, enforcer=None, **settings):
    more = {"budget": {"action": "Throttle", "maxCPUTax": "100%", **budget}}
    spec = parse_spec(off_cpu_spec(all=True, more=more, **settings))
    enforcer = enforcer or BudgetEnforcer(spec, 1, None, None)
    for _ in range(intervals):
        account = second_of(enforcer, spec, hook, stacks)
        enforcer.after_interval(account, account, 0.0, TICK_NS)
    return enforcer, measurement(second_of(enforcer, spec, hook, stacks), TICK_NS)


def test_blocks_are_thinned_to_fit_and_no_longer_when_the_load_falls():
    enforcer, figures = settled({"maxCPUTax": "2%"}, hook=0.005, stacks=0.3)
    assert 0.01 < cpu_tax(figures) <= 0.02 and enforcer.throttles[OFF_CPU].cap.cause == "CPUTax"
    enforcer, figures = settled({"maxCPUTax": "2%"}, 0.005, 0.001, intervals=8, enforcer=enforcer)
    assert figures.off_cpu.one_in == 1 and enforcer.throttles[OFF_CPU].cap is None


def test_a_cheap_kind_keeps_its_rate_and_two_dear_ones_share():
    enforcer, figures = settled({}, hook=0.005, stacks=0.3, both=True, hz=97)
    assert enforcer.throttles[ON_CPU].cap is None and 0.025 < target_slowdown(figures) <= 0.05
    enforcer, figures = settled({}, hook=0.005, stacks=0.002, both=True, hz=9973)
    assert enforcer.throttles[OFF_CPU].cap is None and 0.025 < target_slowdown(figures) <= 0.05
    enforcer, figures = settled({}, hook=0.005, stacks=0.3, both=True, hz=9973)
    assert min(figures.cost.interrupt_ns, figures.off_cpu.stacks_ns) > 0.01 * SECOND_NS
    assert target_slowdown(figures) <= 0.05


def test_nothing_fits_where_the_hook_alone_is_over_the_budget():
    enforcer, _ = settled({"maxCPUTax": "1%"}, hook=0.02, stacks=0.1)
    assert enforcer.throttles[OFF_CPU].cap.no_rate_fits


def ping_pong(workloads, cgroup):
    sleeper = Sleeper(workloads, cgroup, "pingpong", 10**6, cpu=max(os.sched_getaffinity(0)))
    os.setpriority(os.PRIO_PROCESS, sleeper.pid, -5)  # A slowdown needs CPU time to rest on.
    sleeper.go().workload.go()
    return sleeper


def thinned(engine, name):
    def ready():
        report = engine.report(name)
        return report.measurement.off_cpu.one_in == report.one_in > 1 and report

    return engine.wait(ready, f"{name} to be thinned")


@pytest.mark.bpf
@TICK_COST
@not_emulated.TICK_COST
def test_a_ping_pong_is_flagged_then_thinned_with_weights_that_keep_its_time(workloads):
    def policy(action, slowdown="100%"):
        budget = {"action": action, "maxCPUTax": "100%", "maxTargetSlowdown": slowdown}
        return off_cpu_spec("1us", all=True, more={"budget": budget})

    with LiveEngine(workloads.root) as engine:
        game = ping_pong(workloads, "app")
        engine.apply(whole=policy("Flag", "1%"))
        full = engine.wait(lambda: target_slowdown(engine.report("whole").measurement))
        spec, now = parse_spec(policy("Flag", format_percent(full / 2))), datetime.now(UTC)
        report = engine.report("whole")
        entry = node_entry("n", spec, report.generation, report, 0, now)
        over = next(each for each in entry.conditions if each.type == "OverBudget")
        assert (over.status, over.reason, entry.samples) == ("True", "TargetSlowdown", None)
        assert "would fit: set budget.action to Throttle" in over.message

        engine.apply(thin=policy("Throttle", format_percent(full / 2)))
        report = thinned(engine, "thin")
        assert report.restraint.cause == "TargetSlowdown"
        engine.wait(lambda: engine.blocks["thin"].ledger.thinned > 30_000, "enough blocks")
        parts = [each for each in engine.blocks["thin"].intervals if each.one_in > 1]
        game.workload.kill()

    ledger = sum((each.ledger for each in parts), Ledger())
    assert ledger.balanced and not ledger.dropped
    wanted = ledger.ticks - ledger.filtered
    stood_for = sum((each.ledger.recorded + each.ledger.short) * each.one_in for each in parts)
    assert stood_for == pytest.approx(wanted, rel=0.05)
    # Of two threads on one CPU, one is always away, and both while a neighbour runs. The few long
    # blocks that this makes are hit or missed by chance, so the bounds are wide; without weights
    # the figure would be a fraction of the lower one.
    away = sum(each.counts.total() for each in parts) / sum(each.duration_ns for each in parts)
    assert 0.75 < away < 4


@pytest.mark.bpf
@TICK_COST
def test_the_nodes_ceiling_thins_a_policy_that_only_flags(workloads):
    with LiveEngine(workloads.root, max_node_tax=0.01) as engine:
        game = ping_pong(workloads, "app")
        engine.apply(flagged=off_cpu_spec(all=True, kernel=False))
        assert thinned(engine, "flagged").restraint.cause == "NodeCeiling"
        game.workload.kill()
