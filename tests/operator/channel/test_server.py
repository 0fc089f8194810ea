"""The gRPC server on loopback, with no API server."""

import asyncio
import math
import socket
import threading
import time

import grpc
import pytest

from fleetprof.api.agent_pb2 import AgentMessage, CpuLedger, Hello, Measurement, Report
from fleetprof.daemon.address import Address
from fleetprof_operator.channel.bounds import bounded
from fleetprof_operator.channel.server import ControlServer
from fleetprof_operator.metrics import Metrics
from tests.support.relay import Relay
from tests.support.scripted_agent import ScriptedAgent, open_stream
from tests.support.simulated_fleet import SimulatedFleet
from tests.support.waiting import wait_for


@pytest.fixture
def served():
    fleet = SimulatedFleet("n").fleet
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def start():
        server = ControlServer(Metrics(), keepalive_s=2)
        server.lead(fleet)
        return server, await server.start(Address("127.0.0.1", 0))

    server, address = asyncio.run_coroutine_threadsafe(start(), loop).result()
    yield fleet, address
    asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([AgentMessage(report=Report())], "must be a Hello"),
        ([], "must be a Hello"),
        ([AgentMessage(hello=Hello(node="../n"))], "not the name of a node"),
        ([AgentMessage(hello=Hello(node="n" * 254))], "not the name of a node"),
        ([AgentMessage(hello=Hello(node="n")), b"\xff\xff"], "could not be decoded"),
    ],
)
def test_a_stream_that_breaks_the_protocol_is_told_why(served, messages, words):
    with grpc.insecure_channel(str(served[1]), [("grpc.enable_http_proxy", 0)]) as channel:
        call = open_stream(channel, messages)
        with pytest.raises(grpc.RpcError):
            list(call)
    assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in call.details()


def test_keepalive_notices_a_peer_whose_network_has_died(served, tmp_path_factory):
    fleet, address = served
    relay = Relay(tmp_path_factory.mktemp("r") / "s", lambda: socket.create_connection(address))
    with ScriptedAgent(relay.target, "n") as agent:
        wait_for(lambda: agent.assignments and "n" in fleet.agents)
        died_s, relay.silent = time.monotonic(), True
        assert wait_for(lambda: fleet.agents["n"].disconnected_s) > died_s
    relay.close()


def test_an_agent_without_a_node_leaves_nothing_behind(served):
    fleet, address = served
    with ScriptedAgent(str(address), "stranger"):
        wait_for(lambda: "stranger" in fleet.agents)
    wait_for(lambda: not fleet.agents)


def test_a_huge_report_is_cut_to_size():
    long = "x" * 5000
    notices = [{"reason": "not a word", "message": long}] * 20
    policy = {"uid": long, "state": long, "notices": notices}
    host = {"kernel": long, "features": [long] * 100, "problems": notices}
    report = bounded(Report(host=host, policies=[policy] * 300))
    assert report.ByteSize() < 1 << 20
    assert report.host.problems[0].reason == "Unspecified"


@pytest.mark.parametrize(
    "measurement",
    [
        Measurement(age_s=math.nan),
        Measurement(age_s=-1e9),
        Measurement(cpus=[CpuLedger()] * 10_000),
    ],
)
def test_a_measurement_that_cannot_be_right_counts_as_none(measurement):
    [policy] = bounded(Report(policies=[{"measurement": measurement}])).policies
    assert not policy.HasField("measurement")
