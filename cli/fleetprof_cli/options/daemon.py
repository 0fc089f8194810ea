"""The flags that the operator and the agent share."""

import click

from fleetprof.daemon.logs import LEVELS
from fleetprof_cli.options.parsing import Decorator, group


def daemon_options(metrics_address: str) -> Decorator:
    """Give a command the parameters `metrics_address`, `log_level` and `log_format`."""
    return group(
        click.option(
            "--metrics-address",
            metavar="HOST:PORT",
            default=metrics_address,
            show_default=True,
            help="Where to serve /metrics, /healthz and /readyz.",
        ),
        click.option(
            "--log-level",
            type=click.Choice(LEVELS, case_sensitive=False),
            default="info",
            show_default=True,
            help="The least severe records to log.",
        ),
        click.option(
            "--log-format",
            type=click.Choice(["json", "text"], case_sensitive=False),
            default="json",
            show_default=True,
            help="One JSON object a line, or text for a terminal.",
        ),
    )
