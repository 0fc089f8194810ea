"""The flags of a command that reads the cluster, spelt as kubectl spells them."""

import click

from fleetprof_cli.options.parsing import Decorator, group

kubeconfig_options = group(
    click.option(
        "--kubeconfig",
        metavar="FILE",
        help="Without it: KUBECONFIG, then the pod's service account, then ~/.kube/config.",
    ),
    click.option("--context", metavar="NAME", help="The kubeconfig's context to use."),
)


def cluster_options(namespace_help: str) -> Decorator:
    namespace = click.option("-n", "--namespace", metavar="NAME", help=namespace_help)
    return group(kubeconfig_options, namespace)
