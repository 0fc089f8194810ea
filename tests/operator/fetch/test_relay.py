"""A fetch over more nodes, and slower ones, than real calls could give. gRPC's calls are faked."""

import asyncio
import contextlib

import pytest
from prometheus_client import CollectorRegistry

from fleetprof.api import reply
from fleetprof_operator.channel import uploads
from fleetprof_operator.fetch import relay
from fleetprof_operator.fetch.audit import Audit, DeniedError
from fleetprof_operator.fetch.redemption import MAX_CONFINED, TENANT_AT_ONCE, FetchSlots
from fleetprof_operator.fetch.relay import NODES_AT_ONCE, CutError
from tests.support.faked_uploads import Nodes
from tests.support.gateway import endless, upload_of


def test_each_of_5000_nodes_is_asked_once_and_only_a_few_at_a_time():
    nodes = Nodes(5000, lambda query, name: upload_of(query, name, name.encode(), b"!"))
    events = asyncio.run(nodes.fetch())
    profiles = {event.node: event.profile for event in events if isinstance(event, reply.Answer)}
    assert profiles == {name: f"{name}!".encode() for name in nodes.fleet.nodes}
    # A call that has been answered takes a turn of the loop to end.
    assert NODES_AT_ONCE <= nodes.most_calls <= 2 * NODES_AT_ONCE


def test_a_reader_that_stalls_holds_the_nodes_back_and_is_then_cut_off(monkeypatch):
    monkeypatch.setattr(relay, "STALL_S", 0.02)
    nodes = Nodes(100, endless)

    async def take_only_the_plan(data):
        if not data.startswith(reply.OPENING):
            await asyncio.Future()

    async def stall():
        with pytest.raises(CutError):
            await nodes.fetch(take_only_the_plan)
        await asyncio.gather(*nodes.calls)

    asyncio.run(stall())
    assert 0 < nodes.reads <= 2 * NODES_AT_ONCE  # A start and one chunk each.


@pytest.mark.parametrize(
    ("module", "limit", "script"),
    [
        (uploads, "START_TIMEOUT_S", lambda query, name: None),
        (uploads, "_END_TIMEOUT_S", lambda query, name: iter([next(upload_of(query, name))])),
        (relay, "FETCH_TIMEOUT_S", lambda query, name: None),
    ],
    ids=["never starts", "never ends", "the whole fetch"],
)
def test_a_silent_node_times_out_and_the_reader_hears_meanwhile(monkeypatch, module, limit, script):
    nodes = Nodes(NODES_AT_ONCE + 1, script)
    monkeypatch.setattr(module, limit, 0.1)
    monkeypatch.setattr(reply, "WAITING_EVERY_S", 0)
    events = asyncio.run(nodes.fetch())
    missing = [event.reason for event in events if isinstance(event, reply.Missing)]
    assert missing == ["TimedOut"] * (NODES_AT_ONCE + 1)
    assert reply.Waiting() in events


def test_an_agent_that_goes_away_is_not_waited_for():
    def leave(query, name):
        asyncio.get_running_loop().call_soon(nodes.uploads.close, nodes.uploads.streams[name])

    nodes = Nodes(1, leave)
    assert asyncio.run(nodes.fetch())[-1].reason == "Broken"


def new_slots():
    return FetchSlots(Audit(CollectorRegistry()).running)


def test_a_tenant_cannot_fetch_without_end(monkeypatch):
    def fetch(confined_to, times):
        for _ in range(times):
            with slots.take(confined_to):
                pass

    monkeypatch.setattr("fleetprof_operator.fetch.redemption._TENANT_PER_S", 1e-9)
    slots = new_slots()
    fetch("shop", TENANT_AT_ONCE)
    with pytest.raises(DeniedError, match="shop has fetched too often"):
        fetch("shop", 1)
    fetch("other", 1)
    fetch("", 2 * TENANT_AT_ONCE)


def test_all_tenants_together_leave_room_for_an_administrator():
    slots = new_slots()
    with contextlib.ExitStack() as stack:
        for number in range(MAX_CONFINED):
            stack.enter_context(slots.take(f"team-{number}"))
        with pytest.raises(DeniedError, match="busy"):
            stack.enter_context(slots.take("one-more"))
        stack.enter_context(slots.take(""))
