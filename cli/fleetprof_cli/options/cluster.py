"""The flags of a command that reads the cluster, spelt as kubectl spells them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import click

from fleetprof.api.names import (
    GROUP,
    NAMESPACE_NAME,
    POD_POLICY_KIND,
    POD_POLICY_PLURAL,
    POLICY_KIND,
    POLICY_PLURAL,
)
from fleetprof.api.values import show
from fleetprof.errors import BadInputError

Command = TypeVar("Command", bound=Callable[..., Any])

_KINDS = {
    **dict.fromkeys(("pp", POLICY_KIND.lower(), POLICY_PLURAL), POLICY_KIND),
    **dict.fromkeys(("ppp", POD_POLICY_KIND.lower(), POD_POLICY_PLURAL), POD_POLICY_KIND),
}


def cluster_options(command: Command) -> Command:
    return _with_options(
        command, "The namespace of PodProfilingPolicies. A ProfilingPolicy is in none."
    )


def cluster_options_with(namespace_help: str) -> Callable[[Command], Command]:
    return lambda command: _with_options(command, namespace_help)


def _with_options(command: Command, namespace_help: str) -> Command:
    options = (
        click.option(
            "--kubeconfig",
            metavar="FILE",
            help="Without it: KUBECONFIG, then the pod's service account, then ~/.kube/config.",
        ),
        click.option("--context", metavar="NAME", help="The kubeconfig's context to use."),
        click.option("-n", "--namespace", metavar="NAME", help=namespace_help),
    )
    for option in reversed(options):
        command = option(command)
    return command


class PolicyName(NamedTuple):
    name: str
    kind: str | None
    """None for a bare NAME."""
    namespace: str | None


def checked_namespace(namespace: str | None) -> str | None:
    try:
        return NAMESPACE_NAME.check(namespace) if namespace else None
    except ValueError as error:
        raise BadInputError(f"the namespace {show(namespace)} {error}") from None


def policy_name(argument: str, namespace: str | None = None) -> PolicyName:
    """Reads NAME, pp/NAME, ppp/NAME, ppp/NAMESPACE/NAME, or what `kubectl get -o name` prints."""
    *before, name = argument.split("/")
    kind = _KINDS.get(before[0].lower().removesuffix(f".{GROUP}")) if before else None
    if not name or len(before) > {None: 0, POLICY_KIND: 1, POD_POLICY_KIND: 2}[kind]:
        raise BadInputError(
            f"{show(argument)} does not name a policy. Write NAME or pp/NAME, or ppp/NAME with -n."
        )
    if before[1:] and namespace not in (None, before[1]):
        raise BadInputError(f"{show(argument)} is not in the namespace that -n names, {namespace}.")
    return PolicyName(name, kind, checked_namespace(before[1] if before[1:] else namespace))
