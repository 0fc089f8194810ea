"""`fleetprof doctor`"""

import json

import click

from fleetprof_cli.options.host import cgroup_root_option, require_linux
from fleetprof_client.outcomes import ExitCode


@click.command("doctor")
@cgroup_root_option
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def command(cgroup_root: str | None, as_json: bool) -> None:
    """Check that this host can run the agent, by profiling this command for a moment.

    Exits with 1 if a check fails. After a warning the agent runs, with the limit that it names.
    """
    require_linux("doctor")
    from fleetprof_agent.standalone.doctor import examine

    findings = []
    for finding in examine(cgroup_root):
        findings.append(finding)
        if not as_json:
            click.echo(f"{finding.result:<8} {finding.check:<13} {finding.detail}")
    healthy = all(finding.result != "failed" for finding in findings)
    if as_json:
        checks = [finding._asdict() for finding in findings]
        click.echo(json.dumps({"version": 1, "healthy": healthy, "checks": checks}, indent=2))
    if not healthy:
        raise click.exceptions.Exit(ExitCode.COULD_NOT_RUN)
