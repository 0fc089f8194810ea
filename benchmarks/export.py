"""What export adds to a real agent's CPU and memory, and whether the reported tax has all of it.

The receivers take anything and decode nothing. They run in this process, so they cost the agent
nothing.
"""

import contextlib
import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from benchmarks.bench import Row, build_workload, print_table, process_cpu_ns
from benchmarks.solo import Ground, SoloAgent
from fleetprof.api import agent_pb2
from fleetprof.api.reasons import ExportReason
from fleetprof_agent.accounting.account import WINDOW_INTERVALS

_HZ, _OUTAGE_S, _SERVICES = 997, 20, 20
_SERVICE = "opentelemetry.proto.collector.profiles.v1development.ProfilesService"
_CASES: dict[str, dict[str, str]] = {
    "no destination": {},
    "OTLP, gRPC, gzip": {"protocol": "otlp-grpc"},
    "OTLP, HTTP, gzip": {"protocol": "otlp-http"},
    "OTLP, HTTP, zstd": {"protocol": "otlp-http", "compression": "zstd"},
    "Pyroscope": {"protocol": "pyroscope"},
}


class _Figures(NamedTuple):
    reported_ns: int
    """The agent's part of the node's tax."""
    true_ns: int
    samples: int
    requests: int
    resident_bytes: int


class _Accepting(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    status, taken = 200, 0

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The agent is killed at the end.
            super().handle()

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        _Accepting.taken += 1
        self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: 0\r\n\r\n" % self.status)


def _serve(stack: contextlib.ExitStack, protocol: str) -> int:
    if protocol == "otlp-grpc":
        handler: Any = grpc.unary_unary_rpc_method_handler(lambda _request, _context: b"")
        service = grpc.method_handlers_generic_handler(_SERVICE, {"Export": handler})
        server = grpc.server(ThreadPoolExecutor(1), [service])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stack.callback(server.stop, None)
        return port
    web = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Accepting))
    threading.Thread(target=web.serve_forever, daemon=True).start()
    stack.callback(web.shutdown)
    return web.server_port


def _measurements(agent: SoloAgent) -> Iterator[agent_pb2.Measurement]:
    """One for each interval: a report in between repeats the last."""
    last = agent_pb2.Cost()
    while True:
        report = agent.next_report()
        if report.export.failed:
            raise RuntimeError(report.export.message)
        if report.measurement.cost != last:
            last = report.measurement.cost
            yield report.measurement


def _reported_ns(agent: SoloAgent) -> int:
    """A running total, in an agent's first minute of sampling."""
    cost = agent.total.cost
    return cost.agent_work_ns + cost.agent_fixed_ns - cost.preparation_ns


def _start(ground: Ground, stack: contextlib.ExitStack, destination: dict[str, str]) -> SoloAgent:
    flags = []
    if destination:
        endpoint = f"http://127.0.0.1:{_serve(stack, destination['protocol'])}"
        settings = {"destinations": [{"name": "bench", "endpoint": endpoint, **destination}]}
        (config := ground.folder / "export.json").write_text(json.dumps(settings))
        flags.append(f"--export-config={config}")
    agent = SoloAgent(ground, stack, "100%", flags=flags)
    agent.assign(sampling={"frequencyHz": _HZ})
    agent.wait_until_prepared()
    return agent


def _measure(ground: Ground, destination: dict[str, str]) -> _Figures:
    with contextlib.ExitStack() as stack:
        agent = _start(ground, stack, destination)
        measurements = _measurements(agent)
        next(measurements)
        began_ns, reported_ns, taken = agent.cpu_ns, _reported_ns(agent), _Accepting.taken
        for _ in range(WINDOW_INTERVALS):
            measured = next(measurements)
        true_ns, taken = agent.cpu_ns - began_ns, _Accepting.taken - taken
        status = Path(f"/proc/{agent.pid}/status").read_text()
    return _Figures(
        _reported_ns(agent) - reported_ns,
        true_ns,
        sum(cpu.recorded for cpu in measured.cpus),
        taken,
        int(status.partition("VmRSS:")[2].split()[0]) << 10,
    )


def _of_distinct_stacks(ground: Ground) -> Iterator[Row]:
    for name, destination in _CASES.items():
        found = _measure(ground, destination)
        yield Row(
            f"{name}: the agent's CPU for a distinct stack, and its memory",
            f"{found.true_ns / found.samples / 1e3:.0f} µs, {found.resident_bytes / 1e6:.0f} MB",
        )
        if destination:
            share = found.reported_ns / found.true_ns
            what = f"{name}: the agent's CPU as reported, of what the kernel charged"
            yield Row(what, f"{share:.0%}", "85% to 115%", abs(share - 1) <= 0.15)


def _of_catching_up(ground: Ground) -> Row:
    with contextlib.ExitStack() as stack:
        agent = _start(ground, stack, {"protocol": "otlp-http", "retryFor": "1s"})
        _Accepting.status, until_s = 503, time.monotonic() + _OUTAGE_S
        while time.monotonic() < until_s:
            measured = agent.next_report().measurement
        began_ns = agent.cpu_ns - process_cpu_ns(agent.pid, children=False)
        _Accepting.status = 200
        while agent.next_report().export.reason != ExportReason.EXPORTING:
            pass
        spent_ns = agent.cpu_ns - process_cpu_ns(agent.pid, children=False) - began_ns
    samples = sum(cpu.recorded for cpu in measured.cpus) * _OUTAGE_S * 1e9 / measured.window_ns
    what = f"after an outage of {_OUTAGE_S} s: the CPU for a stack that is read back, with starting"
    return Row(what, f"{spent_ns / samples / 1e3:.0f} µs")


def _of_small_profiles(ground: Ground, program: Path) -> Row:
    """Each is a request of its own."""
    with contextlib.ExitStack() as stack:
        for number in range(_SERVICES):
            (own := ground.folder / f"service-{number}").symlink_to(program)
            stack.enter_context(ground.running([own, "bursts"], "target"))
        without, found = _measure(ground, {}), _measure(ground, {"protocol": "otlp-http"})
    what = f"{_SERVICES} services, OTLP over HTTP: what export adds for each small profile"
    return Row(what, f"{(found.true_ns - without.true_ns) / found.requests / 1e3:.0f} µs")


def run() -> Iterator[Row]:
    with Ground() as ground:
        program = build_workload(Path("tests/workloads/shapes.c"), ground.folder)
        # Nearly every sample is a new stack of 24 frames: the dearest kind to export.
        with ground.running([program, "many", 24], "target"):
            yield from _of_distinct_stacks(ground)
            yield _of_catching_up(ground)
        yield _of_small_profiles(ground, program)


if __name__ == "__main__":
    raise SystemExit(3 if print_table("export", run()) else 0)
