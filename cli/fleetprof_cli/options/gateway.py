"""The operator's flags for serving fetches."""

from collections.abc import Mapping
from typing import Any

import click

from fleetprof.api.names import NAMESPACE_NAME, OBJECT_NAME
from fleetprof.daemon.address import parse_address
from fleetprof.errors import BadInputError
from fleetprof_cli.options.daemon import Command
from fleetprof_operator.fetch.options import FetchOptions


def gateway_options(command: Command) -> Command:
    command = click.option(
        "--nodes-configmap",
        metavar="NAME",
        help="Remember here which nodes have left, so that a fetch names them after a restart too.",
    )(command)
    command = click.option(
        "--reader-bindings",
        metavar="NAME",
        help="Keep whoever may create ProfileRequests in the RoleBinding and the "
        "ClusterRoleBinding of this name, which let them find and call the operator.",
    )(command)
    return click.option(
        "--fetch-listen",
        metavar="HOST:PORT",
        help="Where ProfileRequests are redeemed, over HTTPS. Every replica needs the same port. "
        "Without it, nothing can be fetched.",
    )(command)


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
    for flag, rule, text in (
        ("--namespace", NAMESPACE_NAME, namespace),
        *((flag, OBJECT_NAME, name) for flag, name in names.items()),
    ):
        try:
            if text is not None:
                rule.check(text)
        except ValueError as error:
            raise BadInputError(f"{flag} {error}") from None
    return FetchOptions(parse_address(listen), namespace, record)
