"""The flags of a command that shows profiles."""

import click

from fleetprof.profiles.kinds import ProfileKind
from fleetprof_cli.options.parsing import group
from fleetprof_client.reporting.delivery import BY_ENDING
from fleetprof_client.reporting.view import DEFAULT_LIMIT, LAYOUTS

# The fields of a View, but for its layout.
view_options = group(
    click.option(
        "--diff",
        "base_files",
        metavar="BASE",
        multiple=True,
        help="Show how each function's share has changed from this profile, or folder of them.",
    ),
    click.option("-o", "--output", metavar="FILE", default="-", help="Write here, not to stdout."),
    click.option(
        "--limit",
        type=click.IntRange(min=0),
        help=f"Rows of the table; 0 for all.  [default: {DEFAULT_LIMIT}]",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the table as JSON."),
    click.option(
        "--allow-lossy",
        is_flag=True,
        help="Report a profile with drops, or a partial one, marked as such.",
    ),
    click.option("--skip-lossy", is_flag=True, help="Leave out the intervals that have drops."),
    click.option(
        "--allow-partial",
        is_flag=True,
        help="Report a profile that lacks some node's samples, marked as partial.",
    ),
)
delivery_options = group(
    click.option(
        "--format",
        "layout",
        type=click.Choice(("pprof", *LAYOUTS)),
        help="The profile itself, or a report of it.  [default: top on stdout. For -o, by its "
        f"ending: .html, .svg, {', '.join(BY_ENDING)}; with any other, pprof]",
    ),
    view_options,
)
# The parameter `kind` is the name of one, or else false.
kind_options = group(
    *(
        click.option(kind.type.flag, "kind", flag_value=kind.value, help=kind.type.flag_help)
        for kind in ProfileKind
        if kind.type.flag
    )
)
