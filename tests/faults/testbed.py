"""A cluster of one node that profiles the workload, with a hold on each thing that can go wrong."""

import contextlib
import io
import itertools
import math
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from fleetprof.profiles.pprof_reader import decode
from tests.faults.client import Client
from tests.faults.history import Answer, Claim, Gap, History, Span
from tests.faults.invariants import HZ, INTERVAL_S
from tests.faults.rounds import RoundsWorkload
from tests.faults.tap import Tap
from tests.faults.wrong_clock import OFFSET
from tests.support.agent import NODE, Agent
from tests.support.cli import FLEETPROF, after
from tests.support.faulty_api import FaultyApi
from tests.support.operator import Operator
from tests.support.policies import manifest
from tests.support.waiting import wait_for
from tests.support.workloads import Workloads
from tools import host
from tools.localcluster import gateway
from tools.localcluster.api import RequestError
from tools.localcluster.cluster import Cluster

POLICY = "rounds"
KINDS = ("OnCPU", "OffCPU")
PATIENCE_S = 300
# So that only a lack of measurements stands between a policy and health.
_ANY_COST = {"maxCPUTax": "100%", "maxTargetSlowdown": "100%", "maxDropRate": "100%"}


class Testbed:
    @classmethod
    @contextlib.contextmanager
    def built(cls, *operator_flags):
        with contextlib.ExitStack() as stack:
            testbed = cls(stack, operator_flags)
            try:
                yield testbed
            except BaseException:
                testbed.print_logs()
                raise

    def __init__(self, stack, operator_flags):
        self.history = History()
        self.statuses = {}
        """The policies by name, as the watch last saw them."""
        self.workloads = stack.enter_context(Workloads())
        self.cluster = cluster = stack.enter_context(Cluster.temporary())
        self.client = Client(cluster.api)
        self.workload = RoundsWorkload(self.workloads, "app/rounds", cluster.folder)
        self._clock_file, self._offsets_ns = cluster.folder / "clock-offset", {0}
        self._clock_file.write_bytes(OFFSET.pack(0))
        self._wall_s = time.time() - time.monotonic()
        self._policy_uid = None

        cluster.add_node(NODE)
        self.api = stack.enter_context(FaultyApi(cluster, cluster.folder))
        flags = (*gateway.OPERATOR_FLAGS, *operator_flags)
        self.operator = Operator(cluster, *flags, kubeconfig=self.api.kubeconfig)
        port = int(self.operator.listen.rpartition(":")[2])
        self.tap = stack.enter_context(contextlib.closing(Tap(cluster, port, self.history.heard)))
        self.agent = self._agent_on_a_small_disk(cluster.folder / "state")
        stack.enter_context(cluster.api.watching("pp", self._on_policy))
        stack.enter_context(cluster.api.watching("pn", self._on_node))
        gateway.publish(cluster)
        self._policy_uid = self.client.apply(self.main_policy())["metadata"]["uid"]
        for daemon in (self.operator, self.agent):
            stack.callback(daemon.kill)
            daemon.launch()
        self.operator.wait_until_ready()
        self.wait_until_sampling()
        self.started_s = time.monotonic()

    def _agent_on_a_small_disk(self, state):
        """The tmpfs is in a mount namespace that one process holds, and ends with the cluster."""
        state.mkdir()
        mounted = after(f"mount -t tmpfs -o size=48m state {state}; touch {state}/mounted")
        self.cluster.start("disk", [*mounted, "sleep", "infinity"])
        holder = self.cluster.process("disk").pid
        self.disk = Path(f"/proc/{holder}/root{state}")
        self.cluster.wait_until("disk", (self.disk / "mounted").exists)
        agent = Agent(self.cluster, NODE, self.workloads.root, state)
        agent.argv = [
            *("nsenter", f"--mount=/proc/{holder}/ns/mnt", f"--wd={host.CHECKOUT}", "--"),
            *(sys.executable, "-m", "tests.faults.wrong_clock", self._clock_file),
            *(*agent.argv[len(FLEETPROF) :], f"--operator=127.0.0.1:{self.tap.port}"),
        ]
        return agent

    def print_logs(self):
        print(f"0 s is {datetime.fromtimestamp(self._wall_s, UTC)} by the true clock")
        print(self.operator.log, self.agent.log, sep="\n")

    def policy(self, name, hz, depth=64, collection=None, **more):
        spec = {
            "target": {"cgroups": [self.workloads.path("app")]},
            "sampling": {"frequencyHz": hz, "stackDepth": depth},
            "collection": {"interval": f"{INTERVAL_S}s", **(collection or {})},
            "budget": _ANY_COST,
        }
        return manifest(name, spec | more)

    def main_policy(self, **settings):
        return self.policy(POLICY, HZ, profiles=KINDS, **settings)

    def wait_until_sampling(self):
        def is_sampling():
            assert self.agent.pid, "the agent has exited"
            is_up = self.agent.probe("/readyz")[0] == 200
            return is_up and self.agent.metric("policy_state", policy=POLICY, state="Profiling")

        wait_for(is_sampling, PATIENCE_S, "the agent to sample")
        self.history.sampling.append(Span(time.monotonic(), math.inf))

    def set_agents_clock(self, offset_s):
        self._offsets_ns.add(offset_ns := round(offset_s * 1e9))
        with self._clock_file.open("r+b") as file:
            file.write(OFFSET.pack(offset_ns))

    def persist(self, action):
        """Does what needs parts that may be away just now."""
        deadline_s = time.monotonic() + PATIENCE_S
        for pause_s in itertools.chain((0.1, 0.2), itertools.repeat(0.5)):
            try:
                return action()
            except RequestError:
                if time.monotonic() > deadline_s:
                    raise
            time.sleep(pause_s)
        return None

    def fetch(self, kind, age_s=None):
        """Adds to the history the node's answer for the last `age_s`, or for the whole run."""
        asked_s = time.monotonic()
        age_s = age_s or asked_s - self.started_s + 30
        reply = self.client.fetch(POLICY, kind, age_s)
        # Its ages count back from a reading of its clock, which may have been wrong.
        readings_s = [(reply.end.clock_ns - ns) / 1e9 - self._wall_s for ns in {*self._offsets_ns}]
        heard_s = min(readings_s, key=lambda each: abs(each - asked_s))
        gaps = [
            Gap(Span(heard_s - gap.from_age_s, heard_s - gap.to_age_s), gap.reason, gap.lost)
            for gap in reply.end.gaps
        ]
        by_round, dropped = {}, 0
        if reply.profile:
            profile = decode(io.BytesIO(reply.profile), "the answer")
            by_round, dropped = self.workload.by_round(profile), profile.ledger.dropped
        # A request's time of creation is rounded down to a second.
        span = Span(max(heard_s - age_s, self.started_s), asked_s - 1)
        answer = Answer(kind, span, by_round, dropped, gaps, time.monotonic())
        self.history.answers.append(answer)
        return answer

    def _on_policy(self, policy):
        name, status = policy["metadata"]["name"], policy.get("status", {})
        self.statuses[name] = status
        if "measuredAt" in status:
            uid, generation = policy["metadata"]["uid"], status["observedGeneration"]
            self._note(f"pp/{name}", status, uid, generation, status)
            for entry in status.get("nodes", ()):
                self._note(f"the node in pp/{name}", status, uid, generation, entry)

    def _on_node(self, node):
        status = node.get("status", {})
        # An entry has no UID, and the other policies' names are used again.
        for entry in (each for each in status.get("policies", ()) if each["name"] == POLICY):
            self._note(f"pn/{NODE}", status, self._policy_uid, entry["generation"], entry)

    def _note(self, where, status, uid, generation, holder):
        judged_s = datetime.fromisoformat(status["measuredAt"]).timestamp() - self._wall_s
        claim = Claim(where, time.monotonic(), judged_s, uid, generation, verdicts_of(holder))
        self.history.claims.append(claim)


def verdicts_of(holder):
    return {c["type"]: f"{c['status']}/{c['reason']}" for c in holder.get("conditions", ())}
