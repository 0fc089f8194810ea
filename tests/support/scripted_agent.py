"""A fake agent that speaks the real protocol and reports whatever figures a test gives it.

It samples nothing. It is for what a real agent can't be made to do on demand: an exact tax, a
failure, silence, or a fleet of several nodes.
"""

import json
import queue
import threading

import grpc

from fleetprof.api import agent_pb2, protocol

WINDOW_NS = 10**10
CPUS = 2


def measurement(tax=0.001, recorded=190, age_s=0.0, **drops):
    """Ten seconds on two CPUs, with the whole tax in interrupts and every drop on CPU 1."""
    capacity_ns = CPUS * WINDOW_NS
    return agent_pb2.Measurement(
        age_s=age_s,
        window_ns=WINDOW_NS,
        capacity_ns=capacity_ns,
        cost=None if tax is None else agent_pb2.Cost(interrupt_ns=round(tax * capacity_ns)),
        cpus=[
            agent_pb2.CpuLedger(cpu=0, ticks=recorded + 10, filtered=10, recorded=recorded),
            agent_pb2.CpuLedger(cpu=1, ticks=sum(drops.values()), **drops),
        ],
    )


def breach(reason="CPUTax", tax=0.05, age_s=0.0, frequency_hz=997, generation=1, **drops):
    """One interval that was over the default budget."""
    measured = measurement(tax, age_s=age_s, **drops)
    measured.frequency_hz = frequency_hz
    budget = "0%" if reason == "DropRate" else "1%"
    return agent_pb2.Breach(
        reason=reason, budget=budget, generation=generation, measurement=measured
    )


def throttled(frequency_hz, cause="CPUTax", **restraint):
    """The fields of a report at a lower rate."""
    return {"frequency_hz": frequency_hz, "tax": 0.008, "restraint": {"cause": cause, **restraint}}


def budget_suspended(tax=0.05):
    """The fields of a report after the Suspend action."""
    return {
        "state": "BudgetSuspended",
        "frequency_hz": 0,
        "measurement": measurement(0.0001, recorded=0),
        "restraint": {"cause": "CPUTax", "suspended_for": breach(tax=tax)},
    }


def obedient(policy, tax=None, **fields):
    """The report of an agent that does as it is told, where each Hz costs 0.002%."""
    spec = json.loads(policy.spec_json or "{}")
    frequency_hz = spec.get("sampling", {}).get("frequencyHz", 19)
    state = "Suspended" if spec.get("suspend") else "Profiling"
    if policy.HasField("remaining_s") and policy.remaining_s == 0:
        state = "Expired"
    defaults = {
        "uid": policy.uid,
        "generation": policy.generation,
        "state": state,
        "frequency_hz": frequency_hz,
        "stack_depth": 64,
        "max_stacks": 16384,
        "targets": 1,
        "measurement": measurement(frequency_hz * 2e-5 if tax is None else tax),
    }
    return agent_pb2.PolicyReport(**(defaults | fields))


def open_stream(channel, messages):
    """Start a Connect call that sends `messages`, each an AgentMessage or raw bytes."""
    connect = channel.stream_stream(
        protocol.CONNECT_METHOD,
        request_serializer=lambda m: m if isinstance(m, bytes) else m.SerializeToString(),
        response_deserializer=agent_pb2.OperatorMessage.FromString,
    )
    return connect(iter(messages))


class ScriptedAgent:
    """Reports four times a second and after each assignment, and redials when the stream ends.

    `script` turns an AssignedPolicy into its PolicyReport, or None. A test may replace it, and set
    `silent` (connected, but no reports) or `away` (no redialling), at any time.
    """

    def __init__(self, target, node, script=obedient):
        self.node = node
        self.script = script
        self.silent = False
        self.away = False
        self.assignments = []
        self.endings = []
        """The status code of each stream that ended."""
        self._target = target
        self._call = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._closed.set()
        while self._thread.is_alive():
            if self._call:
                self._call.cancel()
            self._thread.join(0.1)

    @property
    def policies(self):
        """The last assignment's policies by name, in its order; None before the first."""
        if not self.assignments:
            return None
        return {policy.name: policy for policy in self.assignments[-1].policies}

    def _run(self):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        while not self._closed.is_set():
            wakeups = queue.SimpleQueue()
            with grpc.insecure_channel(self._target, options) as channel:
                self._call = open_stream(channel, self._messages(wakeups))
                try:
                    for message in self._call:
                        self.assignments.append(message.assignment)
                        wakeups.put(True)
                except grpc.RpcError:
                    pass
                wakeups.put(False)
                self.endings.append(self._call.code())
            while not self._closed.wait(0.1) and self.away:
                pass

    def _messages(self, wakeups):
        yield agent_pb2.AgentMessage(hello=agent_pb2.Hello(node=self.node, agent_version="0.0.1"))
        while True:
            if not self.silent:
                yield agent_pb2.AgentMessage(report=self._report())
            try:
                if not wakeups.get(timeout=0.25):
                    return
            except queue.Empty:
                pass

    def _report(self):
        assigned = self.assignments[-1].policies if self.assignments else ()
        parts = [part for part in map(self.script, assigned) if part]
        host = agent_pb2.Host(
            kernel="6.1.0-scripted",
            architecture="x86_64",
            online_cpus=CPUS,
            features=["BTF"],
            tick_cost_ns=6000,
            max_tax=0.05,
            timers=CPUS * len({part.frequency_hz for part in parts}),
        )
        measured = [part.measurement for part in parts if part.HasField("measurement")]
        total = max(measured, key=lambda m: m.cost.interrupt_ns, default=None)
        return agent_pb2.Report(host=host, policies=parts, total=total)
