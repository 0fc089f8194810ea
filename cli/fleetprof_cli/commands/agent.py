"""`fleetprof agent`"""

import socket
from pathlib import Path

import click

from fleetprof.api.names import NAMESPACE_NAME
from fleetprof.api.protocol import DEFAULT_PORT
from fleetprof.daemon.address import parse_address
from fleetprof.daemon.logs import LogFormat, configure_logging
from fleetprof_cli.options.channel import agent_channel_options, agent_tls
from fleetprof_cli.options.daemon import daemon_options
from fleetprof_cli.options.host import (
    cgroup_root_option,
    max_map_memory_option,
    max_node_tax_option,
    require_linux,
)
from fleetprof_cli.options.parsing import checked_name
from fleetprof_cli.options.profile_disk import AUTO, profile_disk_bytes
from fleetprof_cli.options.symbols import symbol_options


@click.command("agent")
@click.option(
    "--node-name",
    metavar="NAME",
    envvar="NODE_NAME",
    default=lambda: socket.gethostname().lower(),
    help="This host's Node. Default: NODE_NAME, or else the host's name.",
)
@click.option(
    "--operator",
    metavar="HOST:PORT",
    default=f"127.0.0.1:{DEFAULT_PORT}",
    show_default=True,
    help="Where the operator listens. Without TLS, it must be a loopback address.",
)
@agent_channel_options
@click.option(
    "--service-account-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default="/var/run/secrets/kubernetes.io/serviceaccount",
    show_default=True,
    help="The pod's token and CA for the API server.",
)
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default="/var/lib/fleetprof",
    show_default=True,
    help="Where the assignment, the profiles and cached tables are kept.",
)
@click.option(
    "--excluded-namespace",
    "excluded_namespaces",
    metavar="NAME",
    multiple=True,
    help="A namespace whose pods are never sampled, whatever a policy says. May be repeated.",
)
@cgroup_root_option
@max_map_memory_option
@max_node_tax_option
@symbol_options
@click.option(
    "--max-profile-disk",
    metavar="SIZE",
    default=AUTO,
    show_default=True,
    help="The most disk that stored profiles may take. The oldest go first. auto follows the "
    "node's cores and disk, to hold a day.",
)
@click.option(
    "--export-config",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="JSON that says which OTLP receivers and Pyroscope servers to send profiles to.",
)
@daemon_options("127.0.0.1:9441")
def command(
    *,
    node_name: str,
    operator: str,
    tls_name: str | None,
    ca_configmap: str | None,
    ca_file: Path | None,
    token_file: Path | None,
    service_account_dir: Path,
    state_dir: Path,
    excluded_namespaces: tuple[str, ...],
    cgroup_root: str | None,
    max_map_bytes: int,
    max_node_tax: float,
    debug_dirs: tuple[Path, ...],
    debuginfod_urls: tuple[str, ...],
    max_cache_bytes: int,
    max_profile_disk: str,
    export_config: Path | None,
    metrics_address: str,
    log_level: str,
    log_format: LogFormat,
) -> None:
    """Run the node agent: sample as the operator assigns, and report the cost and the drops."""
    checked_name("--node-name", node_name)
    for namespace in excluded_namespaces:
        checked_name(f"--excluded-namespace {namespace!r}", namespace, NAMESPACE_NAME)
    addresses = parse_address(operator), parse_address(metrics_address)
    tls = agent_tls(operator, tls_name, ca_configmap, ca_file, token_file)
    max_profile_bytes = profile_disk_bytes(max_profile_disk, state_dir)
    require_linux("agent")

    from fleetprof_agent.control.daemon import DaemonOptions, run
    from fleetprof_agent.control.trust import TlsOptions, Trust
    from fleetprof_agent.engine.options import Options
    from fleetprof_agent.symbols.debug_files import DebugSources
    from fleetprof_agent.system.api_server import ApiServer
    from fleetprof_agent.targets.pods.feed import PodFeed
    from fleetprof_agent.worker.disk import DiskCache

    export = None
    if export_config:
        from fleetprof_agent.export.exporter import ExportOptions
        from fleetprof_agent.export.settings import read_settings

        settings = read_settings(export_config)
        export = ExportOptions(settings, node_name) if settings.destinations else None

    configure_logging(log_level, log_format)
    api = ApiServer.in_cluster(service_account_dir)
    options = Options(
        cgroup_root,
        max_map_bytes,
        max_node_tax,
        pod_feed=PodFeed(api, node_name) if api else None,
        excluded_namespaces=frozenset(excluded_namespaces),
        disk_cache=DiskCache(state_dir / "cache", max_cache_bytes),
        debug_sources=DebugSources(debug_dirs, debuginfod_urls),
        export=export,
    )
    trust = Trust(TlsOptions(*tls), api) if tls else None
    run(DaemonOptions(node_name, *addresses, state_dir, max_profile_bytes, options, api, trust))
