"""Which policies can run on a host with no cluster."""

from collections.abc import Iterable

from fleetprof.api.names import POD_POLICY_KIND
from fleetprof.api.policy import PolicySpec
from fleetprof.errors import BadInputError
from fleetprof_client.manifests.policy_file import Policy, read_policy_files
from fleetprof_client.progress import Warn


def read_standalone(paths: Iterable[str], warn: Warn) -> dict[str, PolicySpec]:
    policies, notices = read_policy_files(paths)
    check_runs_alone(policies)
    for notice in notices:
        warn(notice)
    return {policy.name: policy.spec for policy in policies}


def check_runs_alone(policies: Iterable[Policy]) -> None:
    """Only an API server knows which pod a process is in. Raises BadInputError."""
    for policy in policies:
        target = policy.spec.target
        if policy.tenant_spec is not None:
            what, instead = f"a {POD_POLICY_KIND}", "a ProfilingPolicy with target.cgroups"
        elif target.pods:
            what, instead = "spec.target.pods", "the pod's cgroup in target.cgroups"
        elif target.exclude.namespaces:
            what, instead = "spec.target.exclude.namespaces", "target.exclude.cgroups"
        else:
            continue
        raise BadInputError(
            f"{policy.where}: {what} needs a cluster, and `fleetprof record` runs without one. "
            f"Apply the policy with kubectl, or use {instead}"
        )
