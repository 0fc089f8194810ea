"""`fleetprof profile`: checks its input, then hands over to the client's capture."""

from typing import Any

import click

from fleetprof.api.names import CONTAINER_NAME, OBJECT_NAME
from fleetprof.api.policy import DEFAULT_STACK_DEPTH
from fleetprof.api.values import show
from fleetprof.errors import BadInputError
from fleetprof.profiles.kinds import DEFAULT_KIND, ProfileKind
from fleetprof_cli.options.cluster import cluster_options
from fleetprof_cli.options.parsing import seconds, spec_from_flags
from fleetprof_cli.options.report import delivery_options, kind_options
from fleetprof_cli.printing.stderr import StderrProgress, warn
from fleetprof_client.fetch.query import checked, kind_of
from fleetprof_client.policy_names import checked_namespace
from fleetprof_client.reporters.flaws import OF_PROFILE
from fleetprof_client.reporting.delivery import Delivery

_DEFAULT_HZ = 97
_MAX_DURATION_S = 3600
_FLAGS = {
    "frequencyHz": "--hz",
    "stackDepth": "--depth",
    "minBlock": "--min-block",
    "maxCPUTax": "--budget",
    "maxTargetSlowdown": "--max-slowdown",
}


@click.command("profile")
@click.argument("workload", metavar="KIND/NAME")
@click.option("-c", "--container", metavar="NAME", help="Only this container of each pod.")
@click.option("--duration", default="30s", metavar="DURATION", help="Up to 1h.  [default: 30s]")
@click.option("--hz", type=int, help=f"Samples per CPU second.  [default: {_DEFAULT_HZ}]")
@click.option("--depth", type=int, help=f"User frames to keep.  [default: {DEFAULT_STACK_DEPTH}]")
@kind_options
@click.option("--min-block", metavar="DURATION", help="With --off-cpu.  [default: 1ms]")
@click.option(
    "--budget",
    metavar="PERCENT",
    help="maxCPUTax. Past it a node samples more slowly.  [default: 5%; a tenant's, 1%]",
)
@click.option(
    "--max-slowdown",
    metavar="PERCENT",
    help="maxTargetSlowdown, likewise.  [default: 10%; a tenant's, 5%]",
)
@delivery_options
@cluster_options("The workload's namespace.  [default: the context's]")
def command(
    *,
    workload: str,
    container: str | None,
    duration: str,
    hz: int | None,
    depth: int | None,
    kind: str | None,
    min_block: str | None,
    budget: str | None,
    max_slowdown: str | None,
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    **viewing: Any,
) -> None:
    """Profile a workload for a while: apply a policy, wait, fetch, and remove the policy.

    KIND is deploy, statefulset, daemonset, replicaset, job or pod. Exits with 3 if the capture
    ended over its budget, dropped samples, or lacks a node's; what it took is kept all the same.
    """
    profile, named = ProfileKind(kind or DEFAULT_KIND), _workload(workload)
    if container is not None:
        checked("--container", CONTAINER_NAME, container)
    if hz is not None and not (type := profile.type).is_periodic:
        raise BadInputError(f"{type.flag} records {type.events}, not ticks: leave out --hz.")
    if min_block is not None and "min_block_ns" not in profile.type.rate_fields:
        raise BadInputError("--min-block needs --off-cpu.")
    parts = _checked_parts(
        profile,
        sampling={"frequencyHz": _DEFAULT_HZ if hz is None else hz, "stackDepth": depth},
        offCPU={"minBlock": min_block},
        budget={"maxCPUTax": budget, "maxTargetSlowdown": max_slowdown},
    )
    duration_s, namespace = _duration_s(duration), checked_namespace(namespace)
    delivery = Delivery(**viewing, warn=warn, controls=OF_PROFILE)

    # The Kubernetes library is slow to import, and neither --help nor a bad flag needs it.
    from fleetprof_client.capture.policy import Settings
    from fleetprof_client.capture.run import run_capture
    from fleetprof_client.kube.cluster import Cluster

    cluster = Cluster(kubeconfig, context)
    target = (*named, namespace or cluster.default_namespace())
    settings = Settings(profile, duration_s, container, parts)
    with StderrProgress() as progress:
        run_capture(cluster, target, settings, delivery, progress, _FLAGS)


def _workload(argument: str) -> tuple[str, str]:
    word, _, name = argument.partition("/")
    kind = kind_of(word)
    if kind == "CronJob":
        raise BadInputError("a CronJob has no pods of its own: name its running Job, as job/NAME.")
    if not kind or not name:
        raise BadInputError(
            f"{show(argument)} does not name a workload. Write deploy/NAME, statefulset/NAME, "
            "daemonset/NAME, replicaset/NAME, job/NAME or pod/NAME."
        )
    return kind, checked(f"the {kind}'s name", OBJECT_NAME, name)


def _duration_s(duration: str) -> float:
    duration_s = seconds("--duration", duration)
    if not 1 <= duration_s <= _MAX_DURATION_S:
        raise BadInputError(
            "--duration must be from 1s to 1h. For longer, apply a policy and fetch its profile."
        )
    return duration_s


def _checked_parts(kind: ProfileKind, **flags: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The parts of a spec, without the flags that were not given."""
    given = {
        part: {field: value for field, value in fields.items() if value is not None}
        for part, fields in flags.items()
    }
    parts = {part: fields for part, fields in given.items() if fields}
    spec_from_flags({"target": {"all": True}, "profiles": [kind.value], **parts}, _FLAGS)
    return parts
