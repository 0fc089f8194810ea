"""`fleetprof status`: the fleet's tax and drops against their budgets."""

import json

import click

from fleetprof.errors import BadInputError
from fleetprof_cli.options.cluster import cluster_options
from fleetprof_cli.options.parsing import seconds
from fleetprof_client.policy_names import checked_namespace, policy_name

DEFAULT_LIMIT = 10


@click.command("status")
@click.argument("policy", required=False)
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    metavar="ROWS",
    help=f"Rows of each table; 0 for all.  [default: {DEFAULT_LIMIT}; all with --json]",
)
@click.option(
    "-w",
    "--watch",
    "watching",
    is_flag=True,
    help="Keep going: a live view on a terminal, a stream of changes in a pipe.",
)
@click.option(
    "--wait", metavar="DURATION", help="Wait up to this long for a verdict, as after an edit."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, an event a line.")
@cluster_options("The namespace of PodProfilingPolicies. A ProfilingPolicy is in none.")
def command(
    *,
    policy: str | None,
    limit: int | None,
    watching: bool,
    wait: str | None,
    as_json: bool,
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
) -> None:
    """Show each policy's and node's tax and drops beside their budgets, worst first.

    POLICY is NAME, pp/NAME or ppp/NAME. A figure reads 0.4%/1% within its budget, and 1.9%>1% over
    it. Tenants' policies are shown for -n, or else for every namespace that you may read.

    Exits with 3 if a policy is over a budget, dropping samples or failing to export. Otherwise it
    exits with 1 if a policy is stalled, matches nothing or has no recent measurement, or if no
    policy is running.
    """
    namespace = checked_namespace(namespace)
    only = None if policy is None else policy_name(policy, namespace)
    if watching and wait is not None:
        raise BadInputError("--wait ends with a verdict and --watch never ends: choose one.")
    if watching and as_json and limit:
        raise BadInputError("--watch --json gives every change: leave out --limit.")
    wait_s = None if wait is None else seconds("--wait", wait)
    rows = DEFAULT_LIMIT if limit is None and not as_json else limit or None

    # The Kubernetes library is slow to import, and neither --help nor a bad flag needs it.
    from fleetprof_cli.printing import stdout
    from fleetprof_cli.printing.watch import watch
    from fleetprof_client.kube.cluster import Cluster
    from fleetprof_client.overview import document, layout, text, wording
    from fleetprof_client.overview.feed import Feed
    from fleetprof_client.overview.watch import wait_for_verdict

    feed = Feed(Cluster(kubeconfig, context), only, namespace)
    if watching:
        watch(feed, rows, as_json)
        return
    overview = feed.overview() if wait_s is None else wait_for_verdict(feed, wait_s)
    if as_json:
        stdout.write([json.dumps(document.overview_json(overview, rows), indent=2)])
    else:
        width = stdout.width()
        ending = layout.paragraph(wording.conclusion(overview), width, style="bold")
        stdout.show([*text.overview_lines(overview, rows, width), *ending])
    raise click.exceptions.Exit(overview.exit_code)
