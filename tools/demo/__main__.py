"""Starts a cluster and a workload, applies two policies, and shows and checks their verdicts."""

import json
import os
import textwrap
from pathlib import Path

import click

from fleetprof.api.units import format_percent
from fleetprof.base.private_files import give_to_caller
from fleetprof.errors import FleetprofError
from tools import host
from tools.demo.clusters import Demo, fleetprof, kubectl, on_kubelets, on_this_host, step
from tools.entry import run_tool
from tools.localcluster.cluster import Cluster
from tools.localcluster.kubelets import why_no_kubelets
from tools.waiting import wait_for

_POLICIES = """\
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata: {{name: always-on}}
spec:
  target: {target}
  sampling: {{frequencyHz: 19}}
  collection: {{interval: 5s}}
  budget: {{maxCPUTax: 1%}}
---
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata: {{name: fast-and-deep}}
spec:
  target: {target}
  sampling: {{frequencyHz: 1999}}
  collection: {{interval: 2s}}
  budget: {{maxCPUTax: {tight_budget}}}
"""
_EXPECTED_OVER_BUDGET = {"always-on": "False", "fast-and-deep": "True"}

# A budget is a share of the node, and the workload fills one CPU however many there are.
_TIGHT_BUDGET_CORES = 0.01
_INTERVALS_TO_REPORT = 2
_HOTTEST_FUNCTION = "price_basket"
_FLAME_GRAPH = host.CHECKOUT / "build" / "demo.html"


@click.command()
def command() -> None:
    """Run two policies on a throwaway cluster and show their verdicts."""
    if reason := why_no_kubelets():
        click.echo(f"This machine can't run kubelets: {reason}\nUsing the control plane alone.")
    with on_this_host() if reason else on_kubelets() as demo:
        cluster = demo.cluster
        step("Applying two policies: one at 19 Hz, and one fast and deep with a tight budget")
        tight_budget = format_percent(_TIGHT_BUDGET_CORES / (os.cpu_count() or 1))
        policies = _POLICIES.format(target=demo.target, tight_budget=tight_budget)
        click.echo(textwrap.indent(policies, "  "))
        kubectl(cluster, "apply", "-f", "-", input=policies)

        step("Waiting for the agents to measure what each costs")
        _wait_for_verdicts(cluster)
        for folder in demo.profile_folders:
            _wait_for_profiles(folder / "always-on")

        step("The verdicts")
        kubectl(cluster, "get", "profilingpolicies")
        for name, expected in _EXPECTED_OVER_BUDGET.items():
            _show_verdict(cluster, name, expected)

        step("The workload's hottest functions, as always-on saw them")
        if _HOTTEST_FUNCTION not in fleetprof(cluster, "fetch", "always-on", "--since=5m"):
            raise FleetprofError(f"the profile should name {_HOTTEST_FUNCTION}")
        _draw_flame_graph(demo)
    step("Done, and nothing is left running. `make cluster-up` starts a cluster that stays.")


def _wait_for_verdicts(cluster: Cluster) -> None:
    try:
        for name, expected in _EXPECTED_OVER_BUDGET.items():
            condition = f"--for=condition=OverBudget={expected}"
            kubectl(cluster, "wait", condition, "--timeout=60s", f"profilingpolicy/{name}")
    except FleetprofError:
        status = json.dumps(cluster.get("profilingpolicy", name).get("status"), indent=2)
        raise FleetprofError(
            f"OverBudget did not become {expected} on {name}. Its status is:\n{status}"
        ) from None


def _wait_for_profiles(folder: Path) -> None:
    def enough() -> bool:
        return len(list(folder.glob("*.oncpu.stacks"))) >= _INTERVALS_TO_REPORT

    wait_for(enough, 60, f"the agent to write profiles for {folder.name}")


def _show_verdict(cluster: Cluster, name: str, expected: str) -> None:
    conditions = cluster.get("profilingpolicy", name)["status"]["conditions"]
    verdict = next(each for each in conditions if each["type"] == "OverBudget")
    click.echo(f"\n{name}: OverBudget={verdict['status']} ({verdict['reason']})")
    click.echo(textwrap.indent(textwrap.fill(verdict["message"], 96), "  "))
    if verdict["status"] != expected:
        raise FleetprofError(f"OverBudget should be {expected} on {name}")


def _draw_flame_graph(demo: Demo) -> None:
    _FLAME_GRAPH.parent.mkdir(exist_ok=True)
    output = ("-o", str(_FLAME_GRAPH))
    if demo.workload:
        step("As in an incident: one command from a Deployment's name to its flame graph")
        # It would leave the capture no room under the node's ceiling.
        kubectl(demo.cluster, "delete", "profilingpolicy", "fast-and-deep")
        fleetprof(demo.cluster, "profile", *demo.workload, "--hz=499", "--duration=6s", *output)
    else:
        fleetprof(demo.cluster, "fetch", "always-on", *output)
    give_to_caller(_FLAME_GRAPH.parent, _FLAME_GRAPH)
    click.echo(f"\nIts flame graph: {_FLAME_GRAPH}")


if __name__ == "__main__":
    run_tool(command)
