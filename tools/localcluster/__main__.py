"""`make cluster-up` and `make cluster-down`: a cluster that stays up between commands."""

import contextlib
import fcntl
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from fleetprof.errors import FleetprofError
from tools import host
from tools.entry import run_tool
from tools.helm import find_helm
from tools.images.containerfile import build_image
from tools.localcluster import release
from tools.localcluster.cluster import Cluster
from tools.localcluster.daemons import agent_state_folder, node_name, start_fleetprof
from tools.localcluster.kubelets import KubeletCluster, why_no_kubelets

_ROOT_RECORD = "cgroup-root"


@click.group()
@click.option(
    "--folder",
    type=click.Path(path_type=Path, file_okay=False, resolve_path=True),
    default=host.CHECKOUT / ".cluster",
    help="Where the cluster keeps its state and logs.  [default: .cluster]",
)
@click.pass_context
def command(context: click.Context, folder: Path) -> None:
    """A local cluster with fleetprof: two kubelets and the chart, or an agent for this host."""
    # One `up` or `down` at a time. The lock is on the parent, since `down` removes the folder.
    fcntl.flock(os.open(folder.parent, os.O_RDONLY), fcntl.LOCK_EX)
    if folder.exists() and any(folder.iterdir()) and not (folder / "pids").is_dir():
        raise FleetprofError(f"{folder} holds files that are not a cluster's; move it away")
    context.obj = Cluster(folder)


@command.command()
@click.option(
    "--cgroup-root",
    help="Run no kubelets, but one agent for this host that samples nothing outside this cgroup.",
)
@click.pass_obj
def up(cluster: Cluster, cgroup_root: str | None) -> None:
    """Start what isn't running. A cluster whose control plane has died is made afresh."""
    with_kubelets = KubeletCluster(cluster.folder)
    if with_kubelets.is_whole():
        if cgroup_root:
            raise FleetprofError(
                "the cluster is up with kubelets; run `make cluster-down` before changing it"
            )
        _up_with_kubelets(with_kubelets)
    elif cgroup_root or _serves_this_host(cluster):
        _up_for_this_host(cluster, cgroup_root)
    elif reason := why_no_kubelets():
        click.echo(f"This machine can't run kubelets: {reason}\nUsing the control plane alone.")
        _up_for_this_host(cluster, None)
    else:
        _up_with_kubelets(with_kubelets)


def _up_with_kubelets(cluster: KubeletCluster) -> None:
    image = build_image()
    if not cluster.is_whole():
        click.echo("Starting the control plane and two nodes")
        with _made_afresh(cluster):
            cluster.boot()
    _write_scripts(cluster, find_helm())
    click.echo(f"Installing the chart with the image {image.name}")
    # A failure leaves the cluster up, so that its pods can be looked into.
    release.install(cluster, image, "--reset-then-reuse-values")

    folder = os.path.relpath(cluster.folder)
    profiles = os.path.relpath(release.profiles_folder(cluster.nodes[0]))
    _announce(
        folder,
        f"the nodes {' and '.join(node.name for node in cluster.nodes)}",
        {
            "helm": f"{folder}/helm --namespace {release.NAMESPACE} list",
            "to try it": f"{folder}/kubectl apply -f examples/shop/",
            "logs": f"{folder}/logs/ and {folder}/node-*/log/",
            "profiles": f"{profiles}/POLICY/",
        },
    )


def _serves_this_host(cluster: Cluster) -> bool:
    alive = cluster.is_open() and cluster.process("etcd") and cluster.process("api-server")
    return bool(alive) and (cluster.folder / _ROOT_RECORD).exists()


def _up_for_this_host(cluster: Cluster, cgroup_root: str | None) -> None:
    root_record = cluster.folder / _ROOT_RECORD
    if _serves_this_host(cluster):
        # A later `up` must never widen what the agent may sample by leaving the option out.
        running_root = root_record.read_text()
        if cgroup_root and cgroup_root != (running_root or "/"):
            raise FleetprofError(
                f"the cluster is up with the cgroup root {running_root or '/'}; "
                "run `make cluster-down` before changing it"
            )
        start_fleetprof(cluster, running_root)
    else:
        with _made_afresh(cluster):
            root_record.write_text(cgroup_root or "")
            _write_scripts(cluster, helm=None)
            cluster.boot()
            start_fleetprof(cluster, cgroup_root)

    folder = os.path.relpath(cluster.folder)
    profiles = os.path.relpath(agent_state_folder(cluster) / "v1" / "profiles")
    places = {"logs": f"{folder}/logs/", "profiles": f"{profiles}/POLICY/"}
    _announce(folder, f"this host as the node {node_name()}", places)


@contextlib.contextmanager
def _made_afresh(cluster: Cluster) -> Iterator[None]:
    _remove(cluster)
    try:
        cluster.open(temporary=False)
        yield
    except BaseException:
        cluster.close()  # The folder stays, for its logs.
        raise


def _announce(folder: str, nodes: str, places: dict[str, str]) -> None:
    click.echo(f"The cluster is up, with {nodes}.")
    click.echo("It has a network namespace of its own, so reach it through these:")
    for name, place in {
        "kubectl": f"{folder}/kubectl get profilingpolicies",
        "any command": f"{folder}/run COMMAND",
        **places,
        "to stop": "make cluster-down",
    }.items():
        click.echo(f"  {name:<12} {place}")


@command.command()
@click.pass_obj
def down(cluster: Cluster) -> None:
    """Stop whatever still runs, and remove the folder."""
    _remove(cluster)
    click.echo("The cluster is down.")


def _remove(cluster: Cluster) -> None:
    if cluster.folder.exists():
        cluster.close()
        shutil.rmtree(cluster.folder)


def _write_scripts(cluster: Cluster, helm: Path | None) -> None:
    reaper = cluster.reaper()
    programs = [cluster.binaries.kubectl, Path(sys.executable), *filter(None, [helm])]
    search_path = ":".join(str(program.parent) for program in programs)
    exports = [f"{name}={shlex.quote(value)}" for name, value in cluster.environment.items()]
    scripts = {
        "run": [
            '[ $# -gt 0 ] || { echo "usage: $0 COMMAND [ARGUMENT...]" >&2; exit 2; }',
            # After a crash the PID may be another process's, and its namespace the host's.
            f"grep -qszxF {shlex.quote(str(cluster.folder))} /proc/{reaper.pid}/cmdline ||",
            "    { echo 'The cluster is not running; run: make cluster-up' >&2; exit 1; }",
            f'export {" ".join(exports)} PATH={shlex.quote(search_path)}:"$PATH"',
            f'exec {shlex.join(cluster.command([]))} "$@"',
        ],
    }
    for name in ["kubectl", "helm"] if helm else ["kubectl"]:
        scripts[name] = [f'exec {shlex.quote(str(cluster.folder / "run"))} {name} "$@"']
    for name, lines in scripts.items():
        (cluster.folder / name).write_text("\n".join(["#!/bin/sh", *lines, ""]))
        (cluster.folder / name).chmod(0o755)


if __name__ == "__main__":
    run_tool(command)
