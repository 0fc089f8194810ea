"""`fleetprof plan`: checks its input, and prints what the policies would cost a fleet."""

from typing import get_args

import click

from fleetprof.api.policy import DEFAULT_STACK_DEPTH, MAX_STACK_DEPTH, Mode, PolicySpec
from fleetprof.errors import BadInputError
from fleetprof_cli.options.host import percentage, require_linux
from fleetprof_cli.options.parsing import spec_from_flags
from fleetprof_cli.printing.stderr import warn
from fleetprof_client.outcomes import ExitCode
from fleetprof_client.planning import output, wording
from fleetprof_client.planning.costs import stored_costs
from fleetprof_client.planning.forecast import forecast
from fleetprof_client.planning.model import Export, Fleet, Unwinder
from fleetprof_client.planning.policies import policies_to_plan

_MAX_NODES, _MAX_CORES, _MAX_DISTINCT_STACKS = 1_000_000, 8192, 10**9
_FIELDS = {
    "--hz": ("sampling", "frequencyHz"),
    "--depth": ("sampling", "stackDepth"),
    "--mode": ("collection", "mode"),
    "--budget": ("budget", "maxCPUTax"),
}


class _Name(click.Choice[str]):
    """Takes any case, but shows the names as a policy spells them."""

    def __init__(self, literal: object) -> None:
        super().__init__(get_args(literal), case_sensitive=False)

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "|".join(self.choices)


@click.command("plan", context_settings={"show_default": True})
@click.option(
    "--nodes",
    type=click.IntRange(1, _MAX_NODES),
    default=Fleet.nodes,
    metavar="N",
    help="Nodes in the fleet.",
)
@click.option(
    "--cores",
    type=click.IntRange(1, _MAX_CORES),
    default=Fleet.cores,
    metavar="N",
    help="Logical CPUs in each.",
)
@click.option("-f", "--file", "files", metavar="POLICY", multiple=True, help="A policy file.")
@click.option("--hz", type=int, metavar="N", help="Without a file: the rate. Default: 19.")
@click.option(
    "--depth",
    type=int,
    metavar="N",
    help=f"Without a file: frames to keep. Default: {DEFAULT_STACK_DEPTH}.",
)
@click.option("--mode", type=_Name(Mode), help="Without a file. Default: Aggregate.")
@click.option("--budget", metavar="PERCENT", help="Without a file: maxCPUTax. Default: 1%.")
@click.option(
    "--unwinder",
    type=_Name(Unwinder),
    help="In place of each policy's sampling.unwind. Auto is planned as Dwarf.",
)
@click.option(
    "--export",
    type=_Name(Export),
    default=Fleet.export,
    help="The size of otlp is an estimate, and its CPU time is left out.",
)
@click.option(
    "--busy", metavar="PERCENT", default="100%", callback=percentage, help="How busy the CPUs are."
)
@click.option(
    "--target-share",
    metavar="PERCENT",
    default="100%",
    callback=percentage,
    help="The targets' share of the busy time.",
)
@click.option(
    "--stacks",
    type=click.IntRange(1, _MAX_DISTINCT_STACKS),
    default=Fleet.stacks,
    metavar="N",
    help="Distinct stacks among the targets on one host.",
)
@click.option(
    "--frames",
    type=click.IntRange(1, MAX_STACK_DEPTH),
    metavar="N",
    help="How deep those stacks are. Default: as deep as is kept, or 64 where that "
    "is left at its default.",
)
@click.option("--measure", is_flag=True, help="Take the costs from this host. Needs root on Linux.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def command(
    *,
    nodes: int,
    cores: int,
    files: tuple[str, ...],
    hz: int | None,
    depth: int | None,
    mode: str | None,
    budget: str | None,
    unwinder: Unwinder | None,
    export: Export,
    busy: float,
    target_share: float,
    stacks: int,
    frames: int | None,
    measure: bool,
    as_json: bool,
) -> None:
    """Predict samples, bandwidth, map memory and CPU tax, and the highest rate within a budget.

    Needs no cluster, and without --measure runs anywhere. Given -f or --budget, it exits with 3 if
    a policy would be over its budget or drop samples, or the node over its ceiling.
    """
    flags = {"--hz": hz, "--depth": depth, "--mode": mode, "--budget": budget}
    given = {flag: value for flag, value in flags.items() if value is not None}
    if files and given:
        raise BadInputError(
            f"a policy file has its own settings, so it can't be combined with {', '.join(given)}"
        )
    specs = policies_to_plan(files, warn) if files else {"The policy": _spec(given)}
    costs = stored_costs()
    if measure:
        require_linux("plan --measure")
        from fleetprof_agent.standalone.record import sample_briefly
        from fleetprof_client.planning.measuring import measured

        warn("measuring this host for a few seconds")
        costs = measured(costs, sample_briefly)

    fleet = Fleet(nodes, cores, busy, target_share, stacks, frames or depth, unwinder, export)
    plan = forecast(specs, fleet, costs)
    click.echo(output.as_json(plan) if as_json else "\n".join(output.text_lines(plan)))
    for warning in wording.warnings(plan):
        warn(warning)
    flagged = plan.over_ceiling or any(each.over_budget or each.drops for each in plan.policies)
    if flagged and (files or budget):
        raise click.exceptions.Exit(ExitCode.FLAGGED)


def _spec(given: dict[str, int | str]) -> PolicySpec:
    # Not `all: true`, so that --target-share applies.
    data: dict[str, dict[str, object]] = {"target": {"pids": [1]}}
    for flag, value in given.items():
        section, name = _FIELDS[flag]
        data.setdefault(section, {})[name] = value
    return spec_from_flags(data, {name: flag for flag, (_, name) in _FIELDS.items()})
