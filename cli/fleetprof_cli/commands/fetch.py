"""`fleetprof fetch`: a policy's profile from the nodes' stores, merged."""

import time
from typing import Any

import click

from fleetprof.api.names import OBJECT_NAME
from fleetprof.profiles.kinds import DEFAULT_KIND, ProfileKind
from fleetprof_cli.options.cluster import cluster_options
from fleetprof_cli.options.report import delivery_options, kind_options
from fleetprof_cli.printing.stderr import StderrProgress, warn
from fleetprof_client.fetch.query import DEFAULT_SINCE, Query, checked, span_of, workload_filter
from fleetprof_client.policy_names import policy_name
from fleetprof_client.reporters.flaws import OF_FETCH
from fleetprof_client.reporting.delivery import Delivery


@click.command("fetch")
@click.argument("policy")
@click.option("--since", metavar="DURATION", help=f"The last so long.  [default: {DEFAULT_SINCE}]")
@click.option(
    "--from", "start", metavar="TIME", help="Such as 2026-01-05T10:00:00Z, 10:00, or 15m for ago."
)
@click.option("--to", "end", metavar="TIME", help="With --from.  [default: now]")
@kind_options
@click.option("--workload", metavar="[KIND/]NAME", help="Only this one, such as deploy/checkout.")
@click.option(
    "--revision",
    metavar="HASH",
    help="Only pods with this pod-template-hash or controller-revision-hash. With --workload, "
    "also a Deployment's revision number.",
)
@click.option("--pod", metavar="NAME", help="Only this pod. It need not exist any more.")
@click.option("-c", "--container", metavar="NAME", help="Only containers of this name.")
@click.option("--node", "nodes", metavar="NAME", multiple=True, help="Only this node. Repeatable.")
@click.option(
    "--timestamps", is_flag=True, help="Keep a Stream profile's times, as speedscope's format does."
)
@delivery_options
@cluster_options("Only this namespace's pods. It is also that of a PodProfilingPolicy.")
def command(
    *,
    policy: str,
    since: str | None,
    start: str | None,
    end: str | None,
    kind: str | None,
    workload: str | None,
    revision: str | None,
    pod: str | None,
    container: str | None,
    nodes: tuple[str, ...],
    timestamps: bool,
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    **viewing: Any,
) -> None:
    """Fetch a policy's profile from the cluster, merged across nodes.

    POLICY is NAME, pp/NAME or ppp/NAME, and may have been deleted. A profile that dropped samples,
    or lacks a node's, is refused with exit code 3, and is kept as a file that says so.
    """
    name = policy_name(policy, namespace)
    span = span_of(since, start, end, time.time())
    delivery = Delivery(**viewing, warn=warn, controls=OF_FETCH)
    query = Query(
        checked("the policy's name", OBJECT_NAME, name.name),
        ProfileKind(kind or DEFAULT_KIND),
        span,
        workload=workload and workload_filter(workload),
        revision=revision,
        pod=pod and pod.removeprefix("pod/"),
        container=container,
        nodes=tuple(dict.fromkeys(node.removeprefix("node/") for node in nodes)),
        timestamps=timestamps or delivery.wants_timestamps,
    )

    # The Kubernetes library is slow to import, and neither --help nor a bad flag needs it.
    from fleetprof_client.fetch.finding import fetch_named
    from fleetprof_client.kube.cluster import Cluster

    with StderrProgress() as progress:
        profile = fetch_named(Cluster(kubeconfig, context), name, query, progress)
        delivery.deliver(profile, progress.say)
