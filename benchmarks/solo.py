"""A real agent with no cluster: the benchmark speaks the operator's side of the protocol."""

import contextlib
import os
import queue
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from benchmarks.bench import family, process_cpu_ns, require_cgroup_mount
from fleetprof.api import agent_pb2
from fleetprof.api.policy import parse_spec, spec_to_json
from fleetprof.api.protocol import SERVICE
from fleetprof.verdict.figures import cpu_tax
from fleetprof.verdict.fitting import fixed_ns
from fleetprof_agent.system.cgroups import CgroupTree
from tools.localcluster.daemons import FLEETPROF


class Ground(contextlib.ExitStack):
    """A cgroup and a folder for one benchmark, and the processes that it starts."""

    def __enter__(self) -> "Ground":
        super().__enter__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.root = f"/fleetprof-bench-{os.getpid()}"
        self._tree = CgroupTree(Path(require_cgroup_mount()))
        self.callback(self._tree.dissolve, self.root)
        for name in ("target", "bystander"):
            self.make_cgroup(name)
        return self

    def make_cgroup(self, name: str) -> None:
        self._tree.folder(f"{self.root}/{name}").mkdir(parents=True)

    def pids(self, cgroup: str) -> list[str]:
        return (self._tree.folder(f"{self.root}/{cgroup}") / "cgroup.procs").read_text().split()

    def used_s(self, cgroup: str) -> float:
        stat = (self._tree.folder(f"{self.root}/{cgroup}") / "cpu.stat").read_text()
        return int(stat.split()[1]) / 1e6

    def kill(self, cgroup: str) -> None:
        (self._tree.folder(f"{self.root}/{cgroup}") / "cgroup.kill").write_text("1")

    @contextlib.contextmanager
    def running(
        self,
        argv: Sequence[object],
        cgroup: str | None = None,
        cpu: int | None = None,
        **options: Any,
    ) -> Iterator["subprocess.Popen[bytes]"]:
        words = ["setpriv", "--pdeathsig", "KILL", *map(str, argv)]
        if cgroup:
            procs = self._tree.folder(f"{self.root}/{cgroup}") / "cgroup.procs"
            words = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(procs), *words]
        if cpu is not None:
            words = ["taskset", "-c", str(cpu), *words]
        with subprocess.Popen(words, **options) as process:
            try:
                yield process
            finally:
                process.kill()


class SoloAgent:
    def __init__(
        self,
        ground: Ground,
        stack: contextlib.ExitStack,
        max_node_tax: str,
        cpu: int | None = None,
        flags: Sequence[str] = (),
        command: Sequence[str] = FLEETPROF,
    ) -> None:
        self._ground = ground
        self._assignments: queue.Queue[agent_pb2.OperatorMessage | None] = queue.Queue()
        self._reports: queue.Queue[agent_pb2.Report] = queue.Queue()
        self._generation = 0
        self.total = agent_pb2.Measurement()
        """The node's, from the last report."""
        self.map_bytes = 0
        handler: Any = grpc.stream_stream_rpc_method_handler(
            self._converse,
            agent_pb2.AgentMessage.FromString,
            agent_pb2.OperatorMessage.SerializeToString,
        )
        service = grpc.method_handlers_generic_handler(SERVICE, {"Connect": handler})
        server = grpc.server(ThreadPoolExecutor(2), [service])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stack.callback(server.stop, None)
        stack.callback(self._assignments.put, None)
        argv = [
            *(*command, "agent", "--node-name=bench", f"--operator=127.0.0.1:{port}"),
            *("--metrics-address=127.0.0.1:0", "--log-level=error", f"--cgroup-root={ground.root}"),
            *(f"--state-dir={tempfile.mkdtemp(dir=ground.folder)}", "--max-node-tax", max_node_tax),
            *flags,
        ]
        self.pid = stack.enter_context(ground.running(argv, cpu=cpu)).pid

    def assign(self, **spec: object) -> agent_pb2.PolicyReport:
        """One policy for the cgroup `target`. Returns once it is in force."""
        target = {"cgroups": [f"{self._ground.root}/target"]}
        data = {"target": target, "collection": {"interval": "1s"}, **spec}
        self._generation += 1
        policy = agent_pb2.AssignedPolicy(
            uid="bench",
            name="bench",
            generation=self._generation,
            spec_json=spec_to_json(parse_spec(data)),
        )
        assignment = agent_pb2.Assignment(policies=[policy])
        self._assignments.put(agent_pb2.OperatorMessage(assignment=assignment))
        return self.next_report()

    def next_report(self) -> agent_pb2.PolicyReport:
        while True:
            report = self._reports.get(timeout=60)
            self.total, self.map_bytes = report.total, report.host.map_bytes
            for policy in report.policies:
                if policy.generation == self._generation:
                    return policy

    def skip_reports(self) -> None:
        while not self._reports.empty():
            self._reports.get()

    def wait_until_prepared(self) -> None:
        """Until two intervals have passed in which the agent's children did next to nothing."""
        spent_ns: list[int] = []
        while len(spent_ns) < 4 or spent_ns[-1] > spent_ns[-3] + 30e6:
            if self.next_report().measurement.cost.interrupt_ns:
                spent_ns.append(self.cpu_ns - process_cpu_ns(self.pid, children=False))

    @property
    def cpu_ns(self) -> int:
        """With its children's, as the kernel reports it."""
        return sum(map(process_cpu_ns, family(self.pid)))

    def steady_tax(self, policy: agent_pb2.PolicyReport) -> float:
        """The policy's tax with the node's overhead, and without work done once."""
        measured, total = policy.measurement, self.total
        sampling = (cpu_tax(measured) or 0) - measured.cost.agent_fixed_ns / measured.capacity_ns
        return sampling + fixed_ns(total) / total.capacity_ns

    def _converse(
        self, messages: Iterator[agent_pb2.AgentMessage], _context: object
    ) -> Iterator[agent_pb2.OperatorMessage]:
        def listen() -> None:
            with contextlib.suppress(grpc.RpcError):
                for message in messages:
                    self._reports.put(message.report)

        threading.Thread(target=listen, daemon=True).start()
        yield from iter(self._assignments.get, None)
