"""The flags of the control channel and of the election, for both daemons."""

import ipaddress
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from fleetprof.api.names import NAMESPACE_NAME, OBJECT_NAME
from fleetprof.api.protocol import DEFAULT_AUDIENCE
from fleetprof.api.values import Text
from fleetprof.daemon.address import Address, parse_address, parse_loopback_address
from fleetprof.errors import BadInputError
from fleetprof_cli.options.parsing import checked_name, group, seconds
from fleetprof_operator.options import ChannelOptions, LeaseOptions

_PATH = click.Path(path_type=Path)

operator_channel_options = group(
    click.option(
        "--namespace",
        metavar="NAME",
        envvar="POD_NAMESPACE",
        help="Where the Lease, the CA and the agents' ServiceAccount are. Default: POD_NAMESPACE.",
    ),
    click.option("--lease", metavar="NAME", help="Elect a leader among replicas with this Lease."),
    click.option(
        "--identity",
        metavar="NAME",
        envvar="POD_NAME",
        help="This replica's name in the Lease. Default: POD_NAME.",
    ),
    click.option(
        "--advertise-address",
        metavar="IP",
        envvar="POD_IP",
        help="Where a standby sends agents while this replica leads. Default: POD_IP.",
    ),
    click.option("--tls-name", metavar="DNSNAME", help="The name in the serving certificate."),
    click.option("--ca-secret", metavar="NAME", help="Make and rotate a CA in this Secret."),
    click.option(
        "--tls-dir",
        metavar="DIR",
        type=_PATH,
        help="Or serve tls.crt and tls.key from this folder, and publish its ca.crt.",
    ),
    click.option("--ca-configmap", metavar="NAME", help="Where the CAs are published for agents."),
    click.option(
        "--ca-lifetime", metavar="DURATION", default="8760h", help="Of a CA in --ca-secret."
    ),
    click.option(
        "--ca-overlap",
        metavar="DURATION",
        default="2h",
        help="How long a new CA is published before it signs, and an old one after.",
    ),
    click.option(
        "--agent-service-account", metavar="NAME", help="The only one whose tokens are admitted."
    ),
    click.option(
        "--token-audience",
        metavar="NAME",
        default=DEFAULT_AUDIENCE,
        help="The audience that an agent's token must have.",
    ),
    click.option(
        "--token-recheck",
        metavar="DURATION",
        default="1m",
        help="How often the token of an open stream is reviewed again.",
    ),
    click.option(
        "--max-connections",
        metavar="N",
        type=click.IntRange(1, 1_000_000),
        default=10_000,
        help="The most TLS connections, admitted or not. Allow two for each node.",
    ),
)

agent_channel_options = group(
    click.option(
        "--tls-name",
        metavar="DNSNAME",
        help="The name in the operator's certificate. Default: the host of --operator.",
    ),
    click.option(
        "--ca-configmap",
        metavar="NAMESPACE/NAME",
        help="Use TLS, and read the CAs from this ConfigMap through the API server.",
    ),
    click.option("--ca-file", metavar="FILE", type=_PATH, help="Or read them from this file."),
    click.option(
        "--token-file",
        metavar="FILE",
        type=_PATH,
        help="The projected token that proves this agent to the operator. It needs TLS.",
    ),
)


def _needed(flags: dict[str, Any], flag: str, by: str, rule: Text = OBJECT_NAME) -> str:
    if not (text := flags[flag.removeprefix("--").replace("-", "_")]):
        raise BadInputError(f"{by} needs {flag}")
    return checked_name(flag, text, rule)


def lease_options(flags: dict[str, Any]) -> LeaseOptions | None:
    if flags["lease"] is None:
        return None
    if host := flags["advertise_address"]:
        try:
            host = str(ipaddress.ip_address(host))
        except ValueError:
            raise BadInputError(f"--advertise-address must be an IP, not {host[:80]!r}") from None
    return LeaseOptions(
        namespace=_needed(flags, "--namespace", "--lease", NAMESPACE_NAME),
        name=checked_name("--lease", flags["lease"]),
        identity=_needed(flags, "--identity", "--lease"),
        advertised_host=host,
    )


def channel_options(flags: dict[str, Any], listen: Address) -> ChannelOptions | None:
    """None for plain text."""
    secret, folder, configmap = flags["ca_secret"], flags["tls_dir"], flags["ca_configmap"]
    if secret is not None and folder is not None:
        raise BadInputError("give --ca-secret or --tls-dir, not both")
    if secret is None and folder is None:
        needing = ("tls_name", "ca_configmap", "agent_service_account")
        _check_plain_text(listen, {key: flags[key] for key in needing}, "--ca-secret or --tls-dir")
        return None
    by = "--tls-dir" if secret is None else "--ca-secret"
    if secret is not None or configmap is not None:
        _needed(flags, "--ca-configmap", by)
    lifetime_s = seconds("--ca-lifetime", flags["ca_lifetime"], "87600h")
    overlap_s = seconds("--ca-overlap", flags["ca_overlap"], "8760h")
    if secret is not None and lifetime_s < 6 * overlap_s:
        raise BadInputError("--ca-lifetime must be at least six times --ca-overlap")
    if not flags["token_audience"]:
        raise BadInputError("--token-audience must not be empty")
    return ChannelOptions(
        namespace=_needed(flags, "--namespace", by, NAMESPACE_NAME),
        tls_name=_needed(flags, "--tls-name", by),
        ca_secret=None if secret is None else checked_name("--ca-secret", secret),
        tls_dir=folder,
        ca_configmap=configmap,
        ca_lifetime_s=lifetime_s,
        ca_overlap_s=overlap_s,
        service_account=_needed(flags, "--agent-service-account", by),
        audience=flags["token_audience"],
        recheck_s=seconds("--token-recheck", flags["token_recheck"], "1h"),
        max_connections=flags["max_connections"],
    )


def agent_tls(
    operator: str, name: str | None, configmap: str | None, file: Path | None, token: Path | None
) -> tuple[str, tuple[str, str] | None, Path | None, Path | None] | None:
    """The fields of the agent's TlsOptions, or None for plain text."""
    address = parse_address(operator)
    if configmap is not None and file is not None:
        raise BadInputError("give --ca-configmap or --ca-file, not both")
    if configmap is None and file is None:
        needing = {"tls_name": name, "token_file": token}
        _check_plain_text(address, needing, "--ca-configmap or --ca-file")
        return None
    located = None
    if configmap is not None:
        namespace, slash, rest = configmap.partition("/")
        if not slash:
            raise BadInputError(f"--ca-configmap must be NAMESPACE/NAME, not {configmap[:80]!r}")
        checked_name("the namespace in --ca-configmap", namespace, NAMESPACE_NAME)
        located = namespace, checked_name("the name in --ca-configmap", rest)
    return (
        (address.host if name is None else checked_name("--tls-name", name)),
        located,
        file,
        token,
    )


def _check_plain_text(address: Address, needing_tls: Mapping[str, object], remedy: str) -> None:
    for key, value in needing_tls.items():
        if value is not None:
            raise BadInputError(f"--{key.replace('_', '-')} needs TLS: add {remedy}")
    parse_loopback_address(str(address), remedy)
