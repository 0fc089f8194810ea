"""`fleetprof validate`: checks policy files, and says in words what each policy would do."""

import json
from dataclasses import dataclass

import click

from fleetprof.api.caps import Caps
from fleetprof.api.describe import describe_spec
from fleetprof.api.names import POD_POLICY_KIND, POLICY_KIND
from fleetprof.errors import BadInputError
from fleetprof_cli.exits import ExitCode
from fleetprof_client.manifests.policy_file import (
    SOME_NAMESPACE,
    Policy,
    check_names_differ,
    file_label,
    read_policy_file,
)
from fleetprof_client.manifests.standalone import check_runs_alone


@dataclass(frozen=True)
class _Checked:
    path: str
    policies: tuple[Policy, ...] = ()
    notices: tuple[str, ...] = ()
    error: str | None = None


@click.command("validate")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--for-record",
    is_flag=True,
    help="The files are for `fleetprof record`, not a cluster: pids needs no nodeNames.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(files: tuple[str, ...], for_record: bool, as_json: bool) -> None:
    """Check policy files, and say what each policy would profile. Needs no cluster.

    A FILE is YAML or JSON, and - is standard input. Other kinds in it are skipped. Exits with 2
    if any file is wrong, or if there is no policy in any of them.
    """
    results = _check(list(dict.fromkeys(files)), for_record)
    valid = not any(result.error for result in results)
    if as_json:
        listed = [_as_json(result, for_record) for result in results]
        click.echo(json.dumps({"version": 1, "valid": valid, "files": listed}, indent=2))
    else:
        for result in results:
            _print(result, for_record)
    if not valid:
        raise click.exceptions.Exit(ExitCode.BAD_INPUT)


def _check(paths: list[str], for_record: bool) -> list[_Checked]:
    results: list[_Checked] = []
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
            results.append(_Checked(path, error=str(error)))
        else:
            accepted += file.policies
            results.append(_Checked(path, file.policies, file.notices))
    return results


def _words(policy: Policy, for_record: bool) -> dict[str, str]:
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


def _print(result: _Checked, for_record: bool) -> None:
    for message in (*result.notices, *filter(None, [result.error])):
        click.echo(f"fleetprof: {message}", err=True)
    for policy in result.policies:
        click.echo(f"{file_label(result.path)}: {policy.label} is valid")
        for heading, words in _words(policy, for_record).items():
            click.echo(f"  {heading:<11} {words}")


def _as_json(result: _Checked, for_record: bool) -> dict[str, object]:
    return {
        "path": result.path,
        "error": result.error,
        "notices": result.notices,
        "policies": [
            {
                "name": policy.name,
                "kind": POLICY_KIND if policy.tenant_spec is None else POD_POLICY_KIND,
                "namespace": policy.namespace or None,
                "description": _words(policy, for_record),
                "spec": (policy.tenant_spec or policy.spec).model_dump(mode="json"),
            }
            for policy in result.policies
        ],
    }
