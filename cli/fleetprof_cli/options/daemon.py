"""The flags that the operator and the agent share."""

from collections.abc import Callable
from typing import TypeVar

import click

from fleetprof.api.units import parse_duration
from fleetprof.daemon.logs import LEVELS
from fleetprof.errors import BadInputError

Command = TypeVar("Command", bound=Callable[..., object])


def seconds(flag: str, text: str, longest: str) -> float:
    try:
        found_s = parse_duration(text)
    except ValueError as error:
        raise BadInputError(f"{flag}: {error}") from error
    if not 1 <= found_s <= parse_duration(longest):
        raise BadInputError(f"{flag} must be from 1s to {longest}, not {text}")
    return found_s


def daemon_options(metrics_address: str) -> Callable[[Command], Command]:
    """Give a command the parameters `metrics_address`, `log_level` and `log_format`."""
    options = [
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
    ]

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate
