"""Checks policy files together, and says in words what each policy would do."""

from dataclasses import dataclass

from fleetprof.api.caps import Caps
from fleetprof.api.describe import describe_spec
from fleetprof.errors import BadInputError
from fleetprof_client.manifests.policy_file import (
    SOME_NAMESPACE,
    Policy,
    check_names_differ,
    read_policy_file,
)
from fleetprof_client.manifests.standalone import check_runs_alone


@dataclass(frozen=True)
class CheckedFile:
    path: str
    policies: tuple[Policy, ...] = ()
    notices: tuple[str, ...] = ()
    error: str | None = None


def check_files(paths: list[str], for_record: bool) -> list[CheckedFile]:
    results: list[CheckedFile] = []
    accepted: list[Policy] = []
    for path in paths:
        # Some files of a folder of manifests hold no policy, but checking none is no success.
        last_chance = path == paths[-1] and not accepted and not any(r.error for r in results)
        try:
            file = read_policy_file(path, for_cluster=not for_record, may_be_empty=not last_chance)
            if for_record:
                check_runs_alone(file.policies)
            check_names_differ([*accepted, *file.policies])
        except BadInputError as error:
            results.append(CheckedFile(path, error=str(error)))
        else:
            accepted += file.policies
            results.append(CheckedFile(path, file.policies, file.notices))
    return results


def describe_policy(policy: Policy, for_record: bool) -> dict[str, str]:
    words = describe_spec(policy.spec)
    if policy.tenant_spec is not None:
        if not policy.namespace:
            own = words["target"].removesuffix(f"namespace {SOME_NAMESPACE}")
            words["target"] = f"{own}its own namespace"
        words["priority"] = f"{policy.spec.priority}; at a node's ceiling, tenants give way first"
        words["caps"] = "the cluster's caps for tenants apply; its Capped condition will say how"
        # The most generous caps that a cluster can set leave only what none allows.
        if changes := Caps.widest().apply(policy.spec).changes:
            words["caps"] += f". In any cluster, {'; '.join(changes)}"
    if for_record:
        words["nodes"] = "this host; node selection is ignored"
        if not policy.spec.duration and not policy.spec.suspend:
            words["runs"] = "until the recording ends"
    return words
