"""Which of the policies in some files a plan is about."""

from collections.abc import Iterable

from fleetprof.api.policy import PolicySpec
from fleetprof.errors import BadInputError
from fleetprof_client.manifests.policy_file import read_policy_files
from fleetprof_client.planning.model import MAX_POLICIES
from fleetprof_client.progress import Warn

_OFF_CPU_UNKNOWN = (
    "the cost of OffCPU follows how often a node switches threads, which no plan can foretell. "
    "Measure it on one node, or set budget.action: Throttle"
)


def policies_to_plan(paths: Iterable[str], warn: Warn) -> dict[str, PolicySpec]:
    policies, of_files = read_policy_files(paths)
    running = {policy.label: policy.spec for policy in policies if not policy.spec.suspend}
    if not running:
        raise BadInputError("nothing to plan: every policy has suspend: true")
    off_cpu = [label for label, spec in running.items() if spec.takes_off_cpu]
    running = {label: spec for label, spec in running.items() if spec.takes_on_cpu}
    if not running:
        raise BadInputError(f"nothing to plan: no policy takes OnCPU, and {_OFF_CPU_UNKNOWN}")
    if len(running) > MAX_POLICIES:
        raise BadInputError(
            f"a node holds at most {MAX_POLICIES} policies, and these are {len(running)}. "
            "Plan those of each group of nodes apart."
        )
    notices = [
        f"{each.where}: left out, as it has suspend: true" for each in policies if each.spec.suspend
    ]
    notices += [
        f"{each.where}: planned as written; the cluster's caps for tenants may change it"
        for each in policies
        if each.tenant_spec is not None and not each.spec.suspend
    ]
    notices += [f"{label}: its OffCPU is left out, since {_OFF_CPU_UNKNOWN}" for label in off_cpu]
    for notice in (*of_files, *notices):
        warn(notice)
    return running
