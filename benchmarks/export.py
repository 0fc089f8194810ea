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

from benchmarks.bench import Row, build_workload, family, print_table, process_cpu_ns
from benchmarks.solo import Ground, SoloAgent
from fleetprof.api import agent_pb2
from fleetprof_agent.accounting.account import WINDOW_INTERVALS

_HZ, _WARM_UP_INTERVALS = 997, 4
_SERVICE = "opentelemetry.proto.collector.profiles.v1development.ProfilesService"
_CASES: dict[str, dict[str, str]] = {
    "no destination": {},
    "OTLP, gRPC, gzip": {"protocol": "otlp-grpc"},
    "OTLP, HTTP, gzip": {"protocol": "otlp-http"},
    "OTLP, HTTP, zstd": {"protocol": "otlp-http", "compression": "zstd"},
    "Pyroscope": {"protocol": "pyroscope"},
}


class _Figures(NamedTuple):
    reported_per_s: float
    """The agent's part of the tax, and its preparation, in CPU seconds a second."""
    true_per_s: float
    ns_per_sample: float
    resident_bytes: int


class _Accepting(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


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


def _cpu_ns(agent: SoloAgent) -> int:
    """With that of its worker, whose time is reported as preparation."""
    return sum(map(process_cpu_ns, family(agent.pid)))


def _measure(ground: Ground, destination: dict[str, str]) -> _Figures:
    with contextlib.ExitStack() as stack:
        flags = []
        if destination:
            endpoint = f"http://127.0.0.1:{_serve(stack, destination['protocol'])}"
            settings = {"destinations": [{"name": "bench", "endpoint": endpoint, **destination}]}
            (config := ground.folder / "export.json").write_text(json.dumps(settings))
            flags.append(f"--export-config={config}")
        agent = SoloAgent(ground, stack, "100%", flags=flags)
        agent.assign(sampling={"frequencyHz": _HZ})
        measurements = _measurements(agent)
        for _ in range(_WARM_UP_INTERVALS):
            next(measurements)
        began_s, began_ns = time.monotonic(), _cpu_ns(agent)
        for _ in range(WINDOW_INTERVALS):
            measured = next(measurements)
        true_per_s = (_cpu_ns(agent) - began_ns) / 1e9 / (time.monotonic() - began_s)
        status = Path(f"/proc/{agent.pid}/status").read_text()
    agent_ns = measured.cost.agent_work_ns + measured.cost.agent_fixed_ns
    return _Figures(
        (agent_ns + measured.cost.preparation_ns) / measured.window_ns,
        true_per_s,
        agent_ns / sum(cpu.recorded for cpu in measured.cpus),
        int(status.partition("VmRSS:")[2].split()[0]) << 10,
    )


def run() -> Iterator[Row]:
    with Ground() as ground:
        program = build_workload(Path("tests/workloads/shapes.c"), ground.folder)
        # Nearly every sample is a new stack of 24 frames: the dearest kind to export.
        ground.enter_context(ground.running([program, "many", 24], "target"))
        for name, destination in _CASES.items():
            found = _measure(ground, destination)
            yield Row(
                f"{name}: the agent's CPU for a distinct stack, and its memory",
                f"{found.ns_per_sample / 1e3:.0f} µs, {found.resident_bytes / 1e6:.0f} MB",
            )
            if destination:
                share = found.reported_per_s / found.true_per_s
                what = f"{name}: the agent's CPU as reported, of what the kernel charged"
                yield Row(what, f"{share:.0%}", "85% to 115%", abs(share - 1) <= 0.15)


if __name__ == "__main__":
    raise SystemExit(3 if print_table("export", run()) else 0)
