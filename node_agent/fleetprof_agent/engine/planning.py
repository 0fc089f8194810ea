"""Derives the kernel's whole plan from the policies, their caps and the machine as it is now."""

import time
from collections.abc import Mapping
from functools import partial

from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import State
from fleetprof_agent.collectors.plan import Plan
from fleetprof_agent.engine.admission import Decision, DesiredSampling, admit, failed
from fleetprof_agent.engine.components import Components
from fleetprof_agent.engine.run import Run
from fleetprof_agent.system.problems import Problem, ProblemError
from fleetprof_agent.targets.tracker import Request


def make_plan(runs: Mapping[str, Run], node: Components) -> tuple[Plan, dict[str, Decision]]:
    """Also returns what was decided for each policy, by its UID."""
    decisions: dict[str, Decision] = {}
    specs: dict[str, PolicySpec] = {}
    now_s = time.monotonic()
    for uid, run in runs.items():
        wanted = run.spec_or_decision(now_s)
        if isinstance(wanted, Decision):
            decisions[uid] = wanted
        elif problem := node.kernel.load_collectors(wanted):
            decisions[uid] = failed(problem)
        else:
            specs[uid] = wanted
    findings = node.tracker.resolve_all(
        {
            uid: Request(spec.target, runs[uid].history.pins, runs[uid].policy.scope)
            for uid, spec in specs.items()
        }
    )
    if not specs:
        return Plan(), decisions
    try:
        root_cgroup, capacity = node.resolver.root_id(), node.kernel.capacity()
    except ProblemError as error:
        return Plan(), decisions | dict.fromkeys(specs, failed(error.problem))

    desired = {}
    for uid, found in findings.items():
        run = runs[uid]
        if found is None:
            decisions[uid] = Decision(State.STARTING)
        elif isinstance(found, Problem):
            decisions[uid] = failed(found)
        elif run.waits_to_start(found.count, partial(node.head_start, uid, found)):
            decisions[uid] = Decision(State.STARTING)
        else:
            namespace = run.policy.scope.namespace
            desired[uid] = DesiredSampling(
                specs[uid], found, run.size, run.caps, namespace, run.is_sampling
            )
    pod_parents = node.tracker.pods.parents
    admission = admit(desired, capacity._replace(own_entries=len(pod_parents)))
    decisions |= admission.decisions
    slots = {
        uid: decision.slot
        for uid, decision in admission.decisions.items()
        if decision.slot and decision.state is State.PROFILING
    }
    if not slots:
        return Plan(), decisions
    export = node.options.export
    exporters = {
        policy.uid: (policy.is_tenant, policy.priority, policy.full_name)
        for policy in (runs[uid].policy for uid in slots)
        if export and export.covers(policy)
    }
    ring = node.kernel.ring_bytes, node.kernel.ring_can_grow
    sizes = admission.map_entries, *ring
    return Plan(slots, capacity.limits.cpus, root_cgroup, *sizes, pod_parents, exporters), decisions
