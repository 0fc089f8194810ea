"""What must be so in the end, once the faults are over."""

import os
import time
from datetime import datetime
from pathlib import Path

from tests.faults.invariants import violations
from tests.faults.testbed import KINDS, PATIENCE_S, verdicts_of
from tests.support.agent import NODE
from tests.support.engine import descriptors
from tests.support.waiting import wait_for

CPUS = os.sysconf("SC_NPROCESSORS_ONLN")


def differences(policies, node, report, timers, since_s):
    """Where status, the agent or the kernel differs from the policies as they are stored."""
    for policy in policies:
        metadata, status = policy["metadata"], policy["status"]
        ready = "True/Suspended" if policy["spec"].get("suspend") else "True/Profiling"
        wanted = dict.fromkeys(("OverBudget", "SamplesDropped"), "False/WithinBudget")
        if status["observedGeneration"] != metadata["generation"]:
            yield f"the status of {metadata['name']} is of an old generation"
        elif not (wanted | {"Ready": ready}).items() <= verdicts_of(status).items():
            yield f"{metadata['name']} has {verdicts_of(status)}"
        elif datetime.fromisoformat(status["measuredAt"]).timestamp() < since_s:
            yield f"the status of {metadata['name']} is from before the faults ended"
    stored = {(each["metadata"]["uid"], each["metadata"]["generation"]) for each in policies}
    if (running := {(each.uid, each.generation) for each in report.policies}) != stored:
        yield f"the agent runs {running}, not {stored}"
    if any(n.reason == "ProfileNotWritten" for each in report.policies for n in each.notices):
        yield "the agent still says that its disk is full"
    named = {(each["metadata"]["name"], each["metadata"]["generation"]) for each in policies}
    listed = {(each["name"], each["generation"]) for each in node.get("policies", ())}
    if listed != named or not node.get("agentConnected"):
        yield f"the ProfilingNode lists {listed}, not {named}, or has no agent"
    specs = [each["spec"] for each in policies if not each["spec"].get("suspend")]
    rates = {spec["sampling"]["frequencyHz"] for spec in specs}
    if timers != len(rates) * CPUS:
        yield f"the agent has {timers} timers for the rates {rates}"


def verdict(testbed):
    """Waits for all to converge, fetches the whole run, and returns all that has gone wrong."""
    since_s, calm_s, wrong = time.time(), time.monotonic(), []

    def has_converged():
        policies = testbed.persist(lambda: testbed.cluster.api.items("pp"))
        node = testbed.persist(lambda: testbed.cluster.get("pn", NODE))["status"]
        timers = _timers_of(testbed.agent.pid)
        wrong[:] = differences(policies, node, testbed.tap.report, timers, since_s)
        # Enough for the last answers to show that sampling goes on.
        return not wrong and time.monotonic() > calm_s + 3

    try:
        wait_for(has_converged, PATIENCE_S)
    except TimeoutError:
        wrong = [f"convergence: {each}" for each in wrong]
    for kind in KINDS:
        answer = testbed.persist(lambda kind=kind: _whole_answer(testbed, kind))
        recent = [each.number for each in testbed.workload.rounds() if each.start_s > calm_s]
        if not any(answer.by_round.get(number) for number in recent):
            wrong.append(f"convergence: no {kind} sample has been stored since the faults ended")
    for name, daemon in (("operator", testbed.operator), ("agent", testbed.agent)):
        if (health := daemon.probe("/healthz"))[0] != 200:
            wrong.append(f"convergence: the {name}'s /healthz says {health}")
        if (at := daemon.log.find("Traceback")) >= 0:
            wrong.append(f"the {name} logged a traceback: {daemon.log[max(at - 300, 0) :][:3000]}")
    testbed.history.rounds = testbed.workload.rounds()
    return [*wrong, *violations(testbed.history)]


def _timers_of(pid):
    """A Stream policy's buffers are perf events too, and only they are mapped."""
    buffers = Path(f"/proc/{pid}/maps").read_text().count("[perf_event]")
    return descriptors(pid, "perf_event") - buffers


def _whole_answer(testbed, kind):
    def fetched():
        answer = testbed.fetch(kind)
        return all(gap.reason != "Pending" for gap in answer.gaps) and answer

    return wait_for(fetched, PATIENCE_S, "an answer with nothing pending")
