"""`fleetprof operator`"""

from typing import Any

import click

from fleetprof.api.caps import Caps
from fleetprof.api.names import NAMESPACE_NAME, OBJECT_NAME
from fleetprof.api.protocol import DEFAULT_PORT
from fleetprof.api.values import show
from fleetprof.daemon.address import parse_address
from fleetprof.daemon.logs import LogFormat, configure_logging
from fleetprof.errors import BadInputError
from fleetprof_cli.options.channel import channel_options, lease_options, operator_channel_options
from fleetprof_cli.options.cluster import kubeconfig_options
from fleetprof_cli.options.daemon import daemon_options
from fleetprof_cli.options.gateway import fetch_options, gateway_options
from fleetprof_cli.options.parsing import seconds
from fleetprof_cli.options.tenants import tenant_options
from fleetprof_operator.options import Options


@click.command("operator", context_settings={"show_default": True})
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default=f"127.0.0.1:{DEFAULT_PORT}",
    help="Where agents connect. Without TLS, it must be a loopback address.",
)
@kubeconfig_options
@click.option(
    "--grace",
    metavar="DURATION",
    default="2m",
    help="How long a node may be without its agent before a policy stops being Ready.",
)
@click.option(
    "--heartbeat",
    metavar="DURATION",
    default="5m",
    help="The longest that a status goes unwritten when nothing changes.",
)
@click.option(
    "--resync",
    metavar="DURATION",
    default="30s",
    help="How often a list checks that the watches have missed nothing.",
)
@click.option(
    "--agent-daemonset",
    metavar="NAME",
    help="The agents' DaemonSet in --namespace. Only nodes that it runs on are matched.",
)
@tenant_options
@operator_channel_options
@gateway_options
@daemon_options("127.0.0.1:9440")
def command(
    *,
    listen: str,
    kubeconfig: str | None,
    context: str | None,
    grace: str,
    heartbeat: str,
    resync: str,
    agent_daemonset: str | None,
    caps: Caps,
    metrics_address: str,
    log_level: str,
    log_format: LogFormat,
    **flags: Any,
) -> None:
    """Run the operator: assign policies to agents, and write their reports as status."""
    addresses = parse_address(listen), parse_address(metrics_address)
    channel, lease = channel_options(flags, addresses[0]), lease_options(flags)
    daemon_set = _located(agent_daemonset, flags["namespace"])
    fetch = fetch_options(flags)
    grace_s = seconds("--grace", grace, "24h")
    heartbeat_s = seconds("--heartbeat", heartbeat, "5m")
    resync_s = seconds("--resync", resync, "5m")

    # The Kubernetes libraries are slow to import, and neither --help nor a bad flag needs them.
    from fleetprof_client.kube.credentials import Credentials
    from fleetprof_operator.app import run

    configure_logging(log_level, log_format)
    credentials = Credentials(kubeconfig, context)
    run(
        Options(
            *addresses,
            credentials,
            grace_s,
            heartbeat_s,
            resync_s,
            channel,
            lease,
            caps,
            daemon_set,
            fetch,
            flags["reader_bindings"],
        )
    )


def _located(name: str | None, namespace: str | None) -> str | None:
    if name is None:
        return None
    if not namespace:
        raise BadInputError("--agent-daemonset needs --namespace, or POD_NAMESPACE")
    try:
        return f"{NAMESPACE_NAME.check(namespace)}/{OBJECT_NAME.check(name)}"
    except ValueError as error:
        located = show(f"{namespace}/{name}")
        raise BadInputError(f"--namespace and --agent-daemonset give {located}: {error}") from None
