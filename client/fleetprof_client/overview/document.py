"""An overview for programs. Within a version, keys are only ever added."""

from typing import Any

from fleetprof.api.names import POD_POLICY_KIND, POLICY_KIND
from fleetprof.api.status import Summary, format_time
from fleetprof.api.units import share_in
from fleetprof_client.overview.model import NodeView, Note, Overview, Placement, PolicyView
from fleetprof_client.overview.wording import conclusion

VERSION = 1

Json = dict[str, Any]


def overview_json(overview: Overview, limit: int | None) -> Json:
    return {
        "version": VERSION,
        "time": format_time(overview.time),
        "exitCode": int(overview.exit_code),
        "conclusion": conclusion(overview),
        "policyCount": len(overview.policies),
        "policies": [
            policy_json(view) | {"nodes": list(map(placement_json, view.placements[:limit]))}
            for view in overview.policies[:limit]
        ],
        "nodeCount": len(overview.nodes),
        "nodes": list(map(node_json, overview.nodes[:limit])),
    }


def policy_json(view: PolicyView) -> Json:
    policy, summary = view.policy, view.summary or Summary()
    status, budget = policy.status, policy.budget
    counts = view.summary and {
        key: value for key, value in summary.to_api().items() if isinstance(value, int)
    }
    return {
        "name": policy.name,
        "kind": POD_POLICY_KIND if policy.namespace else POLICY_KIND,
        "namespace": policy.namespace or None,
        "verdict": view.verdict,
        "generation": policy.generation,
        "measuredAt": status.measured_at and format_time(status.measured_at),
        "requestedFrequencyHz": policy.frequency_hz,
        "budget": {
            "cpuTax": share_in(budget.max_cpu_tax),
            "targetSlowdown": share_in(budget.max_target_slowdown),
            "dropRate": share_in(budget.max_drop_rate),
            "action": budget.action,
        },
        "worst": {
            "cpuTax": share_in(summary.worst_cpu_tax),
            "targetSlowdown": share_in(view.worst_slowdown),
            "dropRate": share_in(summary.worst_drop_rate),
        },
        "summary": counts,
        "messages": _messages(view.notes),
        "lastBreach": status.last_breach and status.last_breach.to_api(),
        "nodeCount": len(view.placements),
    }


def placement_json(placement: Placement) -> Json:
    figures = placement.figures
    return {
        "name": placement.node,
        "verdict": placement.verdict,
        "state": placement.state,
        "frequencyHz": placement.frequency_hz,
        "targets": figures.targets,
        "cpuTax": share_in(figures.cpu_tax),
        "targetSlowdown": share_in(figures.target_slowdown),
        "dropRate": share_in(figures.drop_rate),
        "microcores": figures.microcores and figures.microcores.to_api(),
        "samples": figures.samples and figures.samples.to_api(),
        "offCPU": figures.off_cpu and figures.off_cpu.to_api(),
        "quality": figures.quality and figures.quality.to_api(),
        "dropsByCPU": [cpu.to_api() for cpu in placement.drops_by_cpu],
        "messages": _messages(placement.notes),
    }


def node_json(view: NodeView) -> Json:
    status = view.status
    return {
        "name": view.name,
        "verdict": view.verdict,
        "measuredAt": status.measured_at and format_time(status.measured_at),
        "policyCount": view.policies,
        "cpuTax": share_in(status.cpu_tax),
        "maxCPUTax": share_in(status.max_cpu_tax),
        "agentConnected": status.agent_connected,
        "agentVersion": status.agent_version,
        "messages": _messages(view.notes),
    }


def _messages(notes: tuple[Note, ...]) -> list[Json]:
    return [note._asdict() for note in notes]
