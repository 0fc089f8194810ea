"""The operator's flags for serving fetches."""

from collections.abc import Mapping
from typing import Any

import click

from fleetprof.api.names import NAMESPACE_NAME
from fleetprof.daemon.address import parse_address
from fleetprof.errors import BadInputError
from fleetprof_cli.options.parsing import checked_name, group
from fleetprof_operator.options import FetchOptions

gateway_options = group(
    click.option(
        "--fetch-listen",
        metavar="HOST:PORT",
        help="Where ProfileRequests are redeemed, over HTTPS. Every replica needs the same port. "
        "Without it, nothing can be fetched.",
    ),
    click.option(
        "--reader-bindings",
        metavar="NAME",
        help="Keep whoever may create ProfileRequests in the RoleBinding and the "
        "ClusterRoleBinding of this name, which let them find and call the operator.",
    ),
    click.option(
        "--nodes-configmap",
        metavar="NAME",
        help="Remember here which nodes have left, so that a fetch names them after a restart too.",
    ),
)


def fetch_options(flags: Mapping[str, Any]) -> FetchOptions | None:
    listen, namespace, record = flags["fetch_listen"], flags["namespace"], flags["nodes_configmap"]
    names = {"--nodes-configmap": record, "--reader-bindings": flags["reader_bindings"]}
    if listen is None:
        for flag, name in names.items():
            if name is not None:
                raise BadInputError(f"{flag} needs --fetch-listen")
        return None
    if not namespace:
        raise BadInputError("--fetch-listen needs --namespace, or POD_NAMESPACE")
    checked_name("--namespace", namespace, NAMESPACE_NAME)
    for flag, name in names.items():
        if name is not None:
            checked_name(flag, name)
    return FetchOptions(parse_address(listen), namespace, record)
