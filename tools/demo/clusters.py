"""Where the demo runs: in pods on two kubelets, or on this host under the control plane alone."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from fleetprof.errors import FleetprofError
from tools import host
from tools.images.containerfile import build_image
from tools.localcluster import release
from tools.localcluster.cluster import Cluster
from tools.localcluster.daemons import FLEETPROF, agent_state_folder, node_name, start_fleetprof
from tools.localcluster.kubelets import KubeletCluster

_SHOP = "examples/shop/deployments.yaml"


@dataclass(frozen=True)
class Demo:
    """A cluster with fleetprof, and a checkout service that keeps one CPU busy."""

    cluster: Cluster
    target: str
    """The service as a policy's target, in YAML."""
    profile_folders: list[Path]
    """One for each agent."""
    workload: tuple[str, ...] = ()
    """The service as `fleetprof profile` takes it. Empty where it runs in no pod."""


def step(title: str) -> None:
    click.secho(f"\n==> {title}", bold=True)


def kubectl(cluster: Cluster, *args: str, input: str | None = None) -> None:
    click.echo(f"$ kubectl {shlex.join(args)}")
    click.echo(cluster.kubectl(*args, input=input).stdout, nl=False)


def fleetprof(cluster: Cluster, *args: str) -> str:
    """With nothing but the kubeconfig. Returns its stdout."""
    click.echo(f"$ fleetprof {shlex.join(args)}")
    settings = [f"{name}={value}" for name, value in cluster.environment.items()]
    result = host.run(cluster.command(["env", *settings, *FLEETPROF, *args]))
    click.echo(result.stderr + result.stdout, nl=False)
    return result.stdout


@contextlib.contextmanager
def on_kubelets() -> Iterator[Demo]:
    step("Building the image from the Containerfile. The first time takes a few minutes")
    image = build_image()
    step("Starting a control plane and two kubelets, in namespaces of their own")
    with KubeletCluster.temporary() as cluster:
        kubectl(cluster, "get", "nodes")

        step(f"Loading {image.name} on the nodes, and installing charts/fleetprof with Helm")
        release.install(cluster, image)
        kubectl(cluster, "get", "pods", f"--namespace={release.NAMESPACE}")

        step(f"Starting two Deployments from {_SHOP}, of which only checkout will be profiled")
        cluster.kubectl("apply", "-f", host.CHECKOUT / _SHOP)
        cluster.kubectl("rollout", "status", "deployment", "--namespace=shop", "--timeout=120s")
        kubectl(cluster, "get", "pods", "--namespace=shop", "--show-labels")
        target = "{pods: {namespaces: [shop], selector: {matchLabels: {app: checkout}}}}"
        folders = [release.profiles_folder(node) for node in cluster.nodes]
        yield Demo(cluster, target, folders, ("deploy/checkout", "-n", "shop"))


@contextlib.contextmanager
def on_this_host() -> Iterator[Demo]:
    mount = host.cgroup2_mount()
    if not mount:
        raise FleetprofError("cgroup v2 is not mounted; Debian 12 and 13 mount it by default")
    cgroup_root = f"/fleetprof-demo-{os.getpid()}"
    cgroup = f"{cgroup_root}/checkout"

    step("Starting etcd and kube-apiserver in a network namespace of their own")
    with Cluster.temporary() as cluster:
        step(f"Starting the workload in the cgroup {cgroup}")
        cluster.make_cgroup(Path(f"{mount}{cgroup_root}"))
        _start_workload(cluster, Path(f"{mount}{cgroup}"))

        step(f"Starting the operator, and an agent for this host as the node {node_name()}")
        start_fleetprof(cluster, cgroup_root)
        profiles = agent_state_folder(cluster) / "v1" / "profiles"
        yield Demo(cluster, f"{{cgroups: [{cgroup}]}}", [profiles])


def _start_workload(cluster: Cluster, cgroup: Path) -> None:
    binary = cluster.folder / "checkout"
    source = Path(__file__).with_name("checkout.c")
    host.run(["gcc", "-O0", "-fno-omit-frame-pointer", "-o", binary, source])
    cgroup.mkdir()
    join_and_run = 'echo $$ > "$1/cgroup.procs" && exec "$2"'
    cluster.start("workload", ["sh", "-c", join_and_run, "sh", cgroup, binary])
    cluster.wait_until("workload", lambda: bool((cgroup / "cgroup.procs").read_text()))
