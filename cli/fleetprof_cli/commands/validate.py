"""`fleetprof validate`: checks policy files, and says in words what each policy would do."""

import json

import click

from fleetprof.api.names import POD_POLICY_KIND, POLICY_KIND
from fleetprof_client.manifests.policy_file import (
    file_label,
)
from fleetprof_client.manifests.validation import CheckedFile, check_files, describe_policy
from fleetprof_client.outcomes import ExitCode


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
    results = check_files(list(dict.fromkeys(files)), for_record)
    valid = not any(result.error for result in results)
    if as_json:
        listed = [_as_json(result, for_record) for result in results]
        click.echo(json.dumps({"version": 1, "valid": valid, "files": listed}, indent=2))
    else:
        for result in results:
            _print(result, for_record)
    if not valid:
        raise click.exceptions.Exit(ExitCode.BAD_INPUT)


def _print(result: CheckedFile, for_record: bool) -> None:
    for message in (*result.notices, *filter(None, [result.error])):
        click.echo(f"fleetprof: {message}", err=True)
    for policy in result.policies:
        click.echo(f"{file_label(result.path)}: {policy.label} is valid")
        for heading, words in describe_policy(policy, for_record).items():
            click.echo(f"  {heading:<11} {words}")


def _as_json(result: CheckedFile, for_record: bool) -> dict[str, object]:
    return {
        "path": result.path,
        "error": result.error,
        "notices": result.notices,
        "policies": [
            {
                "name": policy.name,
                "kind": POLICY_KIND if policy.tenant_spec is None else POD_POLICY_KIND,
                "namespace": policy.namespace or None,
                "description": describe_policy(policy, for_record),
                "spec": (policy.tenant_spec or policy.spec).model_dump(mode="json"),
            }
            for policy in result.policies
        ],
    }
