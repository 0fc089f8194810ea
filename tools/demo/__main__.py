"""Starts a cluster and a workload, applies two policies, and shows and checks their verdicts."""

import json
import os
import textwrap
from pathlib import Path

import click

from fleetprof.api.units import format_percent
from fleetprof.errors import FleetprofError
from fleetprof.private_files import give_to_caller
from tools import host
from tools.demo.stages import kubectl, on_kubelets, on_this_host, step
from tools.entry import run_tool
from tools.localcluster.cluster import Cluster
from tools.localcluster.daemons import FLEETPROF
from tools.localcluster.kubelets import why_no_kubelets
from tools.waiting import wait_for

_POLICIES = """\
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata: {{name: always-on}}
spec:
  target: {target}
  sampling: {{frequencyHz: 19}}
  collection: {{interval: 2s}}
  budget: {{maxCPUTax: 1%}}
---
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata: {{name: fast-and-deep}}
spec:
  target: {target}
  sampling: {{frequencyHz: 4999, stackDepth: 256}}
  collection: {{interval: 2s}}
  budget: {{maxCPUTax: {tight_budget}}}
"""
_EXPECTED_OVER_BUDGET = {"always-on": "False", "fast-and-deep": "True"}

# A budget is a share of the node, and the workload fills one CPU however many there are.
_TIGHT_BUDGET_CORES = 0.01
_INTERVALS_TO_REPORT = 4
_HOTTEST_FUNCTION = "price_basket"
_FLAME_GRAPH = host.CHECKOUT / "build" / "demo.html"


@click.command()
def command() -> None:
    """Run two policies on a throwaway cluster and show their verdicts."""
    if reason := why_no_kubelets():
        click.echo(f"This machine can't run kubelets: {reason}\nUsing the control plane alone.")
    with on_this_host() if reason else on_kubelets() as stage:
        cluster = stage.cluster
        step("Applying two policies: one at 19 Hz, and one fast and deep with a tight budget")
        tight_budget = format_percent(_TIGHT_BUDGET_CORES / (os.cpu_count() or 1))
        policies = _POLICIES.format(target=stage.target, tight_budget=tight_budget)
        click.echo(textwrap.indent(policies, "  "))
        kubectl(cluster, "apply", "-f", "-", input=policies)

        step("Waiting for the agents to measure what each costs")
        _wait_for_verdicts(cluster)
        profiles = [
            path
            for each in stage.profile_folders
            for path in _wait_for_profiles(each / "always-on")
        ]

        step("The verdicts")
        kubectl(cluster, "get", "profilingpolicies")
        for name, expected in _EXPECTED_OVER_BUDGET.items():
            _show_verdict(cluster, name, expected)

        step("The workload's hottest functions, as always-on saw them")
        _show_hottest_functions(profiles)
        _FLAME_GRAPH.parent.mkdir(exist_ok=True)
        host.run([*FLEETPROF, "report", "-o", _FLAME_GRAPH, *profiles])
        give_to_caller(_FLAME_GRAPH.parent, _FLAME_GRAPH)
        click.echo(f"\nIts flame graph: {_FLAME_GRAPH}")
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


def _wait_for_profiles(folder: Path) -> list[Path]:
    def enough() -> list[Path]:
        found = sorted(folder.glob("*.oncpu.pb.gz"))
        return found if len(found) >= _INTERVALS_TO_REPORT else []

    return wait_for(enough, 60, f"the agent to write profiles for {folder.name}")


def _show_verdict(cluster: Cluster, name: str, expected: str) -> None:
    conditions = cluster.get("profilingpolicy", name)["status"]["conditions"]
    verdict = next(each for each in conditions if each["type"] == "OverBudget")
    click.echo(f"\n{name}: OverBudget={verdict['status']} ({verdict['reason']})")
    click.echo(textwrap.indent(textwrap.fill(verdict["message"], 96), "  "))
    if verdict["status"] != expected:
        raise FleetprofError(f"OverBudget should be {expected} on {name}")


def _show_hottest_functions(profiles: list[Path]) -> None:
    click.echo(f"$ fleetprof report --format top {profiles[0].parent.name}/*.oncpu.pb.gz")
    table = host.run([*FLEETPROF, "report", "--format", "top", *profiles]).stdout
    click.echo(table, nl=False)
    if _HOTTEST_FUNCTION not in table:
        raise FleetprofError(f"the profile should name {_HOTTEST_FUNCTION}")


if __name__ == "__main__":
    run_tool(command)
