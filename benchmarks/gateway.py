"""A fetch from a whole fleet, through the real operator and the API server's proxy.

The agents are simulated in one process, a hundred to a connection and without TLS. Each uploads
random bytes, which the operator can't tell from a profile. Meanwhile, calls that the operator
answers on its control loop show how long that loop is kept waiting.
"""

import asyncio
import contextlib
import os
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

import click
import grpc

from benchmarks.bench import Row, print_table, process_cpu_ns, resident_bytes
from fleetprof.api import agent_pb2, profile_request, protocol, reply
from fleetprof.api.agent_pb2 import AgentMessage, UploadPart
from fleetprof.errors import FleetprofError
from fleetprof_client.fetch.reply_reader import read_reply
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.kube.client import NODES, Kube
from fleetprof_operator.metrics import Metrics
from tools.localcluster import gateway
from tools.localcluster.cluster import API_SERVER_URL, Cluster
from tools.localcluster.daemons import FLEETPROF

_OPERATOR = f"127.0.0.1:{protocol.DEFAULT_PORT}"
_PROFILE_BYTES = 100_000
_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
_SECRET = profile_request.new_secret()


def run(nodes: int = 5000) -> Iterator[Row]:
    with Cluster.temporary() as cluster, cluster.entered():
        gateway.publish(cluster)
        asyncio.run(_create(cluster, NODES.path, [_node(number) for number in range(nodes)]))
        argv = [*FLEETPROF, "operator", *gateway.OPERATOR_FLAGS]
        cluster.start("operator", argv, cluster.environment)
        cluster.wait_until("operator", lambda: cluster.answers("http://127.0.0.1:9440/readyz"))
        cluster.start("agents", [sys.executable, "-m", "benchmarks.gateway", "agents", str(nodes)])
        cluster.wait_until("agents", lambda: "assigned" in cluster.log("agents").read_text(), 600)
        operator = cluster.process("operator")
        assert operator is not None

        cpu_ns, memory = process_cpu_ns(operator.pid), resident_bytes(operator.pid)
        began_s = time.monotonic()
        with _probing(operator.pid) as (waits_s, memories):
            sizes = [
                len(each.profile) for each in _fetch(cluster) if isinstance(each, reply.Answer)
            ]
        took_s = time.monotonic() - began_s
        cpu_s = (process_cpu_ns(operator.pid) - cpu_ns) / 1e9

    whole = sizes.count(_PROFILE_BYTES)
    yield Row("simulated nodes whose 100 KB arrived", f"{whole:,}", f"{nodes:,}", whole == nodes)
    yield Row("the fetch takes", f"{took_s:.1f} s")
    yield Row("the operator's CPU time meanwhile", f"{cpu_s:.1f} s")
    yield Row("its memory grows by", f"{(max(memories) - memory) / 1e6:.0f} MB")
    waits = f"{statistics.median(waits_s) * 1000:.0f} ms, at worst {max(waits_s) * 1000:.0f} ms"
    yield Row("its control loop answers in", waits, "under 1 s", max(waits_s) < 1)


def _node(number: int) -> dict[str, Any]:
    status = {"conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": f"node-{number}"}, "status": status}


async def _create(cluster: Cluster, path: str, bodies: list[dict[str, Any]]) -> None:
    async def create_some() -> None:
        for body in remaining:
            await kube.request("POST", path, body)

    kube, remaining = Kube(Credentials(str(cluster.kubeconfig)), Metrics()), iter(bodies)
    try:
        await asyncio.gather(*(create_some() for _ in range(16)))
    finally:
        await kube.close()


def _fetch(cluster: Cluster) -> Iterator[reply.Event]:
    mine = {"requester": "admin", "secret_hash": profile_request.hash_of(_SECRET)}
    body = profile_request.manifest(profile_request.FORGERY.model_copy(update=mine))
    body["metadata"] = {"name": "all"}
    asyncio.run(_create(cluster, profile_request.requests_path(gateway.NAMESPACE), [body]))
    found = profile_request.Gateway(gateway.NAMESPACE, gateway.SERVICE)
    url = API_SERVER_URL + found.redeem_path(gateway.NAMESPACE, "all")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=cluster.api.tls)
    )
    request = urllib.request.Request(url, b"", {profile_request.SECRET_HEADER: _SECRET})
    with opener.open(request, timeout=60) as response:
        yield from read_reply(response.read)


@contextlib.contextmanager
def _probing(pid: int) -> Iterator[tuple[list[float], list[int]]]:
    waits_s: list[float] = []
    memories: list[int] = []
    over = threading.Event()

    def probe() -> None:
        with grpc.insecure_channel(_OPERATOR, _OPTIONS) as channel:
            upload: Any = channel.stream_unary(protocol.UPLOAD_METHOD, UploadPart.SerializeToString)
            while not over.is_set():
                began_s = time.monotonic()
                if upload.future(iter([UploadPart(start={})])).code() == grpc.StatusCode.ABORTED:
                    waits_s.append(time.monotonic() - began_s)
                memories.append(resident_bytes(pid))
                over.wait(0.02)

    thread = threading.Thread(target=probe)
    thread.start()
    try:
        yield waits_s, memories
    finally:
        over.set()
        thread.join()
    if not waits_s:
        raise FleetprofError("the operator answered none of the calls that time its loop")


async def _simulate(nodes: int) -> None:
    profile, waiting = os.urandom(_PROFILE_BYTES), set(range(nodes))
    dialling = asyncio.Semaphore(100)  # All at once, this process would be late with its Hellos.

    async def agent(channel: Any, number: int) -> None:
        await dialling.acquire()
        name = f"node-{number}"
        call = channel.stream_stream(
            protocol.CONNECT_METHOD,
            AgentMessage.SerializeToString,
            agent_pb2.OperatorMessage.FromString,
        )()
        upload = channel.stream_unary(protocol.UPLOAD_METHOD, UploadPart.SerializeToString)
        host = agent_pb2.Host(features=["Fetch"])
        await call.write(AgentMessage(hello=agent_pb2.Hello(node=name)))
        await call.write(AgentMessage(report=agent_pb2.Report(host=host)))
        async for message in call:
            if message.HasField("fetch"):
                start = UploadPart(start={"id": message.fetch.id, "node": name})
                end = UploadPart(end={"bytes": len(profile)})
                await upload(iter([start, UploadPart(chunk=profile), end]))
            elif number in waiting:
                waiting.remove(number)
                dialling.release()
                if not waiting:
                    click.echo("all are assigned")

    channels = [grpc.aio.insecure_channel(_OPERATOR, _OPTIONS) for _ in range(0, nodes, 100)]
    await asyncio.gather(*(agent(channels[number // 100], number) for number in range(nodes)))


if __name__ == "__main__":
    if sys.argv[1:2] == ["agents"]:
        asyncio.run(_simulate(int(sys.argv[2])))
    else:
        sys.exit(3 if print_table("gateway", run(*map(int, sys.argv[1:]))) else 0)
