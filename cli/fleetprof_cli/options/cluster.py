"""The flags of a command that reads the cluster, spelt as kubectl spells them."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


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
