"""The real link to a scripted operator that asks for fewer reports. Snapshots are made up."""

import asyncio
import time

import pytest

from fleetprof.api import agent_pb2
from fleetprof.daemon.address import Address
from fleetprof_agent.assignment import PolicyHistory, policy_from
from fleetprof_agent.control.link import Link
from fleetprof_agent.engine.loop import MAX_SLEEP_S
from fleetprof_agent.engine.snapshot import PolicyFacts, Snapshot
from tests.support.scripted_agent import breach, measurement, obedient, throttled
from tests.support.scripted_operator import ScriptedOperator

POLICY = agent_pb2.AssignedPolicy(uid="p", generation=1, spec_json='{"target": {"all": true}}')


def snapshot(number, age_s=0, policy=POLICY, **fields):
    report = agent_pb2.Report(host={"timers": number}, policies=[obedient(policy, **fields)])
    facts = {"p": PolicyFacts(policy_from(policy), PolicyHistory(), None)}
    return Snapshot(report, facts, 0, time.monotonic() - age_s)


def heard(fewer_reports, *steps):
    """Each step is a snapshot, and whether to wait for it to arrive."""

    async def scene(operator):
        assigned = asyncio.Event()
        link = Link(Address("127.0.0.1", operator.port), "node", lambda _: assigned.set())
        async with asyncio.timeout(MAX_SLEEP_S - 5), asyncio.TaskGroup() as group:
            running = group.create_task(link.run())
            await assigned.wait()
            for each, arrives in steps:
                link.report(each)
                await asyncio.sleep(0.2)
                while arrives and not (
                    operator.report and operator.report.host == each.report.host
                ):
                    await asyncio.sleep(0.02)
            running.cancel()

    with ScriptedOperator() as operator:
        operator.assign(fewer_reports)
        asyncio.run(scene(operator))
        return [report.host.timers for report in operator.reports]


def test_a_small_fleet_hears_every_report():
    assert heard(False, *((snapshot(n), True) for n in (1, 2, 3))) == [1, 2, 3]


def test_a_large_one_hears_every_other_of_those_that_only_have_newer_figures():
    steps = ((snapshot(n, tax=n / 1000, targets=n), n % 2) for n in range(1, 6))
    assert heard(True, *steps) == [1, 3, 5]


@pytest.mark.parametrize(
    "news",
    [
        {"tax": 0.02},
        {"measurement": measurement(map_full=1)},
        {"measurement": None},
        {"state": "Failed"},
        {"generation": 2},
        {"last_breach": breach()},
        {"notices": [{"reason": "RateLimited"}]},
        {"export": {"failed": True, "reason": "Refused"}},
        throttled(7),
    ],
    ids=lambda news: next(iter(news)),
)
def test_news_is_never_left_out_as_it_begins_or_as_it_ends(news):
    steps = snapshot(1), snapshot(2, **news), snapshot(3)
    assert heard(True, *((each, True) for each in steps)) == [1, 2, 3]


def test_a_short_interval_leaves_no_room_to_leave_one_out():
    spec = '{"target": {"all": true}, "collection": {"interval": "1s"}}'
    brief = agent_pb2.AssignedPolicy(uid="p", generation=1, spec_json=spec)
    assert heard(True, *((snapshot(n, policy=brief), True) for n in (1, 2))) == [1, 2]


def test_a_report_is_not_held_past_the_heartbeat():
    assert heard(True, (snapshot(1, age_s=MAX_SLEEP_S - 1), True), (snapshot(2), True)) == [1, 2]
